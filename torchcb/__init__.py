"""Contextual bandits in PyTorch.

Names load on first use, so that acting and learning never import Lightning or a table library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchcb import agents, envs, logs, oracles, reduction, testing, training
    from torchcb.agents import (
        EXP4,
        FALCON,
        UCB,
        Agent,
        Boltzmann,
        EpsilonGreedy,
        ExploreFirst,
        FastCB,
        Greedy,
        LinTS,
        LinUCB,
        PolicyEpsilonGreedy,
        PolicyExploreFirst,
        SpannerIGW,
        SquareCB,
        Thompson,
        Uniform,
    )
    from torchcb.core import Context, Decision, Spec
    from torchcb.logs import Ledger, Log, evaluate, warm_start
    from torchcb.oracles import Oracle
    from torchcb.reduction import BatchedReduction, KnownReduction, ProductReduction, Reduction
    from torchcb.saving import load, save
    from torchcb.training import report, sweep, train

__version__ = "0.1.0"

_PACKAGES = ("agents", "envs", "logs", "oracles", "reduction", "testing", "training")
_HOMES = {
    "Agent": "agents",
    "BatchedReduction": "reduction",
    "Boltzmann": "agents",
    "Context": "core",
    "Decision": "core",
    "EXP4": "agents",
    "EpsilonGreedy": "agents",
    "ExploreFirst": "agents",
    "FALCON": "agents",
    "FastCB": "agents",
    "Greedy": "agents",
    "KnownReduction": "reduction",
    "Ledger": "logs",
    "LinTS": "agents",
    "LinUCB": "agents",
    "Log": "logs",
    "Oracle": "oracles",
    "PolicyEpsilonGreedy": "agents",
    "PolicyExploreFirst": "agents",
    "ProductReduction": "reduction",
    "Reduction": "reduction",
    "SpannerIGW": "agents",
    "Spec": "core",
    "SquareCB": "agents",
    "Thompson": "agents",
    "UCB": "agents",
    "Uniform": "agents",
    "evaluate": "logs",
    "load": "saving",
    "report": "training",
    "save": "saving",
    "sweep": "training",
    "train": "training",
    "warm_start": "logs",
}
__all__ = [
    "EXP4",
    "FALCON",
    "UCB",
    "Agent",
    "BatchedReduction",
    "Boltzmann",
    "Context",
    "Decision",
    "EpsilonGreedy",
    "ExploreFirst",
    "FastCB",
    "Greedy",
    "KnownReduction",
    "Ledger",
    "LinTS",
    "LinUCB",
    "Log",
    "Oracle",
    "PolicyEpsilonGreedy",
    "PolicyExploreFirst",
    "ProductReduction",
    "Reduction",
    "SpannerIGW",
    "Spec",
    "SquareCB",
    "Thompson",
    "Uniform",
    "agents",
    "envs",
    "evaluate",
    "load",
    "logs",
    "oracles",
    "reduction",
    "report",
    "save",
    "sweep",
    "testing",
    "train",
    "training",
    "warm_start",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"torchcb.{name}")
    if name in _HOMES:
        return getattr(import_module(f"torchcb.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'torchcb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
