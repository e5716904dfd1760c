"""The agents that others are measured against: uniform and greedy play."""

from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Decision, Spec
from torchcb.functional import greedy, uniform
from torchcb.oracles.base import require_scorable


class Uniform(Agent):
    """Plays every allowed action equally often, and never learns.

    Args:
        spec: The problem's shape.
        floor: The least probability that an allowed action gets.
        seed: Fixes the draws of actions.
    """

    can_grow = True

    def __init__(self, spec: Spec, floor: float = 0.0, seed: int = 0) -> None:
        require_scorable("Uniform", spec, tokens=True)
        super().__init__(spec, seed, floor)

    def policy(self, context: Context) -> Tensor:
        return uniform(self.allowed(context))

    def update(self, decision: Decision, reward: Tensor) -> bool:
        return False


class Greedy(RegressionAgent):
    """Plays the best prediction. It never explores, so it can lock onto a wrong action for good."""

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return greedy(predictions, context.mask)
