"""How a mixture weighs its oracles, and which of them it lets rest."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchcb.core import Float64
from torchcb.functional.moments import recent_mean
from torchcb.functional.stacking import stacking_weights

#: The candidate mixes have weights that are multiples of 1 / PARTS.
PARTS = 6
#: A predictor has lost once there are this many rows, this much log likelihood speaks against it
#: alone, and doing without it adds less than this share to the loss.
TRIAL, EVIDENCE, COST = 1500, 2.0, 0.01


class Stacking(Float64):
    """The `stacking_weights` of M predictors, from the errors so far.

    Row t counts in proportion to t^2, since learners improve. With a `memory`, t stops there, and
    old rows fade at a steady rate. A mix's log prior is `head_start` times its first weight.
    """

    count: int
    candidates: Tensor
    products: Tensor
    weights: Tensor

    def __init__(self, predictors: int, head_start: float = 0.0, memory: float = math.inf) -> None:
        super().__init__()
        self.head_start, self.memory = head_start, memory
        picks = torch.tensor(list(combinations_with_replacement(range(predictors), PARTS)))
        self.register_buffer("candidates", one_hot(picks).double().mean(1), persistent=False)
        self.register_buffer("products", torch.zeros(predictors, predictors, dtype=torch.float64))
        self.register_number("count", 0)
        self.register_buffer("weights", self._posterior())

    def add(self, errors: Tensor) -> None:
        """Learn from the (B, M) errors of predictions made before the rewards were seen."""
        before = min(self.count, self.memory)
        self.count, products = int(before) + len(errors), errors.T @ errors / len(errors)
        self.products = recent_mean(self.products, before, products, self.count)
        self.weights = self._posterior()

    def losers(self, among: list[int]) -> list[int]:
        """Those of these predictors that have clearly lost, worst first. One must be left out."""
        if self.count < min(TRIAL, self.memory):
            return []
        losses = ((self.candidates @ self.products) * self.candidates).sum(1)
        relative = losses / losses.min().clamp_min(1e-300) - 1
        alone = (self.products.diagonal() / losses.min().clamp_min(1e-300) - 1).tolist()
        lost: list[int] = []
        for index in sorted(among, key=lambda index: -alone[index]):
            cheap = relative[self._without([*lost, index])].min() < COST
            lost += [index] * bool(cheap and self.count / 12 * alone[index] > EVIDENCE)
        return lost

    def rest(self, lost: list[int]) -> None:
        """Give these predictors no weight, until the next `add`."""
        self.weights = self._posterior(lost)

    def _without(self, predictors: Sequence[int]) -> Tensor:
        return self.candidates[:, list(predictors)].sum(1) == 0

    def _posterior(self, lost: Sequence[int] = ()) -> Tensor:
        # The rows weigh as much as count / 3 new ones. Each counts half, for caution.
        log_prior = self.head_start * self.candidates[:, 0]
        if lost:
            log_prior = log_prior.where(self._without(lost), -torch.inf)
        return stacking_weights(self.candidates, self.products, self.count / 6, log_prior)
