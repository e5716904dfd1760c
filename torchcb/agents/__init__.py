"""Agents, and the exploration formulas that they use."""

from torchcb.agents.base import Agent
from torchcb.agents.exploration import greedy, inverse_gap_weighting, uniform, with_floor
from torchcb.agents.linear import LinTS, LinUCB
from torchcb.agents.regression import RegressionAgent
from torchcb.agents.squarecb import SquareCB

__all__ = [
    "Agent",
    "LinTS",
    "LinUCB",
    "RegressionAgent",
    "SquareCB",
    "greedy",
    "inverse_gap_weighting",
    "uniform",
    "with_floor",
]
