"""torchcb evaluate"""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchcb.agents import Agent
from torchcb.bandit import Bandit
from torchcb.cli.options import read_kinds
from torchcb.data import find, parse, read_file
from torchcb.data.columns import among
from torchcb.data.reading import read_names
from torchcb.data.text import UTF8
from torchcb.logs import Evaluation, Log, evaluate
from torchcb.logs.fields import matching
from torchcb.logs.formats import FORMATS, format_of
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
    add(
        "log",
        metavar="LOG",
        help="a CSV, Parquet or JSON Lines file, or Vowpal Wabbit's .vw or .dsjson",
    )
    add("--format", choices=FORMATS, help="for Vowpal Wabbit's log under any other name")
    add("--encoding", default=UTF8, metavar="NAME", help="of a CSV file: utf-8, cp1252, ...")
    policy = parser.add_mutually_exclusive_group().add_argument
    policy(
        "--target",
        metavar="PATTERN",
        help=f"its probabilities (default {TARGET}), a column of its actions, or uniform",
    )
    policy(
        "--agent",
        metavar="FILE",
        help="instead, a saved agent, a run's checkpoint.pt, or Bandit for a new one",
    )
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
        "--explore",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="mix this share of uniform play into the policy, as torchcb serve would",
    )
    add(
        "--model",
        metavar="PATTERN",
        help=f"predicted rewards, or none; by default {MODEL}, or else a cross-fitted model",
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
    add("--group", metavar="COLUMN", help="with one row for each candidate, the row's request")
    add("--actions", nargs="+", metavar="NAME", help="their names, or one number: how many")
    add("--time", metavar="COLUMN", help="when each row happened, or none; by default, found")
    add("--cluster", metavar="COLUMN", help="equal for rows that are not independent, as a user's")
    add("--pdrop", metavar="COLUMN", help="the probability that a row like this was dropped")
    add("--position", metavar="COLUMN", help="with a row for each place of a slate, that place")
    add("--slate", metavar="COLUMN", help="its slate, if propensities are given the earlier places")
    add("--interval", nargs=2, type=float, metavar=("LOW", "HIGH"), help="for continuous actions")
    add("--probs", metavar="PATTERN", help="the logger's probability of every action")
    add("--mask", metavar="PATTERN", help="1 where an action was allowed")
    for name, purpose in (
        ("features", "by default, all the other columns"),
        ("drop", "columns to leave out"),
        ("categorical", "columns whose numbers stand for categories"),
        ("keep", "columns that are features, though they look like an index or an id"),
    ):
        add(f"--{name}", nargs="*", metavar="COLUMN", help=purpose)
    add("--kinds", nargs="*", default=[], metavar="COLUMN=KIND", help="as for torchcb train")
    add("--encoder", metavar="MODEL", help="a sentence-transformers model, for text")
    return parser


def main(arguments: list[str]) -> None:
    options = make_parser().parse_args(arguments)
    if options.progressive and not options.agent:
        raise ValueError("--progressive: expected --agent, the agent that is to learn")
    agent = read_agent(options)
    settings = ("explore", "reward_range", "confidence", "switch", "shrinkage", "seed")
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


def read_agent(options: Namespace) -> Agent | None:
    if not options.agent:
        return None
    if options.agent == "Bandit" and not Path(options.agent).exists():
        kinds = dict.fromkeys(options.categorical or (), "id") | read_kinds(options.kinds)
        return Bandit(options.seed, encoder=options.encoder, kinds=kinds)
    agent = load(options.agent)
    if agent.schema and options.kinds:
        raise ValueError(
            "--kinds: expected none, since a saved agent reads columns as it learned them"
        )
    return agent


def read_log(options: Namespace, agent: Any) -> Log:
    """The log, with no more of its columns than the evaluation needs."""
    columns = ("action", "reward", "propensity", "probs", "mask", "features", "drop", "categorical")
    others = (
        "keep",
        "cluster",
        "time",
        "group",
        "pdrop",
        "encoder",
        "position",
        "slate",
        "interval",
    )
    given = {name: getattr(options, name) for name in (*columns, *others)}
    given["kinds"] = read_kinds(options.kinds) or None
    parts = {name: value for name, value in given.items() if value is not None}
    known = list(options.actions or ())
    if known:
        parts["actions"] = int(known[0]) if len(known) == 1 and known[0].isdecimal() else known
    if schema := agent and agent.schema:
        parts["schema"], known = schema, known + schema.actions
    if options.time == "none":
        parts["time"] = False
    if format_of(options.log, options.format):
        if agent is None and options.target != "uniform":
            raise ValueError("target: expected --agent or --target uniform, for a log of this form")
        if options.model not in (None, "none"):
            parts["model"] = options.model
    else:
        parts = with_columns(parts, options, agent, known)
    return Log.from_file(options.log, options.encoding, options.format, **parts)


def with_columns(
    parts: dict[str, Any], options: Namespace, agent: Any, known: list[str]
) -> dict[str, Any]:
    """The options of a table's log, with its target, its model and the features that are needed."""
    names, schema = read_names(options.log, options.encoding), parts.get("schema")
    if schema and not schema.open and MARK not in names:
        parts["features"] = schema.columns
        if schema.candidates:
            parts["features"] += [
                *schema.candidates.columns,
                *filter(None, [schema.candidates.name]),
            ]
        elif options.group:
            del parts["features"]  # some other column names the candidates
    others = [name for name in names if name not in parts.get("features", ())]
    drop = list(parts.get("drop", ()))
    if options.time != "none" and not options.progressive:
        # The order does not matter, so times need not be readable.
        times = [find(parts.pop("time"), names, "time")] if options.time else []
        drop += [name for name in others if name in times or is_timestamp(name)]
    if options.group:  # each row has its own candidate's number
        # A candidate's own "model" is too likely a feature to be taken for predictions.
        target, model = "target", None
        usual = [target] if agent is None and among([target], others) else []
    else:
        target, model, usual = TARGET, MODEL, usual_patterns(options, others, known)
    if agent is None and options.target != "uniform":
        if not (options.target or target in usual):
            raise ValueError(
                f"target: expected --target, --agent, or a column {target} for each action; "
                f"got the columns {', '.join(names):.200}"
            )
        parts["target"] = options.target or target
    if options.model != "none" and (options.model or model in usual):
        parts["model"] = options.model or model
    if agent is None and ("model" in parts or options.model == "none") and not options.group:
        drop += parts.get("features", ())
        parts |= {"features": (), "categorical": (), "keep": (), "kinds": None, "encoder": None}
    if "features" not in parts:
        drop += usual
    return parts | {"drop": drop}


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
    print(f"Actions: {evaluation.offered}", file=sys.stderr)
    for warning in evaluation.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(evaluation.conclusion, file=sys.stderr)
