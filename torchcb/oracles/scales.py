"""The units of rewards and of columns, estimated from the rows so far."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Stateful
from torchcb.core.checks import check_range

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


class RewardScale(Stateful):
    """The range and the standard deviation of the rewards so far.

    Args:
        known: A range to start from. Rewards outside it widen it.
    """

    count: int
    mean: float
    squares: float
    low: float
    high: float

    def __init__(self, known: tuple[float, float] | None = None) -> None:
        super().__init__()
        low, high = known or (math.inf, -math.inf)
        for name, value in {
            "count": 0,
            "mean": 0.0,
            "squares": 0.0,
            "low": low,
            "high": high,
        }.items():
            self.register_number(name, value)

    def add(self, reward: Tensor) -> None:
        size, low, high = reward.shape[0], *reward.aminmax()
        above = reward - low  # exactly 0 while the rewards are equal
        low, high, total, squares = torch.stack([low, high, above.sum(), above.dot(above)]).tolist()
        batch = size, low + total / size, max(squares - total * total / size, 0.0)
        self.count, self.mean, self.squares = merge_moments(
            (self.count, self.mean, self.squares), batch
        )
        self.low, self.high = min(self.low, low), max(self.high, high)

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

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).mul_(self.gain).clamp_(-self.LIMIT, self.LIMIT)
