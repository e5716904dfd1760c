"""Online regression oracles: modules that predict each action's mean reward."""

from torchcb.oracles.base import Oracle
from torchcb.oracles.blend import Blend
from torchcb.oracles.kernel import Kernel
from torchcb.oracles.least_squares import LeastSquares
from torchcb.oracles.mixture import Mixture
from torchcb.oracles.mlp import MLP
from torchcb.oracles.neural import Neural
from torchcb.oracles.neural_linear import NeuralLinear
from torchcb.oracles.ridge import Ridge
from torchcb.oracles.scaled_ridge import ScaledRidge

__all__ = [
    "MLP",
    "Blend",
    "Kernel",
    "LeastSquares",
    "Mixture",
    "Neural",
    "NeuralLinear",
    "Oracle",
    "Ridge",
    "ScaledRidge",
    "default",
]

#: The oracle to use when nothing is known about the problem.
default = Blend
