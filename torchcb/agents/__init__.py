"""Agents, and the exploration formulas that they use."""

from torchcb.agents.base import Agent
from torchcb.agents.baselines import Greedy, Uniform
from torchcb.agents.epsilon_greedy import EpsilonGreedy, PolicyEpsilonGreedy
from torchcb.agents.exp4 import EXP4
from torchcb.agents.explore_first import ExploreFirst, PolicyExploreFirst
from torchcb.agents.falcon import FALCON
from torchcb.agents.fastcb import FastCB
from torchcb.agents.lints import LinTS
from torchcb.agents.linucb import LinUCB
from torchcb.agents.policies import LinearPolicies, PolicyClass
from torchcb.agents.regression import RegressionAgent as RegressionAgent  # a base, so unlisted
from torchcb.agents.softmax import Boltzmann
from torchcb.agents.spanner import SpannerIGW, spanner_weighting
from torchcb.agents.squarecb import SquareCB
from torchcb.agents.thompson import Thompson
from torchcb.agents.ucb import UCB
from torchcb.functional.weighting import (
    boltzmann,
    chance_of_best,
    first_order_weighting,
    greedy,
    inverse_gap_weighting,
    uniform,
    with_epsilon,
    with_floor,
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
