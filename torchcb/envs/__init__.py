"""Environments: problems to play. They alone know the true means, and they count the regret."""

from torchcb.envs.base import Environment, Outcome, Rounds, Simulation
from torchcb.envs.synthetic import Clicks, Linear, Nonlinear

__all__ = ["Clicks", "Environment", "Linear", "Nonlinear", "Outcome", "Rounds", "Simulation"]
