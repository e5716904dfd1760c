"""torchcb evaluate"""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from torchcb.data.reading import read_names
from torchcb.logs import Evaluation, Log, evaluate
from torchcb.logs.fields import matching
from torchcb.logs.journal import MARK
from torchcb.logs.reading import is_timestamp
from torchcb.saving import load

TARGET, MODEL = "target_*", "model_*"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchcb evaluate",
        description="Estimate what a policy would have earned, from a log of another's decisions. "
        "In a pattern such as 'target_*', the star stands for the action.",
    )
    add = parser.add_argument
    add("log", metavar="LOG", help="a CSV, Parquet or JSON Lines file")
    policy = parser.add_mutually_exclusive_group().add_argument
    policy("--target", metavar="PATTERN", help=f"its probabilities (default {TARGET}), or uniform")
    policy("--agent", metavar="FILE", help="instead, a saved agent or a run's checkpoint.pt")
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
    add("--probs", metavar="PATTERN", help="the logger's probability of every action")
    add("--mask", metavar="PATTERN", help="1 where an action was allowed")
    for name, purpose in (
        ("features", "by default, all the other columns"),
        ("drop", "columns to leave out"),
        ("categorical", "columns whose numbers stand for categories"),
    ):
        add(f"--{name}", nargs="*", metavar="COLUMN", help=purpose)
    return parser


def main(arguments: list[str]) -> None:
    options = make_parser().parse_args(arguments)
    agent = load(options.agent) if options.agent else None
    settings = ("reward_range", "confidence", "switch", "shrinkage", "seed")
    evaluation = evaluate(
        read_log(options, agent),
        "uniform" if options.target == "uniform" else agent,
        False if options.model == "none" else None,
        **{name: getattr(options, name) for name in settings},
    )
    if options.json:
        print_json(evaluation, options.diagnostics)
    else:
        print(evaluation)


def read_log(options: Namespace, agent: Any) -> Log:
    """The log, with no more of its columns than the evaluation needs."""
    names = read_names(options.log)
    columns = ("action", "reward", "propensity", "probs", "mask", "features", "drop", "categorical")
    parts = {name: value for name in columns if (value := getattr(options, name)) is not None}
    if agent is not None and agent.schema is not None:
        parts["schema"] = agent.schema
        if MARK not in names:
            parts["features"] = agent.schema.columns
    # A feature may well be called "model_year".
    others = [name for name in names if name not in parts.get("features", ())]
    targets, models = (matching(pattern, others).values() for pattern in (TARGET, MODEL))
    if agent is None and options.target != "uniform":
        parts["target"] = options.target or TARGET
    if options.model != "none" and (options.model or models):
        parts["model"] = options.model or MODEL
    if agent is None and ("model" in parts or options.model == "none"):
        parts |= {"features": (), "categorical": ()}
    stamps = filter(is_timestamp, others)  # the order of the rows does not matter here
    parts["drop"] = [*parts.get("drop", ()), *targets, *models, *stamps]
    return Log.from_file(options.log, **parts)


def print_json(evaluation: Evaluation, diagnostics: bool) -> None:
    rest = asdict(evaluation)
    estimates = rest.pop("estimates")
    print(json.dumps(estimates | ({"diagnostics": rest} if diagnostics else {}), indent=2))
    for warning in evaluation.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(evaluation.conclusion, file=sys.stderr)
