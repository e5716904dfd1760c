"""torchcb train"""

import argparse
import os
import shlex
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from torchcb import oracles
from torchcb.agents import Agent, SquareCB
from torchcb.cli.components import PlainHelp, add_component, class_name, maker_of, parse_or_explain
from torchcb.cli.configs import with_configs_read
from torchcb.cli.describing import describe
from torchcb.cli.options import (
    COLUMN_LISTS,
    OPENML,
    add_run_options,
    add_table_options,
    read_kinds,
    tensorboard_line,
)
from torchcb.core.checks import check_seed
from torchcb.data.columns import counted
from torchcb.data.text import UTF8
from torchcb.envs import Environment, Table
from torchcb.training import Result, train
from torchcb.training.building import build, build_agent, takes
from torchcb.training.folder import CHECKPOINT, CONFIG, new_folder
from torchcb.training.recorder import Announcement
from torchcb.training.run import pick_device
from torchcb.training.stream import count_rounds


def make_parser(oracle: type | None) -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchcb train",
        usage="%(prog)s [--data FILE --label COLUMN | --env NAME] [--agent NAME] [OPTION ...]",
        description="Play an agent against a table or a simulation, with a live TensorBoard "
        "dashboard. With neither, it plays scikit-learn's digits. Options of a class follow "
        "its name, as in --oracle Ridge --oracle.penalty 10.",
        exit_on_error=False,
        allow_abbrev=False,
        formatter_class=PlainHelp,
    )
    parser.add_argument("--config", action="config", metavar="FILE", help="a YAML file of options")
    add_run_options(parser)
    add_table_options(parser)
    add_component(parser, "env", Environment, None)
    add_component(parser, "agent", Agent, SquareCB)
    add_component(parser, "oracle", oracles.Oracle, oracle)
    return parser


def main(arguments: list[str]) -> None:
    sys.path.insert(0, str(Path.cwd()))
    options, config = parse(arguments)
    seed = check_seed(options.seed)
    problem = problem_of(options)
    env = problem if isinstance(problem, Table) else build(problem, seed)
    config["rounds"] = rounds = count_rounds(env, options.rounds)
    agent = build_agent(agent_of(options), env.spec, rounds, seed)
    device = pick_device(options.device)
    out = Path(options.out).expanduser() if options.out else new_folder(problem_name(options))
    watch = f"{describe(env, rounds)}\nLogging to {out}. To watch: {tensorboard_line(out)}"
    if options.resume and not (out / CHECKPOINT).exists():
        watch = f"{out} has no checkpoint, so this run starts at round 0.\n{watch}"
    folder = out.absolute()  # a user's class may change the working directory
    try:
        result = train(
            agent,
            env,
            rounds,
            out,
            batch_size=options.batch_size,
            delay=options.delay,
            device=device,
            resume=options.resume,
            callbacks=[Announcement(watch)],
            checkpoint_every=options.checkpoint_every,
            progress=True,
            config=config,
        )
    except (KeyboardInterrupt, SystemExit):
        again = shlex.join(["torchcb", "train", "--out", str(out), "--resume"])
        print(f"Stopped. To continue: {again}", file=sys.stderr)
        raise
    finally:
        if not options.out and not any(folder.iterdir()):  # the run was refused
            os.removedirs(out)
    print(summary(result), tensorboard_line(out), sep="\n\n")


def parse(arguments: list[str]) -> tuple[Namespace, dict[str, Any]]:
    """The options, and the config that repeats them. A resumed run's own config lies beneath."""
    saved = saved_config(arguments)
    arguments = ["--config", str(saved), *arguments] if saved else arguments
    arguments = with_configs_read(with_classes_named(arguments), COLUMN_LISTS)
    options = parse_or_explain(parser := make_parser(oracles.default), arguments)
    if options.resume and options.out is None:
        raise ValueError("--resume: expected --out, the folder of the run to continue")
    if not takes(maker_of(options.agent), "oracle"):
        options = parse_or_explain(parser := make_parser(None), arguments)
        if options.oracle:
            raise ValueError(f"--oracle: {options.agent.class_path} takes no oracle")
    # False keeps an option that was set to null. Its keyword differs between versions.
    config = yaml.safe_load(parser.dump(options, "yaml", False))
    if saved:
        refuse_other_options(saved, config)
    if options.data and not options.data.startswith(OPENML):
        config["data"] = str(Path(options.data).expanduser().absolute())
    kept = {k: v for k, v in config.items() if v is not None and k not in ("out", "resume")}
    return options, kept


def with_classes_named(arguments: list[str]) -> list[str]:
    named = []
    for before, argument in pairwise(["", *arguments]):
        pair = argument if argument.startswith("--") else f"{before}={argument}"
        option, _, value = pair.partition("=")
        role = option[2:].removesuffix(".help") if option.startswith("--") else ""
        named.append(argument.replace(value, class_name(role, value)))
    return named


def refuse_other_options(saved: Path, config: dict[str, Any]) -> None:
    """A checkpoint knows only the options that a class keeps as attributes. The config has all."""
    before = yaml.safe_load(saved.read_text("utf-8"))
    for part, place in (("env", "env"), ("agent", "agent"), ("oracle", "agent.oracle")):
        then, now = ((c.get(part) or {}).get("init_args", {}) for c in (before, config))
        for name, value in then.items():
            if now.get(name, value) != value:
                change = f"{place}.{name} is {now[name]}"
                raise ValueError(f"resume: {change}, but {saved.parent} was run with {value}")


def saved_config(arguments: list[str]) -> Path | None:
    """The config of the run that is to be resumed, if it got as far as writing one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--out")
    parser.add_argument("--resume", action="store_true")
    options, others = parser.parse_known_args(arguments)
    if options.resume and options.out:
        if (path := Path(options.out, CONFIG).expanduser()).is_file():
            return path
        if not others:
            raise ValueError(f"--resume: there is no run in {options.out}")
    return None


def agent_of(options: Namespace) -> partial:
    agent = maker_of(options.agent)
    return partial(agent, oracle=maker_of(options.oracle)) if options.oracle else agent


def problem_of(options: Namespace) -> Table | partial:
    """A table, or the maker of a simulation."""
    columns = {name: options[name] for name in ("label", "group", "encoder", *COLUMN_LISTS)}
    columns["kinds"] = read_kinds(options.kinds)
    columns["continuous"] = options.continuous
    table = {"passes": options.passes, "seed": options.seed, "slots": options.slots}
    if options.env and (options.data or options.passes != 1 or options.slots is not None):
        raise ValueError("--env: expected a simulation or a table's options, got both")
    if options.encoding and (options.data or OPENML).startswith(OPENML):
        raise ValueError("--encoding: expected a file in --data as well")
    if options.data is None:
        if given := [name for name, value in columns.items() if value]:
            raise ValueError(f"--{given[0]}: expected --data as well")
        return maker_of(options.env) if options.env else Table.digits(**table)
    if options.data.startswith(OPENML):
        if not (number := options.data.removeprefix(OPENML)).isdecimal():
            raise ValueError(f"--data: expected a number after {OPENML}, got {number!r}")
        return Table.from_openml(int(number), **columns, **table)
    return Table.from_file(options.data, encoding=options.encoding or UTF8, **columns, **table)


def problem_name(options: Namespace) -> str:
    if options.data:
        return Path(options.data.replace(OPENML, "openml")).name.split(".")[0]
    return options.env.class_path.rpartition(".")[2] if options.env else "digits"


def summary(result: Result) -> str:
    rounds, updates = result.rounds, counted(result.updates, "update")
    lines = [
        f"rounds       {rounds:,} in {result.seconds:.1f} s, with {updates}",
        f"regret       {result.regret:,.1f} ({result.regret / rounds:.4g} a round)",
        f"reward       {result.reward:,.1f} ({result.reward / rounds:.4g} a round)",
    ]
    if result.policy_regret is not None:
        lines.insert(2, f"             {result.policy_regret:,.1f} against the best policy")
    if result.oracle_loss is not None:
        lines.append(f"oracle loss  {result.oracle_loss:.4g}")
    return "\n".join(lines)
