"""Agents, and the exploration formulas that they use."""

from torchcb.agents.base import Agent
from torchcb.agents.exp4 import EXP4
from torchcb.agents.exploration import (
    boltzmann,
    chance_of_best,
    first_order_weighting,
    greedy,
    inverse_gap_weighting,
    uniform,
    with_epsilon,
    with_floor,
)
from torchcb.agents.falcon import FALCON
from torchcb.agents.fastcb import FastCB
from torchcb.agents.linear import LinTS, LinUCB
from torchcb.agents.policies import LinearPolicies, PolicyClass
from torchcb.agents.regression import RegressionAgent as RegressionAgent  # a base, so unlisted
from torchcb.agents.simple import UCB, Boltzmann, Greedy, Thompson, Uniform
from torchcb.agents.spanner import SpannerIGW, spanner_weighting
from torchcb.agents.squarecb import SquareCB
from torchcb.agents.uniformly import (
    EpsilonGreedy,
    ExploreFirst,
    PolicyEpsilonGreedy,
    PolicyExploreFirst,
)

__all__ = [
    "EXP4",
    "FALCON",
    "UCB",
    "Agent",
    "Boltzmann",
    "EpsilonGreedy",
    "ExploreFirst",
    "FastCB",
    "Greedy",
    "LinTS",
    "LinUCB",
    "LinearPolicies",
    "PolicyClass",
    "PolicyEpsilonGreedy",
    "PolicyExploreFirst",
    "SpannerIGW",
    "SquareCB",
    "Thompson",
    "Uniform",
    "boltzmann",
    "chance_of_best",
    "first_order_weighting",
    "greedy",
    "inverse_gap_weighting",
    "spanner_weighting",
    "uniform",
    "with_epsilon",
    "with_floor",
]
