"""torchcb sweep. Each of its agents and problems is read as options of `torchcb train`."""

import json
import os
import shlex
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from torchcb.cli import train
from torchcb.cli.components import DEFAULTS, PlainHelp, find_class, parse_or_explain
from torchcb.cli.configs import with_configs_read
from torchcb.cli.options import COLUMN_LISTS, add_table_options
from torchcb.core.checks import check_choice
from torchcb.sweeps import tables
from torchcb.sweeps.board import BOARD
from torchcb.sweeps.reporting import summarise
from torchcb.training import SweepError, sweep
from torchcb.training.building import takes
from torchcb.training.folder import new_folder

#: Options of `torchcb train`, by name.
Options = dict[str, Any]

SHARED = ("rounds", "batch_size", "delay", "workers", "device", "ray")
LISTS = ("agents", "oracle", "env", "data", *COLUMN_LISTS)
TABLE = ("label", "group", "encoder", *COLUMN_LISTS, "passes", "encoding", "slots", "continuous")
#: The options that an entry of each kind may set.
ALLOWED = {"settings": ("agent", "oracle"), "problems": ("env", "data", *TABLE)}


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchcb sweep",
        usage="%(prog)s [--data FILE... --label COLUMN] [--env NAME...] [--agents NAME...] "
        "[--seeds N] [--out DIR] [OPTION ...]",
        description="Play every agent on every problem with every seed; run it again to play only "
        "what is missing. Classes and their options are named as in torchcb train, and each may "
        "take several values: --oracle Ridge MLP --oracle.penalty 1 10 --agent.floor 0 0.01.",
        exit_on_error=False,
        formatter_class=PlainHelp,
    )
    add = parser.add_argument
    add("--config", action="config", metavar="FILE", help="a YAML file of these options")
    names: Options = {"nargs": "+", "type": str, "default": [], "metavar": "NAME"}
    add("--agents", **names, help="built in, or my_module.MyAgent; by default, SquareCB")
    add("--oracle", **names, help="for the agents that take one")
    add("--env", **names, help="simulations to play")
    add("--seeds", type=int, default=10, metavar="N", help="play seeds 0 to N - 1")
    add("--rounds", type=int, metavar="N", help="at most; by default a table's rows, or 10000")
    add("--batch-size", type=int, metavar="N", help="by default, 2% of the rounds so far")
    add("--delay", type=int, default=0, metavar="N", help="rounds that a reward takes to arrive")
    add("--out", metavar="DIR", help="the sweep's folder; by default, a new one under runs/")
    add("--workers", type=int, metavar="N", help="runs at once; by default, one for each core")
    add("--device", default="auto", help="cpu or cuda; auto picks CUDA when present")
    add("--ray", metavar="ADDRESS", help="play on this Ray cluster; auto finds this machine's")
    add_table_options(parser, nargs="+", type=str, default=[])

    add = parser.add_argument_group("For a YAML file").add_argument
    entries: Options = {"type": dict[str, Options], "default": {}, "metavar": "DICT"}
    add("--settings", **entries, help="more agents: {label: {agent: ..., oracle.lr: ...}}")
    add("--problems", **entries, help="more problems: {label: {data: ..., label: ...}}")
    add("--grid", type=Options, default={}, metavar="DICT", help="{oracle.lr: [values], ...}")
    return parser


def main(arguments: list[str]) -> None:
    sys.path.insert(0, str(Path.cwd()))
    arguments, flags = split_grid(arguments)
    arguments, stray = split_grid(with_configs_read(arguments, LISTS))
    if stray:
        raise ValueError(f"--config: expected {min(stray)} under grid or in an entry, not alone")
    options = parse_or_explain(make_parser(), arguments)
    agents, problems = agent_entries(options), problem_entries(options)
    grid = ({"oracle": options.oracle} if options.oracle else {}) | options.grid | flags
    for name, values in sorted(grid.items(), key=lambda axis: "." in axis[0]):
        if name.startswith("env."):
            problems = crossed(problems, name, values)
        else:
            agents = crossed(agents, name, values)
    makers = {label: train.agent_of(parse(entry)) for label, entry in agents.items()}
    with ThreadPoolExecutor(os.cpu_count()) as readers:
        found = readers.map(train.problem_of, map(parse, problems.values()))
        played = dict(zip(problems, found, strict=True))
    out = Path(options.out) if options.out else new_folder("sweep")
    shared = {name: options[name] for name in SHARED}
    try:
        results = sweep(makers, played, options.seeds, out, **shared)
    except KeyboardInterrupt:
        print(f"Stopped. To continue, run the command again with --out {out}", file=sys.stderr)
        raise
    except SweepError as error:
        count, *failures = str(error).splitlines()
        print(*failures, sep="\n", file=sys.stderr)
        raise ValueError(count) from error
    finally:
        if not options.out and not any(out.iterdir()):  # the sweep was refused
            out.rmdir()
    print(tables.plain(*summarise(results)), end="\n\n")
    print(
        shlex.join(["torchcb", "report", str(out)]), train.tensorboard_line(out / BOARD), sep="\n"
    )


def split_grid(arguments: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Take out the options of classes, such as --oracle.lr 0.01 0.001, which have dotted names."""
    rest: list[str] = []
    grid: dict[str, list[str]] = {}
    target = rest
    for argument in arguments:
        name, _, value = argument.partition("=")
        if name.startswith("--") and "." in name:
            target = grid[name[2:]] = [value] if value else []
        else:
            target = rest if argument.startswith("--") else target
            target.append(argument)
    return rest, grid


def agent_entries(options: Namespace) -> dict[str, Options]:
    names = options.agents or ([] if options.settings else ["SquareCB"])
    return labelled("settings", [(name, {"agent": name}) for name in names], options.settings)


def problem_entries(options: Namespace) -> dict[str, Options]:
    """Each table is labelled by its file's name, or by its path where two share a name."""
    table = {name: options[name] for name in TABLE if options[name] not in (None, [])}
    table = {name: value for name, value in table.items() if value is not False}
    names = [train.problem_name(Namespace(data=file)) for file in options.data]
    entries = [
        (name if names.count(name) == 1 else file, {"data": file})
        for name, file in zip(names, options.data, strict=True)
    ]
    entries += [(name, {"env": name}) for name in options.env]
    found = labelled("problems", entries, options.problems)
    if not any("data" in entry for entry in found.values()):
        return {label: table | entry for label, entry in (found or {"digits": {}}).items()}
    return {label: table | entry if "data" in entry else entry for label, entry in found.items()}


def labelled(
    kind: str, named: list[tuple[str, Options]], written: dict[str, Options]
) -> dict[str, Options]:
    for label, entry in written.items():
        for name in entry:
            check_choice(f"--{kind} {label}", name.partition(".")[0], ALLOWED[kind])
    return distinct([*named, *written.items()])


def distinct(entries: list[tuple[str, Options]]) -> dict[str, Options]:
    for label, count in Counter(label for label, _ in entries).items():
        if count > 1:
            raise ValueError(f"{label}: given twice; each agent and problem needs its own label")
    return dict(entries)


def crossed(entries: dict[str, Options], name: str, values: Any) -> dict[str, Options]:
    """A copy for each value, of each entry that takes this option and has not set it."""
    values = values if isinstance(values, list) else [values]
    texts = [as_text(value) for value in values]
    if not texts:
        raise ValueError(f"--{name}: expected one or more values, got none")
    takers = [label for label, entry in entries.items() if takes_option(entry, name)]
    if not takers:
        raise ValueError(f"--{name}: not an option of {' or '.join(entries)}")
    if not (takers := [label for label in takers if not sets_option(entries[label], name)]):
        raise ValueError(f"--{name}: would change nothing, since each entry has its own value")
    grown = []
    for label, entry in entries.items():
        if label not in takers:
            grown.append((label, entry))
            continue
        for text in texts:
            suffix = text if name == "oracle" else f"{name.rpartition('.')[2]}={text}"
            grown.append((f"{label} {suffix}" if len(texts) > 1 else label, entry | {name: text}))
    return distinct(grown)


def role_and_option(name: str) -> list[str]:
    return ("agent.oracle" if name == "oracle" else f"{name}.").split(".")[:2]


def takes_option(entry: Options, name: str) -> bool:
    role, option = role_and_option(name)
    if role == "oracle" and not takes(chosen(entry, "agent"), "oracle"):
        return False
    return (cls := chosen(entry, role)) is not None and takes(cls, option)


def sets_option(entry: Options, name: str) -> bool:
    role, option = role_and_option(name)
    written = entry.get(role)
    nested = written.get("init_args", {}) if isinstance(written, dict) else {}
    return name in entry or option in nested


def chosen(entry: Options, role: str) -> Any:
    """The class in that role. The entry cannot be parsed yet: it may lack a required option."""
    if (name := entry.get(role)) is None:
        return DEFAULTS.get(role)
    name = name.get("class_path", "") if isinstance(name, dict) else str(name)
    if not (cls := find_class(role, name)):
        raise ValueError(f"{role}: expected a built-in class or my_module.MyClass, got {name!r}")
    return cls


def parse(entry: Options) -> Namespace:
    arguments = []
    for name, value in sorted(entry.items(), key=lambda option: "." in option[0]):
        if name in COLUMN_LISTS and isinstance(value, list):
            arguments += [f"--{name}", *map(as_text, value)]
        elif name == "continuous":
            arguments += ["--continuous"] * bool(value)
        else:
            arguments.append(f"--{name}={as_text(value)}")
    return train.parse(arguments)[0]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
