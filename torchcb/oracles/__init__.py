"""Online regression oracles: modules that predict each action's mean reward."""

from torchcb.oracles.base import Oracle
from torchcb.oracles.least_squares import LeastSquares
from torchcb.oracles.mlp import MLP
from torchcb.oracles.neural import Neural
from torchcb.oracles.ridge import Ridge

__all__ = ["MLP", "LeastSquares", "Neural", "Oracle", "Ridge", "default"]

#: The oracle to use when nothing is known about the problem.
default = MLP
