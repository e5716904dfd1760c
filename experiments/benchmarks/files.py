"""Every reader of tables and logs, and every way to use a log."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import torch

import torchcb
from benchmarks.cells import Growth, Result, Timing, clocked, mean_seconds, print_grid
from benchmarks.options import Options
from benchmarks.playing import quietly, warm_up
from torchcb import Log, SquareCB
from torchcb.envs import Table
from torchcb.logs import estimators, intervals
from torchcb.oracles import Ridge

FORMATS = ("csv", "csv.gz", "tsv", "jsonl", "parquet")
#: Rows, K and d.
Shape = tuple[int, int, int]


def shapes(options: Options) -> tuple[dict[str, Shape], list[Growth]]:
    """Each large shape beside one a tenth of its size."""
    long, tall, short = (max(2, options.count(rows)) for rows in (10_000, 20_000, 1000))
    columns = {
        "K = d = 2": (long, 2, 2),
        f"{long:,} rows": (long, 10, 16),
        f"{10 * long:,} rows": (10 * long, 10, 16),
        "K = 1,000": (tall, 1000, 16),
        "K = 10,000": (tall, 10_000, 16),
        "d = 200": (short, 10, 200),
        "d = 2,000": (short, 10, 2000),
    }
    names = list(columns)
    return columns, [
        Growth("p in rows", *names[1:3], 10, needed=0),
        Growth("p in K", *names[3:5], 10, needed=1),
        Growth("p in d", *names[5:7], 10, needed=1),
    ]


def write(folder: Path, shape: Shape, format: str) -> Path:
    """A file that is a log, and a table whose label is the action. It is written once."""
    (rows, actions, features), path = shape, folder / f"{'-'.join(map(str, shape))}.{format}"
    if not path.exists():
        columns = "".join(f", round(random(), 5) AS x{index}" for index in range(features))
        query = (
            f"SELECT i % {actions} AS action, (random() < 0.3)::INT AS reward, "
            f"1 / {actions} AS propensity {columns} FROM range({rows}) AS rows(i)"
        )
        separator = "(DELIMITER '\t')" if format == "tsv" else ""
        with duckdb.connect() as database:
            database.execute("SET enable_progress_bar = false")
            database.execute(f"COPY ({query}) TO '{path}' {separator}")
    return path


def read_table(path: Path) -> None:
    Table.from_file(path, label="action", drop=["reward", "propensity"]).draw(0, 1)


def evaluate_command(path: Path) -> None:
    quietly("evaluate", str(path), "--target", "uniform")


def time_reader(reader: tuple[Callable[[Path], Any], str], shape: Shape, folder: Path) -> Timing:
    read, format = reader
    return Timing(clocked(read, write(folder, shape, format)) / shape[0])


def readers(options: Options) -> None:
    """Table.from_file and Log.from_file on each format, and the command torchcb evaluate."""
    warm_up()
    subjects = {f"Table, {format}": (read_table, format) for format in FORMATS}
    subjects |= {f"Log, {format}": (Log.from_file, format) for format in ("csv", "parquet")}
    subjects["torchcb evaluate, parquet"] = evaluate_command, "parquet"
    sizes, growths = shapes(options)
    with TemporaryDirectory() as folder:
        for name in filter(options.wants, subjects):
            for shape in sizes.values():
                write(Path(folder), shape, subjects[name][1])
        timer = partial(time_reader, folder=Path(folder))
        columns = {name: partial(timer, shape=shape) for name, shape in sizes.items()}
        print_grid("Reading a file: us a row.", subjects, columns, growths, options, limit=4)


def ridge_agent(log: Log) -> SquareCB:
    return SquareCB(Ridge(log.spec))


def time_use(use: Callable[[Log], Any], shape: Shape) -> Timing:
    (rows, actions, features), stream = shape, torch.Generator().manual_seed(0)
    x, reward = torch.randn(rows, features, generator=stream), torch.rand(rows, generator=stream)
    propensity = torch.full((rows,), 1 / actions)
    log = Log(x, torch.arange(rows) % actions, reward, propensity, actions=actions)
    return Timing(clocked(use, log) / rows)


def through_ledger(log: Log) -> None:
    ledger = torchcb.Ledger(ridge_agent(log), window=1, folder="ledger")
    for now, context in enumerate(log.context.split(1000)):
        ledger.reward(ledger.act(context.x, now=now)[0], log.reward[context.round], now=now)
    ledger.advance(len(log) + 1)  # so that every decision is learned and written
    ledger.close()


USES = {
    "evaluate, no model": lambda log: torchcb.evaluate(log, "uniform", False),
    "evaluate, cross-fitted": lambda log: torchcb.evaluate(log, "uniform"),
    "evaluate, an agent": lambda log: torchcb.evaluate(log, ridge_agent(log), False),
    "warm_start": lambda log: torchcb.warm_start(ridge_agent(log), log),
    "Ledger": through_ledger,
}


def logs(options: Options) -> None:
    """torchcb.evaluate, warm_start and the Ledger, in memory and with Ridge."""
    sizes, growths = shapes(options)
    growths[-1] = Growth("p in d", growths[-1].small, growths[-1].large, 10, needed=2)
    time_use(USES["evaluate, cross-fitted"], (100, 2, 2))  # imports
    columns = {name: partial(time_use, shape=shape) for name, shape in sizes.items()}
    print_grid("Using a log: us a row.", USES, columns, growths, options, limit=6)


def time_formula(formula: Callable[..., Any], rows: int, budget: float) -> Result:
    terms = 2 * torch.rand(rows, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    offered = dict.fromkeys(("weight", "reward", "residual", "direct", "term", "terms"), terms)
    offered |= {"threshold": 5.0, "shrinkage": 10.0, "value": 1.0, "confidence": 0.95}
    offered |= {"rows": rows, "surprise": (-1.0, 1.0), "reward_range": (0.0, 2.0)}
    given = {name: offered[name] for name in inspect.signature(formula).parameters}
    formula(**given)
    return Timing(mean_seconds(partial(clocked, formula, **given), budget) / rows)


def formulas(options: Options) -> None:
    """Each estimator and interval alone."""
    subjects = {
        name: function
        for module in (estimators, intervals)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }
    intervals.quantile(0.95, 10)  # imports
    timer, many = partial(time_formula, budget=0.02 * options.patience), options.count(10**6)
    columns = {f"{rows:,} rows": partial(timer, rows=rows) for rows in (100, many, 10 * many)}
    growth = Growth("p in rows", *list(columns)[-2:], 10, needed=0)
    print_grid("Estimators: ns a row.", subjects, columns, [growth], options, limit=3, unit=1e-9)
