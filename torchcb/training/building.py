"""Build a run's agent and environment from classes, in one way for single runs and for sweeps.

A maker is a class or a function, or a `functools.partial` of one that fixes its options.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torchcb import oracles
from torchcb.core import Spec, seeded

Maker = Callable[..., Any]


def unpack(maker: Maker) -> tuple[Maker, dict[str, Any]]:
    """The class or function, and the options that were fixed by name."""
    return (maker.func, maker.keywords) if isinstance(maker, partial) else (maker, {})


def takes(maker: Maker, argument: str) -> bool:
    return argument in inspect.signature(maker).parameters


def build(maker: Maker, seed: int, **supplied: Any) -> Any:
    """Call `maker` in a seeded fork of the global generator.

    It is passed the seed and each of `supplied`, if it takes them and has not fixed them.
    """
    target, options = unpack(maker)
    offered = supplied | {"seed": seed}
    given = {k: v for k, v in offered.items() if takes(maker, k) and k not in options}
    with seeded(seed, "build", getattr(target, "__name__", "")):
        return maker(**given)


def build_agent(maker: Maker, spec: Spec, rounds: int, seed: int) -> Any:
    """An agent for `rounds` rounds. Its `oracle` option is a maker too, or else the default."""
    spec = replace(spec, horizon=rounds)
    if (oracle := oracle_maker(maker)) is not None:
        maker = partial(maker, oracle=build(oracle, seed, spec=spec))
    return build(maker, seed, spec=spec)


def oracle_maker(agent: Maker) -> Maker | None:
    """What makes this agent's oracle; None if it takes none, or was given a finished one."""
    oracle = unpack(agent)[1].get("oracle", oracles.default) if takes(agent, "oracle") else None
    return None if isinstance(oracle, oracles.Oracle) else oracle
