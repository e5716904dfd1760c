"""The units of rewards and of columns, estimated from the rows so far."""

import math
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchcb.core import Context, Float64
from torchcb.core.checks import check_range, extremes

Value = TypeVar("Value", float, Tensor)


def merge_moments(
    first: tuple[int, Value, Value], second: tuple[int, Value, Value]
) -> tuple[int, Value, Value]:
    """The (count, mean, sum of squared deviations) of two samples together."""
    (m, mean, squares), (n, other_mean, other_squares) = first, second
    shift, share = other_mean - mean, n / (m + n)
    return m + n, mean + shift * share, squares + other_squares + shift * shift * (m * share)


def check_scalable(context: Context) -> None:
    """Refuse columns whose squares could overflow, and so spoil their scale for good."""
    for name, part in (("x", context.x), ("action_features", context.action_features)):
        if part is not None and part.dtype == torch.float64 and part.numel():
            check_range(name, part, -1e100, 1e100, "numbers of size at most 1e100")


#: The count, mean, sum of squared deviations, lowest and highest of some rewards.
Summary = tuple[Any, ...]
FIELDS = ("count", "mean", "squares", "low", "high")
REMEMBERED = 16


def summarize(reward: Tensor) -> Summary:
    size, (low, high) = reward.shape[0], extremes(reward)
    if low == high:
        return size, low, 0.0, low, high
    above = reward - low
    total, squares = above.sum().item(), above.dot(above).item()
    return size, low + total / size, max(squares - total * total / size, 0.0), low, high


def merge_summaries(first: Summary, second: Summary) -> Summary:
    moments = merge_moments(first[:3], second[:3])
    return *moments, min(first[3], second[3]), max(first[4], second[4])


class RewardScale(Float64):
    """The range and the standard deviation of the rewards so far.

    Args:
        known: A range to start from. Rewards outside it widen it.
        half_life: Count only the last `REMEMBERED` half-lives, so that an outlier is forgotten.
    """

    count: int
    mean: float
    squares: float
    low: float
    high: float
    periods: Tensor  # (n, 6): a half-life's number, and the summary of its rewards

    def __init__(
        self, known: tuple[float, float] | None = None, half_life: float | None = None
    ) -> None:
        super().__init__()
        self.empty: Summary = (0, 0.0, 0.0, *(known or (math.inf, -math.inf)))
        self.half_life = half_life
        if half_life:
            self.register_resizable("periods", torch.zeros(0, 6, dtype=torch.float64))
        for name, value in zip(FIELDS, self.empty, strict=True):
            self.register_number(name, value)

    def add(self, reward: Tensor, rounds: Tensor | None = None) -> None:
        """Count (B,) rewards. A half-life needs the (B,) rounds of their decisions."""
        if self.half_life and rounds is not None:
            summary = reduce(
                merge_summaries,
                self._recent(reward, rounds // math.ceil(self.half_life)),
                self.empty,
            )
        else:
            before = self.count, self.mean, self.squares, self.low, self.high
            summary = merge_summaries(before, summarize(reward))
        vars(self).update(zip(FIELDS, summary, strict=True))

    def _recent(self, reward: Tensor, period: Tensor) -> list[Summary]:
        """Add the rewards to their periods' summaries, and give those that are still remembered."""
        known = {number: (int(n), *rest) for number, n, *rest in self.periods.tolist()}
        numbers = period.unique().tolist()
        for number in numbers[-REMEMBERED:]:
            new = summarize(reward[period == number])
            known[number] = merge_summaries(known[number], new) if number in known else new
        first = max(known) - REMEMBERED + 1
        rows = [(number, *known[number]) for number in sorted(known) if number >= first]
        self.periods = self.periods.new_tensor(rows)
        return [row[1:] for row in rows]

    @property
    def middle(self) -> float:
        """The middle of the range; 0 before any reward."""
        return (self.low + self.high) / 2 if self.low <= self.high else 0.0

    @property
    def span(self) -> float:
        """The length of the range; 0 until two rewards differ."""
        return max(self.high - self.low, 0.0)

    @property
    def deviation(self) -> float:
        """The standard deviation; 0 until two rewards differ."""
        return math.sqrt(self.squares / self.count) if self.count and self.span else 0.0


class Standardize(Float64):
    """Maps each column to its z-score under the rows added so far, cut off at `LIMIT`."""

    LIMIT = 5.0
    count: int
    mean: Tensor
    squares: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_number("count", 0)
        for name in ("mean", "squares", "gain"):
            self.register_buffer(name, torch.zeros(columns, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        self.count, self.mean, self.squares = merge_moments(
            (self.count, self.mean, self.squares), (len(rows), mean, variance * len(rows))
        )
        deviation = (self.squares / self.count).sqrt()
        # Rounding can give a constant column a tiny deviation, which must not be magnified.
        self.gain = torch.where(deviation > 1e-13 * self.mean.abs(), 1 / deviation, 0)

    def forward(self, rows: Tensor, columns: slice | None = None) -> Tensor:
        """(..., d) rows, or those of their `columns` alone."""
        mean, gain = self.mean, self.gain
        if columns is not None:
            mean, gain = mean[columns], gain[columns]
        return (rows - mean).mul_(gain).clamp_(-self.LIMIT, self.LIMIT)
