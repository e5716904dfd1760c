"""A sweep's agents and problems, checked, identified, and packed to travel to workers."""

import inspect
import pickle
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from torch import nn

from torchcb.envs import Environment, Simulation, Table
from torchcb.storage.recipes import describe, flatten
from torchcb.sweeps.identity import Fingerprint, named_files
from torchcb.sweeps.packing import pack
from torchcb.training.building import Maker, build, oracle_maker, takes, unpack
from torchcb.training.stream import count_rounds

Problem = str | PathLike[str] | Table | Maker


@dataclass(frozen=True)
class Part:
    """An agent or a problem.

    Attributes:
        payload: A table, or a pickled maker. Each run unpickles its own, and so shares no state.
        digest: Identifies its resolved settings, its data and the user's code in it.
        settings: For people to read, as {"agent.oracle.penalty": 1.0, ...}.
    """

    payload: Table | bytes
    digest: str
    settings: dict[str, Any]


def agent_part(label: str, maker: Maker) -> Part:
    name = f"agents[{label!r}]"
    settings = {"agent": _resolve(name, maker)}
    if (oracle := oracle_maker(maker)) is not None:
        del settings["agent"][1]["oracle"]
        settings["oracle"] = _resolve(f"{name}'s oracle", oracle)
    return _packed(name, maker, settings)


def problem_part(label: str, problem: Problem, rounds: int | None) -> tuple[Part, int]:
    """The problem, and how many rounds of it to play: `rounds`, or fewer if it has fewer."""
    name = f"problems[{label!r}]"
    env = Table.from_file(problem) if isinstance(problem, str | PathLike) else problem
    if type(env) is not Table:
        if isinstance(env, Table):  # a subclass may have state, so each run needs a whole copy
            env = partial(Table.shuffled, env)
        maker, settings = env, {"env": _resolve(name, env)}
        if not isinstance(env := build(maker, seed=0), Environment):
            raise ValueError(f"{name}: expected it to make an Environment, got {env!r:.60}")
        if isinstance(env, Simulation) and not takes(maker, "seed"):
            raise ValueError(
                f"{name}: expected a maker with an argument named seed, got one that would "
                "simulate the same rounds for every seed"
            )
        if takes(maker, "seed") or not isinstance(env, Table):
            return _packed(name, maker, settings, env.checksum), _cap(env, rounds)
        return problem_part(label, env, rounds)
    table = env.shuffled(seed=0)
    shown = {"env": "Table", "env.data": table.checksum, "env.passes": table.passes}
    return Part(table, Fingerprint(table).digest, shown), _cap(table, rounds)


def _cap(env: Environment, rounds: int | None) -> int:
    return count_rounds(env, rounds and min(rounds, env.length or rounds))


def _resolve(name: str, maker: Any) -> tuple[Maker, dict[str, Any]]:
    """The class or function, and its options with the defaults filled in."""
    if isinstance(maker, nn.Module) or not callable(maker):
        raise ValueError(
            f"{name}: expected a class, a function or a functools.partial to build each run's "
            f"own from, got an instance of {type(maker).__name__}"
        )
    target, options = unpack(maker)
    try:
        bound = inspect.signature(target).bind_partial(*getattr(maker, "args", ()), **options)
    except TypeError as error:
        raise ValueError(f"{name}: {error}") from None
    bound.apply_defaults()
    resolved = {"oracle": None} if takes(maker, "oracle") else {}
    for key, value in bound.arguments.items():
        if bound.signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD:
            resolved |= value
        elif key in options or key not in ("spec", "seed"):
            resolved[key] = value
    return target, dict(sorted(resolved.items()))


def _packed(name: str, maker: Maker, settings: dict[str, Any], data: str | None = None) -> Part:
    shown = {}
    for role, (target, options) in settings.items():
        shown[role] = getattr(target, "__name__", type(target).__name__)
        for key, value in options.items():
            shown |= flatten(describe(value), f"{role}.{key}")
    files = [named_files(options) for _, options in settings.values()]
    found = Fingerprint((settings, files, data))
    try:
        return Part(pack(maker, found.modules), found.digest, shown)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(f"{name}: expected what can be sent to a worker, but {error}") from error
