"""A sweep: plan its runs, have workers play the missing ones, and keep each result as it comes."""

import re
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import astuple
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import torchcb
from torchcb.core.checks import check_choice, check_count, check_seed
from torchcb.core.files import remove_abandoned
from torchcb.sweeps.board import write_board
from torchcb.sweeps.cluster import Cluster, connected
from torchcb.sweeps.identity import Fingerprint
from torchcb.sweeps.parts import Part, Problem, agent_part, problem_part
from torchcb.sweeps.playing import Run
from torchcb.sweeps.processes import Processes
from torchcb.sweeps.results import (
    INDEX,
    RUNS,
    SweepResults,
    read_index,
    read_run,
    write_index,
    write_run,
)
from torchcb.training.building import Maker
from torchcb.training.folder import CHECKPOINT, locked, new_folder

MAX_RUNS = 1_000_000
#: One number for all, or one for each label that is not to have the default.
Counts = int | Mapping[str, int | None] | None


class SweepError(RuntimeError):
    """Some runs failed. `results` holds the others, and `results.unfinished` each traceback."""

    def __init__(self, results: SweepResults) -> None:
        seeds: dict[str, list[int]] = {}
        for (problem, agent, seed), why in results.unfinished.items():
            seeds.setdefault(f"{agent} on {problem}: {_cause(why)}", []).append(seed)
        failed, total = len(results.unfinished), len(results.settings) * len(results.seeds)
        lines = [
            f"{failed} of {total} runs failed, and the next sweep in {results.out} plays only "
            f"those. Their tracebacks are in {INDEX}"
        ]
        lines += [f"{what} (seeds {', '.join(map(str, some))})" for what, some in seeds.items()]
        super().__init__("\n".join(lines))
        self.results = results


def _cause(traceback: str) -> str:
    """Its last error, in one line. That follows the last frame, and may have had several."""
    return " ".join(re.split(r'(?m)^  File ".*\n(?:    .*\n)*', traceback)[-1].split())


def sweep(
    agents: Mapping[str, Maker],
    problems: Mapping[str, Problem],
    seeds: int | Iterable[int] = 10,
    out: str | PathLike[str] | None = None,
    *,
    rounds: Counts = None,
    batch_size: Counts = None,
    delay: Counts = 0,
    workers: int | None = None,
    device: str = "auto",
    ray: str | None = None,
    progress: bool = True,
) -> SweepResults:
    """Play every agent on every problem with every seed, but for the runs that `out` already has.

    A maker is a class, a function, or a `functools.partial` of one that fixes its options. It is
    passed `spec`, `seed` and `oracle` if it takes them. An agent's `oracle` may be a maker too:
    `partial(SquareCB, oracle=partial(Ridge, penalty=10))`.

    Args:
        agents: A maker for each label.
        problems: For each label, a table's file, a `Table`, or an environment's maker. A table is
            read once, and shuffled by each run's seed.
        seeds: The seeds, or N for 0 to N - 1.
        out: The sweep's folder. By default, a new one under runs/.
        rounds: The most to play: one number, or one for each problem's label. A shorter table is
            played to its end. By default, all of a table, or 10,000 of an endless environment.
        batch_size: One number, or one for each agent's label. By default, 2% of the rounds so far.
        delay: The rounds that a reward takes to arrive: one number, or one for each problem.
        workers: How many runs to play at once, each on one thread. By default, one for each core.
        device: "cpu" or "cuda". By default, CUDA where there is one, but never on a cluster.
        ray: The address of a Ray cluster to play on, or "auto" for the one that this machine is in.
        progress: Show a progress bar.

    Raises:
        SweepError: If any run failed, once the others have finished.
    """
    _check_labels("agents", agents)
    _check_labels("problems", problems)
    seeds = _check_seeds(seeds, most=MAX_RUNS // (len(agents) * len(problems)))
    check_choice("device", device, ["auto", "cpu", "cuda"])
    workers = None if workers is None else check_count("workers", workers)
    limits, sizes = _each("rounds", rounds, problems), _each("batch_size", batch_size, agents)
    delays = _each("delay", delay, problems, minimum=0)
    players = {label: agent_part(label, maker) for label, maker in agents.items()}
    games = {label: problem_part(label, problems[label], limits[label]) for label in problems}
    parts = {part.digest: part for part in (*players.values(), *(p for p, _ in games.values()))}
    place = connected(ray, workers, device) if ray else nullcontext(Processes(workers, device))
    with place as pool:
        keys: dict[Run, str] = {}
        cells, release = [], torchcb.__version__
        for problem, (game, total) in games.items():
            for agent, player in players.items():
                shared = game.digest, player.digest, total, sizes[agent], delays[problem] or 0
                runs = [Run(*shared, seed, pool.device) for seed in seeds]
                keys |= {run: Fingerprint((release, astuple(run))).digest for run in runs}
                settings = game.settings | player.settings | runs[0].settings()
                cell = {"problem": problem, "agent": agent, "settings": settings}
                cells.append(cell | {"runs": [keys[run] for run in runs]})
        index = {"torchcb": release, "seeds": seeds, "cells": cells, "failures": {}}
        folder = (new_folder("sweep") if out is None else Path(out).expanduser()).absolute()
        with locked(folder):
            if (folder / CHECKPOINT).exists():
                raise ValueError(f"out: {folder} holds a single run; name another folder")
            try:
                _complete(folder, index, keys, parts, pool, progress)
            except OSError as error:
                error.add_note(f"the runs written to {folder} are kept; run it again for the rest")
                raise
            write_board(results := SweepResults(folder))
    if results.unfinished:
        raise SweepError(results)
    return results


def _complete(
    folder: Path,
    index: dict[str, Any],
    keys: Mapping[Run, str],
    parts: Mapping[str, Part],
    pool: Processes | Cluster,
    progress: bool,
) -> None:
    """Play the runs that the folder lacks."""
    if (folder / INDEX).exists():
        read_index(folder)  # refuses to write over what this version cannot read
    (folder / RUNS).mkdir(exist_ok=True)
    remove_abandoned(folder, INDEX, locked=True)
    remove_abandoned(folder / RUNS, "*", locked=True)
    write_index(folder, index)
    missing = [run for run, key in keys.items() if read_run(folder, key) is None]
    # Seed by seed, the time left is soon known, and a stopped sweep has every setting to show.
    missing.sort(key=lambda run: run.seed)
    done = len(keys) - len(missing)
    with (
        closing(pool.play(missing, parts)) as endings,
        tqdm(initial=done, total=len(keys), unit=" runs", smoothing=0, disable=not progress) as bar,
    ):
        for run, ending in endings:
            if isinstance(ending, str):
                index["failures"][keys[run]] = ending
                bar.set_postfix_str(f"{len(index['failures'])} failed", refresh=False)
            else:
                write_run(folder, keys[run], ending)
            bar.update()
    write_index(folder, index)


def _check_labels(name: str, labelled: Any) -> None:
    if not isinstance(labelled, Mapping) or not labelled:
        raise ValueError(f"{name}: expected a dict with at least one label, got {labelled!r:.60}")
    for label in labelled:
        if not isinstance(label, str) or not label.strip() or not label.isprintable():
            raise ValueError(f"{name}: expected labels that are one line of text, got {label!r}")


def _check_seeds(seeds: Any, most: int) -> list[int]:
    given = seeds if isinstance(seeds, Iterable) else range(check_count("seeds", seeds))
    if len(chosen := list(islice(given, most + 1))) > most:
        raise ValueError(
            f"seeds: expected at most {most:,}, for at most {MAX_RUNS:,} runs in all, got more"
        )
    chosen = list(map(check_seed, chosen))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"seeds: expected one or more, and none twice, got {chosen!r:.60}")
    return chosen


def _each(
    name: str, counts: Counts, labels: Mapping[str, Any], minimum: int = 1
) -> dict[str, int | None]:
    given = counts if isinstance(counts, Mapping) else dict.fromkeys(labels, counts)
    for label in given:
        if label not in labels:
            raise ValueError(f"{name}: expected keys among {list(labels)}, got {label!r}")
    return {
        k: None if given.get(k) is None else check_count(name, given[k], minimum) for k in labels
    }
