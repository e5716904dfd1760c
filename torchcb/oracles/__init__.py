"""Online regression oracles: modules that predict each action's mean reward."""

from torchcb.oracles.base import Oracle
from torchcb.oracles.blend import Blend
from torchcb.oracles.hashed.hashed import Hashed
from torchcb.oracles.kernel.kernel import Kernel
from torchcb.oracles.linear.least_squares import LeastSquares
from torchcb.oracles.linear.ridge import Ridge
from torchcb.oracles.linear.scaled_ridge import ScaledRidge
from torchcb.oracles.mixture import Mixture
from torchcb.oracles.neural.mlp import MLP
from torchcb.oracles.neural.neural import Neural
from torchcb.oracles.neural.neural_linear import NeuralLinear

__all__ = [
    "MLP",
    "Blend",
    "Hashed",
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
