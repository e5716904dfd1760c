"""FALCON: inverse gap weighting with a model that changes only O(log T) times."""

import copy

import torch
from torch import Tensor

from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_number
from torchcb.functional.weighting import count_allowed, inverse_gap_weighting
from torchcb.oracles import Oracle


class FALCON(RegressionAgent):
    """Plays by a frozen copy of the oracle, taken whenever the number of rewards has doubled.

    After Simchi-Levi and Xu (2022). Gamma is gamma_scale sqrt(K t) over the rewards' standard
    deviation, with both as they were at the copy. It suits contexts that are i.i.d.

    Args:
        oracle: Predicts the mean rewards. It goes on learning between the copies.
        gamma_scale: The constant in front of gamma.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    sharpness: float  # gamma / sqrt(K)

    def __init__(
        self,
        oracle: Oracle,
        gamma_scale: float = 10.0,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.gamma_scale = check_number("gamma_scale", gamma_scale, above=True)
        self.frozen = copy.deepcopy(oracle)
        self.register_number("sharpness", 0.0)

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        predictions = self.predictions(context, self.frozen)
        gamma = self.sharpness * count_allowed(predictions, context.mask) ** 0.5
        gamma = torch.as_tensor(gamma, dtype=torch.float64, device=context.device).view(-1)
        return inverse_gap_weighting(predictions, gamma, context.mask), {"predictions": predictions}

    def update(self, decision: Decision, reward: Tensor) -> bool:
        super().update(decision, reward)
        count, deviation = self.learned + len(reward), float(self.rewards.deviation)
        if count < self.next_boundary(self.learned):
            return False
        self.frozen = copy.deepcopy(self.oracle)
        self.sharpness = deviation and self.gamma_scale * count**0.5 / deviation
        return True

    def next_boundary(self, round: int) -> int:
        return max(2, 2 ** round.bit_length())
