"""A sweep in TensorBoard: a mean and a band for each setting, and a table of hyperparameters."""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from torchcb.monitoring.monitor import warn_on_error
from torchcb.sweeps.results import MEASURES, SweepResults
from torchcb.sweeps.statistics import mean_interval
from torchcb.training.dashboard import Dashboard, log_settings
from torchcb.training.folder import EVENTS

BOARD = "tensorboard"
PARTS = ("mean", "low", "high")
POINTS = 50


def write_board(results: SweepResults) -> None:
    """Replace the events under tensorboard/PROBLEM/AGENT with those of these results."""
    root = results.out / BOARD
    problems, agents = _slugs(results.problems), _slugs(results.agents)
    finals = {name: mean_interval(results.final(name), axis=2) for name in MEASURES}
    charts = {p: ["Margin", [f"{problems[p]}/regret_{part}" for part in PARTS]] for p in problems}
    with warn_on_error(results):
        for old in list(root.glob(f"*/*/{EVENTS}")):
            old.unlink()
        for (problem, agent), settings in _aligned(results).items():
            curves = results[problem, agent]
            if not len(curves.seeds):
                continue
            cell = results.problems.index(problem), results.agents.index(agent)
            last = {f"final/{name}": final.mean[cell] for name, final in finals.items()}
            last = {tag: value for tag, value in last.items() if not np.isnan(value)}
            band = mean_interval(curves.regret)
            lines = np.where(band.n > 1, band[:3], band.mean).T.tolist()
            board = Dashboard(root / problems[problem] / agents[agent], first_round=0)
            with closing(board.experiment):
                board.experiment.add_custom_scalars({"Regret: mean and 95% interval": charts})
                log_settings([board], settings, [f"final/{name}" for name in MEASURES])
                for point in _evenly(curves.rounds):
                    values = dict(zip(charts[problem][1], lines[point], strict=True))
                    board.log_metrics(values, int(curves.rounds[point]))
                board.log_metrics(last, int(curves.rounds[-1]))


def _evenly(rounds: np.ndarray) -> list[int]:
    """Evenly spaced points. If most were early, TensorBoard would cut the end off as outliers."""
    return np.unique(np.searchsorted(rounds, np.linspace(0, rounds[-1], POINTS))).tolist()


def _aligned(results: SweepResults) -> dict[tuple[str, str], dict[str, Any]]:
    """The settings that vary within a class, and few others: TensorBoard shows five, by name.

    They are alike in name and type, since it takes one run's for all.
    """
    rows = {
        labels: {"problem": labels[0], "label": labels[1], "seeds": len(results[labels].seeds)}
        for labels in results.settings
    }
    for name in dict.fromkeys(name for row in results.settings.values() for name in row):
        column = [row.get(name, "") for row in results.settings.values()]
        if not all(type(value) in (int, float) for value in column):
            column = list(map(str, column))
        classes = [row.get(name.rpartition(".")[0]) for row in results.settings.values()]
        varies = len(set(zip(classes, column, strict=True))) > len(set(classes))
        if (varies and name not in ("env", "env.data")) or len(rows) == 1:  # `problem` names those
            for row, value in zip(rows.values(), column, strict=True):
                row[name] = value
    return rows


def _slugs(labels: Sequence[str]) -> dict[str, str]:
    """A different name for each label, which is safe in a path and in a regular expression."""
    slugs: dict[str, str] = {}
    for label in labels:
        slug = re.sub(r"(?<!\d)\.|[^\w=.-]+", "_", label)[:60]
        while slug.casefold() in map(str.casefold, slugs.values()):
            slug += "_"
        slugs[label] = slug
    return slugs
