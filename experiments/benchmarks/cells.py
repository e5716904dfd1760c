"""Time one cell of a table, in a process that can be stopped, and print grids of cells."""

import math
import multiprocessing
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from benchmarks.markdown import figure, print_row, start_table
from benchmarks.options import Options

#: A cell that holds more bytes than this is stopped.
MEMORY = 4 * 2**30
#: An exponent is in bold once it is this far above what the job needs.
MARGIN = 0.25


@dataclass(frozen=True)
class Timing:
    """Seconds for each unit of work, and how many units there were if time ran out early."""

    seconds: float
    reached: int | None = None


#: A timing, or why there is none.
Result = Timing | str
#: Times a subject. One that fills several columns gives a list.
Cell = Callable[[Any], Result | list[Result]]
Job = Callable[[], Result | list[Result]]


@dataclass(frozen=True)
class Growth:
    """The exponent p in cost ~ size^p between two columns, and the p that the job needs."""

    title: str
    small: str
    large: str
    factor: float
    needed: float

    def show(self, row: Mapping[str, Result]) -> str:
        small, large = row[self.small], row[self.large]
        if isinstance(small, str) or isinstance(large, str) or small.reached or large.reached:
            return ""
        exponent = math.log(large.seconds / small.seconds, self.factor)
        return f"**{exponent:z.1f}**" if exponent > self.needed + MARGIN else f"{exponent:z.1f}"


def print_grid(
    title: str,
    subjects: Mapping[str, Any],
    columns: Mapping[str | tuple[str, ...], Cell],
    growths: Sequence[Growth],
    options: Options,
    limit: float,
    unit: float = 1e-6,
) -> None:
    """A row for each subject. A cell is stopped after `limit` seconds. Notes explain the gaps."""
    if not (names := list(filter(options.wants, subjects))):
        return
    spans = [(key,) if isinstance(key, str) else key for key in columns]
    start_table(title, "Subject", *chain(*spans), *(growth.title for growth in growths))
    jobs = [partial(cell, subjects[name]) for name in names for cell in columns.values()]
    notes: dict[str, str] = {}
    with closing(run_apart(jobs, limit * options.patience, options.workers)) as results:
        for name in names:
            row = {}
            for span, result in zip(spans, results, strict=False):
                parts = result if isinstance(result, list) else [result] * len(span)
                row |= zip(span, parts, strict=True)
            shown = (show(result, unit) for result in row.values())
            print_row(name, *shown, *(growth.show(row) for growth in growths))
            for column, result in row.items():
                if isinstance(result, str) and ": " in result:
                    notes.setdefault(result, f"{name} at {column}")
    if notes:
        print("", *(f"- {where} {note:.160}" for note, where in notes.items()), sep="\n")


def show(result: Result, unit: float) -> str:
    if isinstance(result, str):
        return result.partition(": ")[0]
    return figure(result.seconds / unit) + (f" (to {result.reached:,})" if result.reached else "")


def run_apart(jobs: Sequence[Job], limit: float, workers: int) -> Iterator[Any]:
    """The jobs' results in order, from `workers` forks at a time."""
    waiting, running, done = deque(enumerate(jobs)), {}, {}
    try:
        for wanted in range(len(jobs)):
            while wanted not in done:
                while waiting and len(running) < workers:
                    index, job = waiting.popleft()
                    running[index] = Fork(job, limit)
                wait([fork.receiver for fork in running.values()], timeout=0.05)
                for index, fork in list(running.items()):
                    if result := fork.result():
                        done[index] = result
                        running.pop(index).close()
            yield done.pop(wanted)
    finally:
        for fork in running.values():
            fork.close()


class Fork:
    """A job in a process and a folder of its own: it pays for no imports, and leaves nothing."""

    def __init__(self, job: Job, limit: float) -> None:
        context, self.folder = multiprocessing.get_context("fork"), tempfile.TemporaryDirectory()
        self.receiver, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_answer, args=(job, self.folder.name, sender))
        self.process.start()
        sender.close()
        self.limit, self.start = limit, time.perf_counter()

    def result(self) -> Any:
        """None while the job may go on."""
        if self.receiver.poll():
            try:
                return self.receiver.recv()
            except EOFError:
                return "failed: its process died"
        if time.perf_counter() - self.start > self.limit:
            return f"over {self.limit:g} s"
        if psutil.Process(self.process.pid).memory_info().rss > MEMORY:
            return f"over {MEMORY / 2**30:g} GiB"
        return None

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.receiver.close()
        self.folder.cleanup()


def _answer(job: Job, folder: str, sender: Connection) -> None:
    os.chdir(folder)
    try:
        sender.send(job())
    except ValueError as error:
        sender.send(f"refused: {error}")
    except Exception as error:
        sender.send(f"failed: {error!r}")


def clocked(function: Callable[..., Any], *arguments: Any, **named: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **named)
    return time.perf_counter() - start


def mean_seconds(step: Callable[[], float], budget: float) -> float:
    """The mean of the seconds that `step` reports, over as many calls as fit, but at least one."""
    deadline, times = time.perf_counter() + budget, [step()]
    while time.perf_counter() < deadline:
        times.append(step())
    return sum(times) / len(times)
