"""Environments: problems to play. They alone know the true means, and they count the regret."""

from torchcb.envs.base import Environment, Outcome, Rounds, Simulation
from torchcb.envs.synthetic import Clicks, Linear, Nonlinear
from torchcb.envs.table import Table

__all__ = [
    "Clicks",
    "Environment",
    "Linear",
    "Nonlinear",
    "Outcome",
    "Rounds",
    "Simulation",
    "Table",
]
