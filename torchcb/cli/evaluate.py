"""torchcb evaluate"""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from torchcb.data import find, parse, read_file
from torchcb.data.reading import read_names
from torchcb.data.text import UTF8
from torchcb.logs import Evaluation, Log, evaluate
from torchcb.logs.fields import listed, matching
from torchcb.logs.times import is_timestamp
from torchcb.serving.journal import MARK
from torchcb.storage.saving import load

TARGET, MODEL = "target_*", "model_*"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchcb evaluate",
        description="Estimate what a policy would have earned, from a log of another's decisions. "
        "In a pattern such as 'target_*', the star stands for the action.",
    )
    add = parser.add_argument
    add("log", metavar="LOG", help="a CSV, Parquet or JSON Lines file")
    add("--encoding", default=UTF8, metavar="NAME", help="of a CSV file: utf-8, cp1252, ...")
    policy = parser.add_mutually_exclusive_group().add_argument
    policy(
        "--target",
        metavar="PATTERN",
        help=f"its probabilities (default {TARGET}), a column of its actions, or uniform",
    )
    policy("--agent", metavar="FILE", help="instead, a saved agent or a run's checkpoint.pt")
    add(
        "--progressive",
        action="store_true",
        help="score each row, in time order, before a copy of the agent learns it",
    )
    add(
        "--held-out",
        action="store_true",
        help="the agent has learned from none of the rows, even if they match some that it has",
    )
    add(
        "--model",
        metavar="PATTERN",
        help=f"predicted rewards, or none; by default {MODEL}, or else a cross-fitted ridge",
    )
    add(
        "--reward-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="by default, the log's"
    )
    add("--confidence", type=float, default=0.95, metavar="LEVEL", help="by default, 0.95")
    add("--switch", type=float, default=5.0, metavar="WEIGHT", help="switch_dr's threshold")
    add("--shrinkage", type=float, default=10.0, metavar="S", help="shrinkage_dr's constant")
    add("--seed", type=int, default=0, help="fixes the cross-fitting")
    add("--json", action="store_true", help="print the estimates as JSON, and the rest to stderr")
    add("--diagnostics", action="store_true", help="with --json, add the rest under this key")

    add = parser.add_argument_group("The log's columns").add_argument
    for name in ("action", "reward", "propensity"):
        add(f"--{name}", default=name, metavar="COLUMN", help=f"by default, {name}")
    add("--actions", nargs="+", metavar="NAME", help="their names, or one number: how many")
    add("--time", metavar="COLUMN", help="when each row happened, or none; by default, found")
    add("--cluster", metavar="COLUMN", help="equal for rows that are not independent, as a user's")
    add("--probs", metavar="PATTERN", help="the logger's probability of every action")
    add("--mask", metavar="PATTERN", help="1 where an action was allowed")
    for name, purpose in (
        ("features", "by default, all the other columns"),
        ("drop", "columns to leave out"),
        ("categorical", "columns whose numbers stand for categories"),
        ("keep", "columns that are features, though they look like an index or an id"),
    ):
        add(f"--{name}", nargs="*", metavar="COLUMN", help=purpose)
    return parser


def main(arguments: list[str]) -> None:
    options = make_parser().parse_args(arguments)
    if options.progressive and not options.agent:
        raise ValueError("--progressive: expected --agent, the agent that is to learn")
    agent = load(options.agent) if options.agent else None
    settings = ("reward_range", "confidence", "switch", "shrinkage", "seed")
    evaluation = evaluate(
        read_log(options, agent),
        "uniform" if options.target == "uniform" else agent,
        False if options.model == "none" else None,
        progressive=options.progressive,
        held_out=options.held_out,
        **{name: getattr(options, name) for name in settings},
    )
    if options.json:
        print_json(evaluation, options.diagnostics)
    else:
        print(evaluation)


def read_log(options: Namespace, agent: Any) -> Log:
    """The log, with no more of its columns than the evaluation needs."""
    names = read_names(options.log, options.encoding)
    columns = ("action", "reward", "propensity", "probs", "mask", "features", "drop", "categorical")
    given = {name: getattr(options, name) for name in (*columns, "keep", "cluster", "time")}
    parts = {name: value for name, value in given.items() if value is not None}
    known = list(options.actions or ())
    if known:
        parts["actions"] = int(known[0]) if len(known) == 1 and known[0].isdecimal() else known
    if agent is not None and agent.schema is not None:
        parts["schema"], known = agent.schema, known + agent.schema.actions
        if MARK not in names:
            parts["features"] = agent.schema.columns
    others = [name for name in names if name not in parts.get("features", ())]
    drop = list(parts.get("drop", ()))
    if options.time == "none":
        parts["time"] = False
    elif not options.progressive:  # the order does not matter, so times need not be readable
        times = [find(parts.pop("time"), names, "time")] if options.time else []
        drop += [name for name in others if name in times or is_timestamp(name)]
    usual = usual_patterns(options, others, known)
    if agent is None and options.target != "uniform":
        if not (options.target or TARGET in usual):
            raise ValueError(
                f"target: expected --target, --agent, or a column {TARGET} for each action; "
                f"got the columns {', '.join(names):.200}"
            )
        parts["target"] = options.target or TARGET
    if options.model != "none" and (options.model or MODEL in usual):
        parts["model"] = options.model or MODEL
    if agent is None and ("model" in parts or options.model == "none"):
        drop += parts.get("features", ())
        parts |= {"features": (), "categorical": (), "keep": ()}
    if "features" not in parts:
        drop += usual
    return Log.from_file(options.log, options.encoding, **parts | {"drop": drop})


def usual_patterns(options: Namespace, names: list[str], known: list[str]) -> list[str]:
    """Those of TARGET and MODEL that name an action, as a lone "model_version" does not."""
    if not (patterns := [pattern for pattern in (TARGET, MODEL) if matching(pattern, names)]):
        return []
    action = options.action
    table = read_file(
        options.log, lambda names: [find(action, names, "action")], [action], options.encoding
    )
    actions = {*known, *(parse(*table.popitem(), categorical=True).categories or ())}
    return [each for each in patterns if matching(each, names, actions).keys() & actions]


def print_json(evaluation: Evaluation, diagnostics: bool) -> None:
    rest = asdict(evaluation)
    estimates = rest.pop("estimates")
    print(json.dumps(estimates | ({"diagnostics": rest} if diagnostics else {}), indent=2))
    print(f"Actions: {listed(evaluation.actions)}", file=sys.stderr)
    for warning in evaluation.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(evaluation.conclusion, file=sys.stderr)
