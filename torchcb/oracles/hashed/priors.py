"""The prior variance of each group of weights, learned from the evidence."""

import math

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.tokens import FIELDS
from torchcb.functional.gaussian_weights import evidence_variance

#: The intercept's prior variance, and at first that of a round's other terms together.
INTERCEPT, FIRST = 10.0, 3.0
#: How many weights a group's guess counts as, and how many groups the first prior counts as.
GUESS, ANCHOR = 1.0, 6.0
ITERATIONS = 4


class Priors(Float64):
    """A variance for each pair of fields, relative to the noise. Group 0 is the intercept."""

    first: float
    precisions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_number("first", 1.0)
        self.register_buffer("precisions", torch.ones(FIELDS))

    def forward(self, groups: Tensor) -> Tensor:
        """Their precisions."""
        return self.precisions.index_select(0, groups.flatten()).view(groups.shape)

    def start(self, size: float) -> None:
        """Begin for rounds whose features have this squared norm."""
        self.first = FIRST / size
        self.precisions.fill_(1 / self.first)[0] = 1 / INTERCEPT

    def rescale(self, factor: float) -> None:
        self.first *= factor
        self.precisions[1:] /= factor

    def learn(self, groups: Tensor, precision: Tensor, shift: Tensor, noise: float) -> None:
        """MacKay's update, from the group and the data's share of each of (n,) weights."""
        used, group = groups.unique(return_inverse=True)
        priors = 1 / self(used).double()
        for _ in range(ITERATIONS):
            variance = 1 / (precision + 1 / priors[group])
            terms = torch.stack([(shift * variance) ** 2 / noise, precision * variance], 1)
            sums = terms.new_zeros(len(used), 2).index_put_((group,), terms, accumulate=True)
            squares, determined = sums.T
            # The guess for any one group is the geometric mean of those that are known.
            known = determined / (determined + GUESS) * (used > 0)
            logs = known @ priors.log() + ANCHOR * math.log(self.first)
            guess = (logs / (known.sum() + ANCHOR)).exp()
            priors = evidence_variance(squares, determined, guess, GUESS).clamp(1e-6, 1e3)
        self.precisions.fill_(1 / guess)[used] = 1 / priors.float()
        self.precisions[0] = 1 / INTERCEPT
