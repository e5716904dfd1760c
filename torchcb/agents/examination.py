"""The effect of position in a slate, so that a low place does not count against an action."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Float64
from torchcb.functional import chance_examined, examination_rates, swap_weights, tie_weights

#: Every place starts as if it had earned so many clicks, just as predicted.
PRIOR = 3.0
#: Scores within this share of each other are nearly tied.
NEAR = 0.1
#: No reward is scaled up by more than 1 over this.
LEAST_RATE = 0.02
#: Gains are the rule where the mean reward is above this share of the rewards' span.
GAINS = 0.02

OVERLAPS = ("overlap_above", "overlap_below")

#: The `sums` and the `ends`, were some more rows counted.
Counted = tuple[Tensor, Tensor]


class Examination(Float64):
    """Learns how often each place is looked at, and what its rewards would have been in the best.

    A place that is passed over is taken to earn `_passed_over`.
    """

    # (m, 2, 3) each place's weights, rewards and predictions, as it is set against the place above
    # it and the place below
    sums: Tensor
    ends: Tensor  # the lowest and the highest reward, and 1 if there was a third value

    def __init__(self) -> None:
        super().__init__()
        self.register_resizable("sums", torch.zeros(0, 2, 3, dtype=torch.float64))
        ends = torch.tensor([torch.inf, -torch.inf, 0], dtype=torch.float64)
        self.register_buffer("ends", ends)

    @property
    def rates(self) -> Tensor:
        """(m,) each place's rate, where the best has 1."""
        return _rates(self.sums, self.ends) if len(self.sums) else self.sums.flatten()

    def overlaps(
        self, weighting: Callable[[Tensor], Tensor], action: Tensor, probs: Tensor, scores: Tensor
    ) -> dict[str, Tensor]:
        """The extras of slates: (B, m, 1) how fairly each place compares with its neighbours.

        An oracle errs most at the top of a ranking, which would pass for an effect of position.
        So neighbours count only as far as they might as well have stood in each other's places.
        """
        above_lowest = scores.gather(1, action) - _passed_over(self.sums, self.ends).nan_to_num(
            0, 0
        )
        weights = swap_weights(weighting, action, probs) + tie_weights(above_lowest, NEAR)
        sides = pad(weights, (1, 0))[..., None], pad(weights, (0, 1))[..., None]
        return dict(zip(OVERLAPS, sides, strict=True))

    def counted(
        self, place: Tensor, reward: Tensor, predicted: Tensor, extras: Mapping[str, Tensor]
    ) -> Counted:
        """What to `commit` once these (B,) rows are learned. Rates need their overlaps."""
        before, graded = self.ends[:2], self.ends[2]
        values = torch.cat([before[before.isfinite()], reward])
        low, high = values.aminmax()
        graded = graded.maximum(((low < values) & (values < high)).any())
        more = max(int(place.max()) + 1 - len(self.sums), 0)
        weights = torch.stack([extras.get(name, reward * 0) for name in OVERLAPS], 1)
        terms = torch.stack([torch.ones_like(reward), reward, predicted.clamp(low, high)], 1)
        sums = pad(self.sums, (0, 0, 0, 0, 0, more))
        sums.index_put_((place,), weights[:, :, None] * terms[:, None], accumulate=True)
        return sums, torch.stack([low, high, graded])

    def commit(self, counted: Counted) -> None:
        self.sums, self.ends = counted


def as_if_examined(
    counted: Counted, place: Tensor, reward: Tensor, predicted: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """(B,) which rows to learn from, and their rewards, given (B,) draws from [0, 1).

    Clicks stay clicks: a row with none is kept with the probability that it was looked at.
    Other rewards are divided by their place's rate.
    """
    (low, high, graded), rate = counted[1], _rates(*counted)[place]
    if graded:
        gain = reward - _passed_over(*counted)
        return torch.ones_like(place, dtype=torch.bool), reward + gain * (1 / rate - 1)
    attraction = ((predicted - low) / (high - low)).nan_to_num(0).clamp(0, 0.99)
    return (reward > low) | (uniform < chance_examined(rate, attraction)), reward


def _passed_over(sums: Tensor, ends: Tensor) -> Tensor:
    """The lowest reward; but 0 where gains are the rule, and the lowest is a refund or noise."""
    (rows, earned, _), (low, high, graded) = sums.sum((0, 1)), ends
    gains = earned > GAINS * (high - low) * rows
    return low.where(~(gains & (graded > 0) & (low < 0)), 0)


def _rates(sums: Tensor, ends: Tensor) -> Tensor:
    (rows, earned, predicted), (low, high) = sums.unbind(2), ends[:2]
    prior = PRIOR * (high - low) - rows * _passed_over(sums, ends)
    ratios = (earned + prior) / (predicted + prior)
    rates = examination_rates(ratios[:-1, 1], ratios[1:, 0])
    return rates.where(high > low, 1).clamp(LEAST_RATE, 1)
