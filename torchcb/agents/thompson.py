"""Thompson sampling, from any oracle's width."""

import torch
from torch import Tensor

from torchcb.agents.ucb import WidthAgent
from torchcb.core import Context, Spec
from torchcb.core.memory import slices
from torchcb.core.records import take
from torchcb.functional import chance_of_best
from torchcb.oracles import Oracle


class Thompson(WidthAgent):
    """Plays each action with its chance of being best, were means normal around the predictions.

    The chances are integrated, not sampled, and take the actions to be independent. Over
    `NeuralLinear`, it is neural-linear Thompson sampling.

    Args:
        oracle: Predicts the mean rewards, and has a width.
        scale: A mean's standard deviation, as a multiple of the width.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        scale: float = 0.1,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, scale, floor, spec, seed)

    def explore_widths(self, scores: Tensor, widths: Tensor, context: Context) -> Tensor:
        mask = context.mask
        tiles = slices(len(scores), 256 * scores.shape[1])  # the copies of its grid
        return torch.cat([chance_of_best(scores[t], widths[t], take(mask, t)) for t in tiles])
