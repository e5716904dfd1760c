"""The units of rewards and of columns, estimated from the rows so far."""

import math

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.functional.moments import merge_moments

#: An estimate is renewed once its rows have grown by 2%, or by this many: a prime, so that
#: renewals fall in step with no cycle in the rounds.
MAX_WAITING = 61
#: With a half-life, the number of half-lives that a reward is counted for.
REMEMBERED = 16


def is_due(counted: int, waiting: int) -> bool:
    """Whether an estimate from `counted` rows should take in those that came since."""
    return waiting >= min(counted // 50, MAX_WAITING)


class RewardScale(Float64):
    """The mean, the standard deviation and the range of the rewards so far.

    Args:
        known: A range to start from. Rewards outside it widen it.
        half_life: Count only the last `REMEMBERED` half-lives.

    Attributes:
        count: The number of rewards, with any that wait to be counted in the rest.
        deviation: 0 until two rewards differ.
        gain: 1 / deviation, or 0 likewise.
        span: The length of the range.
        highs: How many rewards were as high as `high`. Those at a former high count a quarter.
    """

    count: int
    waiting: int
    queue: Tensor
    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor
    span: Tensor
    gain: Tensor
    highs: Tensor
    periods: Tensor  # (n, 6): a half-life's number, and its count, mean, variance, low and high

    def __init__(
        self, known: tuple[float, float] | None = None, half_life: float | None = None
    ) -> None:
        super().__init__()
        self.known, self.half_life = known, half_life
        low, high = known or (0, 0)
        start = {
            "mean": (low + high) / 2,
            "deviation": 0,
            "gain": 0,
            "highs": 0,
            "low": low,
            "high": high,
        }
        for name, value in (start | {"span": high - low, "queue": [0] * MAX_WAITING}).items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.register_number("count", 0)
        self.register_number("waiting", 0)
        if half_life:
            self.register_resizable("periods", torch.zeros(0, 6, dtype=torch.float64))

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    def add(self, reward: Tensor, rounds: Tensor | None = None) -> None:
        """Take (B,) rewards. A half-life needs the (B,) rounds of their decisions."""
        counted, waiting = self.count - self.waiting, self.waiting + reward.shape[0]
        if self.half_life and rounds is not None:
            self._add_and_forget(reward, rounds // math.ceil(self.half_life))
        elif is_due(counted, waiting):
            self.renew(reward)
        else:
            self.queue[self.waiting : waiting] = reward
            self.count, self.waiting = counted + waiting, waiting

    def renew(self, *more: Tensor) -> None:
        """Count the rewards that wait, and any more."""
        counted, new = self.count - self.waiting, torch.cat([self.queue[: self.waiting], *more])
        if not new.shape[0]:
            return
        moments = merge_moments(counted, self.mean, self.deviation.square(), new)
        low, high = new.aminmax()
        if counted or self.known:
            low, high = low.minimum(self.low), high.maximum(self.high)
        self._set(counted + len(new), *moments, low, high, new)

    def _add_and_forget(self, reward: Tensor, period: Tensor) -> None:
        """Summarise each period's rewards apart, so that the oldest can be dropped."""
        periods = dict(zip(self.periods[:, 0].tolist(), self.periods, strict=True))
        for number in period.unique().tolist()[-REMEMBERED:]:
            new = reward[period == number]
            empty = new.new_tensor([number, 0, 0, 0, math.inf, -math.inf])
            number, count, mean, variance, low, high = periods.get(number, empty)
            moments = merge_moments(int(count), mean, variance, new)
            ends = low.minimum(new.amin()), high.maximum(new.amax())
            periods[number.item()] = torch.stack([number, count + len(new), *moments, *ends])
        kept = [number for number in sorted(periods) if number > max(periods) - REMEMBERED]
        self.periods = torch.stack([periods[number] for number in kept])
        _, counts, means, variances, lows, highs = self.periods.T
        shares = counts / counts.sum()
        mean = means[0] + shares @ (means - means[0])
        variance = shares @ (variances + (means - mean).square())
        low, high = self.known or (math.inf, -math.inf)
        ends = lows.amin().clamp_max(low), highs.amax().clamp_min(high)
        self._set(int(counts.sum()), mean, variance, *ends, reward)

    def _set(
        self, count: int, mean: Tensor, variance: Tensor, low: Tensor, high: Tensor, new: Tensor
    ) -> None:
        kept = torch.where(self.high == high, 1, (self.span > 0) / 4)
        self.highs = (new == high).sum() + self.highs * kept
        self.count, self.waiting, self.mean, self.deviation = count, 0, mean, variance.sqrt()
        self.low, self.high, self.span = low, high, high - low
        self.gain = self.deviation.reciprocal().nan_to_num(0, 0)


class Standardize(Float64):
    """Maps each column to its z-score under the rows added so far, cut off at `LIMIT`."""

    LIMIT = 5.0
    count: int
    mean: Tensor
    variance: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_number("count", 0)
        for name in ("mean", "variance", "gain"):
            self.register_buffer(name, torch.zeros(columns, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        self.mean, self.variance = merge_moments(self.count, self.mean, self.variance, rows, dim=0)
        self.count, deviation = self.count + len(rows), self.variance.sqrt()
        # Rounding can give a constant column a tiny deviation, which must not be magnified.
        self.gain = torch.where(deviation > 1e-13 * self.mean.abs(), 1 / deviation, 0)

    def forward(self, rows: Tensor, columns: slice | None = None) -> Tensor:
        """(..., d) rows, or those of their `columns` alone."""
        mean, gain = self.mean, self.gain
        if columns is not None:
            mean, gain = mean[columns], gain[columns]
        return (rows - mean).mul_(gain).clamp_(-self.LIMIT, self.LIMIT)
