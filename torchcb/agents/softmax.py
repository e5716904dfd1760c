"""Boltzmann exploration."""

from torch import Tensor

from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_number
from torchcb.functional import boltzmann
from torchcb.oracles import Oracle


class Boltzmann(OptimisticAgent):
    """Plays each action in proportion to exp(prediction / temperature).

    Args:
        oracle: Predicts the mean rewards.
        temperature: In standard deviations of the rewards. Until they differ, play is uniform.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        temperature: float = 0.1,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.temperature = check_number("temperature", temperature, above=True)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return boltzmann(predictions, self.rewards.gain / self.temperature, context.mask)
