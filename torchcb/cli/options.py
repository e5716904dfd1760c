"""The options of torchcb train that name no class. Checking their spelling needs no torch."""

import shlex
import shutil
import sys
from argparse import ArgumentParser
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

OPENML = "openml:"
COLUMN_LISTS = ("rewards", "drop", "keep", "categorical", "kinds")
#: The options that jsonargparse adds or that need it. A class's own options follow a dot.
OTHERS = ("--config", "--print_config", "--env", "--agent", "--oracle")


def add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=int, metavar="N", help="the total; by default a table's rows, or 10000")
    add("--seed", type=int, default=0, help="fixes the whole run")
    add("--batch-size", type=int, metavar="N", help="by default, 2% of the rounds so far")
    add("--delay", type=int, default=0, metavar="N", help="rounds that a reward takes to arrive")
    add("--device", default="auto", help="cpu, cuda or cuda:N; auto picks CUDA when present")
    add(
        "--out", type=str, metavar="DIR", help="the run's folder; by default, a new one under runs/"
    )
    add("--resume", action="store_true", help="continue the run in --out")
    add("--checkpoint-every", type=float, default=30.0, metavar="S", help="seconds between them")


def add_table_options(parser: ArgumentParser, **data: Any) -> None:
    add = parser.add_argument_group("Playing a table").add_argument
    data.update(type=str, metavar="FILE")
    add("--data", help=f"a CSV, TSV, Parquet or JSON Lines file, or {OPENML}ID", **data)
    add("--label", type=str, metavar="COLUMN", help="the column of labels; by default, label")
    add(
        "--encoding",
        type=str,
        metavar="NAME",
        help="of a CSV file: utf-8 by default, or cp1252, ...",
    )
    for name, purpose in (
        ("rewards", "instead of a label, each action's column of rewards; with --group, the one"),
        ("drop", "columns to leave out"),
        ("keep", "columns that are features, though they look like an index or an id"),
        ("categorical", "columns whose numbers stand for categories"),
    ):
        add(f"--{name}", nargs="*", type=str, default=[], metavar="COLUMN", help=purpose)
    kinds = "what a column holds: number, category, id, list, text, date or date:FORMAT"
    add("--kinds", nargs="*", type=str, default=[], metavar="COLUMN=KIND", help=kinds)
    add("--group", type=str, metavar="COLUMN", help="with a row for each candidate, its request")
    add("--encoder", type=str, metavar="MODEL", help="a sentence-transformers model, for text")
    add("--slots", type=int, metavar="N", help="each round is a slate of N different actions")
    add("--continuous", action="store_true", help="the label is a number; pay -|action - label|")
    add("--passes", type=int, default=1, metavar="N", help="how many times each row is played")


def read_kinds(pairs: list[str]) -> dict[str, str]:
    """What --kinds was given."""
    if odd := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--kinds: expected COLUMN=KIND, such as user=id, got {odd[0]!r}")
    return dict(pair.rsplit("=", 1) for pair in pairs)


def refuse_unknown(arguments: list[str]) -> None:
    """Name a misspelt option at once, and not after the seconds that the imports take."""
    add_run_options(parser := ArgumentParser())
    add_table_options(parser)
    known = [*OTHERS, *parser._option_string_actions]
    for argument in arguments:
        name = argument.partition("=")[0].partition(".")[0].removesuffix("+")
        if name.startswith("--"):
            check_known(name, name, known, "--help")


def check_known(name: str, option: str, known: Collection[str], listing: str) -> None:
    if option not in known:
        close = get_close_matches(option, known, n=1)
        advice = f"did you mean {close[0]}?" if close else f"{listing} lists them"
        raise ValueError(f"{name}: there is no such option; {advice}")


def tensorboard_line(out: Path) -> str:
    """The command to paste, which also works when this environment is not activated."""
    beside = Path(sys.executable).with_name("tensorboard")
    program = str(beside) if beside.exists() and not shutil.which("tensorboard") else "tensorboard"
    return shlex.join([program, "--logdir", str(out)])
