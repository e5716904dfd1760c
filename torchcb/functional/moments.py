"""Running moments, and the fences that keep outliers out of them."""

import torch
from torch import Tensor


def merge_moments(
    count: int, mean: Tensor, variance: Tensor, sample: Tensor, dim: int = -1
) -> tuple[Tensor, Tensor]:
    """The mean and variance of `count` earlier values together with those along `dim`.

    With w the new values' share of all (Chan, Golub and LeVeque, 1979),

        variance = (1 - w) earlier + w new + w (1 - w) (difference of the means)^2
    """
    share = sample.shape[dim] / (count + sample.shape[dim])
    new_variance, new_mean = torch.var_mean(sample, dim, correction=0)
    shift, variance = new_mean - mean, variance.lerp(new_variance, share)
    return mean.lerp(new_mean, share), variance.addcmul(shift, shift, value=share * (1 - share))


def recent_mean(mean: Tensor, count: float, new_mean: Tensor, total: float) -> Tensor:
    """Update a mean in which value number t counts in proportion to t^2, since learners improve.

    `new_mean` is that of the values that take their number from `count` to `total`.
    """
    return new_mean.lerp(mean, (count / total) ** 3)


def merge_extremes(extremes: Tensor, values: Tensor) -> Tensor:
    """Keep the m highest values, and the negatives of the m lowest, each from the largest down.

    (..., 2, m), (..., B) -> (..., 2, m). Before there are m values, the rest are -inf.
    """
    candidates = torch.cat([extremes, torch.stack([values, -values], -2)], -1)
    return candidates.topk(extremes.shape[-1]).values


def fences(extremes: Tensor, k: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """The range from the k-th lowest value to the k-th highest, widened on both sides.

        low - reach (high - low),  high + reach (high - low)

    Where few values differ from the rest, as with rare clicks, k stops at a quarter of those few.
    While all are equal there are no fences. (..., 2, m), (..., n) -> (..., n), (..., n).
    """
    highest, minus_lowest = extremes.unbind(-2)
    differing = (highest + minus_lowest > 0).sum(-1, keepdim=True)
    rank = (k - 1).minimum(differing // 4)
    high, low = highest.gather(-1, rank), -minus_lowest.gather(-1, rank)
    margin = torch.where(high > low, reach * (high - low), torch.inf)
    return low - margin, high + margin
