"""A sweep's folder, and its results as arrays.

The folder holds runs/KEY.npz for each finished run, and sweep.json, which says which keys belong
to the latest sweep. Neither can hold code.
"""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchcb.core.checks import check_choice
from torchcb.core.files import replacing

FORMAT = 1
INDEX, RUNS = "sweep.json", "runs"
COLUMNS = ("rounds", "regret", "reward", "oracle_loss", "updates", "seconds")
MEASURES = COLUMNS[1:]
#: Why a run has no result, unless it failed.
UNPLAYED, DAMAGED = "not played", "damaged"


@dataclass(frozen=True, eq=False)
class Curves:
    """One agent's finished runs on one problem: S seeds, at P points about 2% apart.

    Attributes:
        seeds: (S,) the seeds.
        rounds: (P,) the rounds played at each point. The last is the total.
        regret: (S, P) the sum of the best allowed mean less the played action's mean.
        reward: (S, P) the sum of the rewards.
        oracle_loss: (S, P) the mean square loss so far; NaN without an oracle.
        updates: (S, P) the number of changes of policy.
        seconds: (S, P) the time spent playing.
    """

    seeds: np.ndarray
    rounds: np.ndarray
    regret: np.ndarray
    reward: np.ndarray
    oracle_loss: np.ndarray
    updates: np.ndarray
    seconds: np.ndarray


class SweepResults:
    """The latest sweep in the folder `out`. `results[problem, agent]` gives its `Curves`.

    Attributes:
        problems: The problems' labels, in the order given.
        agents: The agents' labels, in the order given.
        seeds: The seeds.
        settings: The resolved settings, by (problem, agent).
        unfinished: Why a run has no result, by (problem, agent, seed): its traceback,
            "not played" or "damaged".
    """

    def __init__(self, out: str | PathLike[str]) -> None:
        self.out = Path(out).expanduser().absolute()
        index = read_index(self.out)
        cells = {(cell["problem"], cell["agent"]): cell for cell in index["cells"]}
        self.problems = list(dict.fromkeys(problem for problem, _ in cells))
        self.agents = list(dict.fromkeys(agent for _, agent in cells))
        self.seeds: list[int] = index["seeds"]
        self.settings = {labels: cell["settings"] for labels, cell in cells.items()}
        self.unfinished: dict[tuple[str, str, int], str] = {}
        self._curves = {}
        for labels, cell in cells.items():
            runs = {}
            for seed, key in zip(self.seeds, cell["runs"], strict=True):
                if (points := read_run(self.out, key)) is None:
                    why = DAMAGED if _path(self.out, key).exists() else UNPLAYED
                    self.unfinished[*labels, seed] = index["failures"].get(key, why)
                else:
                    runs[seed] = points
            self._curves[labels] = _stack(runs, cell["settings"]["rounds"])

    def __getitem__(self, labels: tuple[str, str]) -> Curves:
        problem, agent = labels
        check_choice("problem", problem, self.problems)
        check_choice("agent", agent, self.agents)
        return self._curves[labels]

    def final(self, measure: str = "regret") -> np.ndarray:
        """(problems, agents, seeds) last values of a measure; NaN for an unfinished run."""
        check_choice("measure", measure, MEASURES)
        values = np.full((len(self._curves), len(self.seeds)), np.nan)
        for row, curves in zip(values, self._curves.values(), strict=True):
            row[np.isin(self.seeds, curves.seeds)] = getattr(curves, measure)[:, -1]
        return values.reshape(len(self.problems), len(self.agents), -1)


def write_index(out: Path, index: Mapping[str, Any]) -> None:
    with replacing(out / INDEX) as file:
        file.write(json.dumps({"format": FORMAT, **index}, indent=1).encode() + b"\n")


def read_index(out: Path) -> dict[str, Any]:
    if not (path := out / INDEX).is_file():
        raise ValueError(f"out: expected the folder of a sweep, got {out}, which has no {INDEX}")
    try:
        version = (index := json.loads(path.read_bytes()))["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"out: {path} is damaged, or torchcb did not write it. Delete it and run the sweep "
            "again, which keeps its finished runs"
        ) from error
    if version != FORMAT:
        raise ValueError(f"out: {path} has format {version}; it needs a newer torchcb")
    return index


def write_run(out: Path, key: str, points: np.ndarray) -> None:
    with replacing(_path(out, key)) as file:
        np.savez(file, format=FORMAT, points=points)


def read_run(out: Path, key: str) -> np.ndarray | None:
    """A run's (P, 6) `COLUMNS`; None if it is missing or damaged, and so is still to play."""
    try:
        contents = _path(out, key).read_bytes()
    except FileNotFoundError:
        return None
    try:
        saved = np.load(io.BytesIO(contents), allow_pickle=False)
        return saved["points"] if saved["format"] == FORMAT else None
    except Exception:  # zipfile and NumPy raise many kinds, by where the damage lies
        return None


def _path(out: Path, key: str) -> Path:
    return out / RUNS / f"{key}.npz"


def _stack(runs: Mapping[int, np.ndarray], total: int) -> Curves:
    """Exact, unless an agent's batches end at other rounds for each seed: then interpolated."""
    rounds = next(iter(runs.values()))[:, 0] if runs else np.array([total])
    values = np.empty((len(MEASURES), len(runs), len(rounds)))
    for row, points in enumerate(runs.values()):
        values[:, row] = [np.interp(rounds, points[:, 0], column) for column in points.T[1:]]
    return Curves(np.array(list(runs), dtype=np.int64), rounds.astype(np.int64), *values)
