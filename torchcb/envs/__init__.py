"""Environments: problems to play. They alone know the true means, and they count the regret."""

from torchcb.envs.action_sets import (
    FiniteContexts,
    Misspecified,
    Skewed,
    Sparse,
    Sphere,
    Structured,
    TwoSets,
)
from torchcb.envs.base import Environment, Outcome, Rounds, Simulation
from torchcb.envs.corrupted import Corrupted
from torchcb.envs.drifting import Drifting
from torchcb.envs.hard import Trap, Wheel
from torchcb.envs.news import News
from torchcb.envs.pricing import Pricing
from torchcb.envs.product import Product
from torchcb.envs.ranking import Ranking
from torchcb.envs.synthetic import Clicks, Linear, Nonlinear
from torchcb.envs.table import Table

__all__ = [
    "Clicks",
    "Corrupted",
    "Drifting",
    "Environment",
    "FiniteContexts",
    "Linear",
    "Misspecified",
    "News",
    "Nonlinear",
    "Outcome",
    "Pricing",
    "Product",
    "Ranking",
    "Rounds",
    "Simulation",
    "Skewed",
    "Sparse",
    "Sphere",
    "Structured",
    "Table",
    "Trap",
    "TwoSets",
    "Wheel",
]
