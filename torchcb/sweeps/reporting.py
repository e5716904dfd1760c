"""A sweep's report: its figure, its table and its curves as one CSV file."""

import csv
import io
import math
from collections import Counter
from os import PathLike
from pathlib import Path

import numpy as np

from torchcb.core.checks import check_choice
from torchcb.core.files import replacing
from torchcb.sweeps import tables
from torchcb.sweeps.results import COLUMNS, DAMAGED, MEASURES, UNPLAYED, SweepResults
from torchcb.sweeps.statistics import Interval, mean_interval

FILES = ("regret.png", "regret.pdf", "table.md", "table.tex", "curves.csv")


def report(out: str | PathLike[str], baseline: str | None = None, level: float = 0.95) -> str:
    """Write regret.png, regret.pdf, table.md, table.tex and curves.csv into a sweep's folder.

    Args:
        out: The folder. Its sweep need not have finished.
        baseline: The agent to take paired differences against. By default, the first.
        level: The confidence level of bands and intervals.

    Returns:
        The table, as text for a terminal.
    """
    from torchcb.sweeps.figures import save_regret  # a sweep needs no matplotlib

    results = SweepResults(out)
    rows, caption = summarise(results, baseline, level)
    counts = sorted({len(results[labels].seeds) for labels in results.settings} - {0})
    if not counts:
        raise ValueError(
            f"out: expected a sweep with a finished run, got none in {results.out} "
            f"({_unfinished(results)})"
        )
    n = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    note = f"Mean of n = {n} seeds; bands are pointwise {100 * level:g}% Student's t intervals"
    save_regret(results, level, "One seed, so no band" if n == 1 else note)
    for name, render in (("table.md", tables.markdown), ("table.tex", tables.latex)):
        with replacing(results.out / name) as file:
            file.write(render(rows, caption).encode())
    _write_curves(results, results.out / "curves.csv")
    return tables.plain(rows, caption)


def summarise(
    results: SweepResults, baseline: str | None = None, level: float = 0.95
) -> tuple[list[list[str]], str]:
    """The table's rows, header first, and its caption."""
    baseline = results.agents[0] if baseline is None else baseline
    check_choice("baseline", baseline, results.agents)
    regret, base = results.final("regret"), results.agents.index(baseline)
    totals = mean_interval(regret, 2, level)
    differences = mean_interval(regret - regret[:, [base]], 2, level)
    rows = [["Problem", "Agent", "Rounds", "n", "Regret", "Difference"]]
    for cell, (problem, agent) in zip(np.ndindex(totals.n.shape), results.settings, strict=True):
        rounds = results[problem, agent].rounds[-1]
        difference = "baseline" if agent == baseline else _shown(differences, cell, "+")
        if 0 < differences.n[cell] < totals.n[cell]:
            difference += f" (n = {differences.n[cell]})"
        rows.append(
            [problem, agent, f"{rounds:,}", f"{totals.n[cell]}", _shown(totals, cell), difference]
        )
    caption = (
        f"Cumulative regret at the last round: the mean of n seeds ± the half-width of its "
        f"{100 * level:g}% Student's t interval."
    )
    if len(results.agents) > 1:
        caption += f" Differences from {baseline} are paired by seed; below 0 is better."
    else:
        rows = [row[:-1] for row in rows]
    if results.unfinished:
        caption += f" {len(results.unfinished)} of {regret.size} runs are left out: "
        caption += f"{_unfinished(results)}. Run the sweep again to play them."
    return rows, caption


def _unfinished(results: SweepResults) -> str:
    """As in "2 failed, 5 not played"."""
    kinds = (why if why in (UNPLAYED, DAMAGED) else "failed" for why in results.unfinished.values())
    return ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(kinds).items()))


def _shown(interval: Interval, cell: tuple[int, ...], sign: str = "") -> str:
    """mean ± half-width, to two digits of the problem's widest, and at least one of its own."""
    mean, halves = interval.mean[cell], interval.high - interval.mean
    if math.isnan(mean):
        return "none"
    if (half := halves[cell]) > 1e-9 * abs(mean):
        unit = min(half, np.nanmax(halves[cell[0]]) / 10)
    else:
        unit = abs(mean) / 1000 or 1
    places = max(0, -math.floor(math.log10(unit)))
    return f"{mean:{sign},.{places}f}" + ("" if math.isnan(half) else f" ± {half:,.{places}f}")


def _write_curves(results: SweepResults, path: Path) -> None:
    """A row for each point of each run."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        rows = csv.writer(text, lineterminator="\n")
        rows.writerow(["problem", "agent", "seed", *COLUMNS])
        for labels in results.settings:
            curves, names = results[labels], list(map(tables.csv_text, labels))
            runs = np.stack([getattr(curves, name) for name in MEASURES], axis=2)
            for seed, points in zip(curves.seeds, runs.tolist(), strict=True):
                for rounds, values in zip(curves.rounds.tolist(), points, strict=True):
                    rows.writerow(
                        [*names, seed, rounds, *("" if math.isnan(v) else v for v in values)]
                    )
        text.detach()
