"""Confidence intervals for off-policy estimates. The letters are those of `estimators`."""

import math

from torch import Tensor

from torchcb.logs.clusters import Clusters
from torchcb.logs.estimators import regress_at_one

Interval = tuple[float, float]


def quantile(confidence: float, degrees_of_freedom: float) -> float:
    """How many standard errors a two-sided interval spans on each side, by Student's t."""
    from scipy.special import stdtrit  # slow to import, and serving never needs it

    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def padded_interval(
    value: float,
    terms: Tensor,
    surprise: Interval,
    confidence: float = 0.95,
    clusters: Clusters | None = None,
) -> Interval:
    """The normal interval of a mean of (n,) terms, with half a row more against each end.

        end = value + s / 2n -+ t sqrt(var(terms) / n + s^2 / 2n^2)

    where s is that end's `surprise`: the most that one row could take from the sum, or add to
    it. A few large terms rule the mean when clicks are rare or weights heavy, and a log that
    happens to lack them understates both the mean and the variance.

    With `clusters`, the variance and the degrees of freedom are theirs, and s is a cluster's.
    """
    rows = len(terms)
    clusters = clusters or Clusters(None, terms)
    variance, t = clusters.variance_of_mean(terms), quantile(confidence, clusters.freedom)
    down, up = min(surprise[0], 0) / rows, max(surprise[1], 0) / rows
    return (
        value + down / 2 - t * math.sqrt(variance + down**2 / 2),
        value + up / 2 + t * math.sqrt(variance + up**2 / 2),
    )


def cressie_read_interval(
    weight: Tensor, reward: Tensor, reward_range: Interval, confidence: float = 0.95
) -> Interval:
    """The least and the most that mean(w r) can be, over plausible reweightings of the rows.

    Those make w average 1, and exceed the least chi-squared divergence that does so by at most
    t^2. One unseen row, of weight 0 or infinity, may earn anything in `reward_range`.
    """
    n, (low, high) = len(weight), reward_range
    fit, unexplained, distance = map(float, regress_at_one(weight, weight * reward))
    least = 1 + 1 / n if weight.mean() < 1 else (n + 1) * distance
    budget = (least + quantile(confidence, n) ** 2) / (n + 1)
    ends = []
    for end, sign in ((low, -1), (high, 1)):
        reached = []
        if budget >= distance:  # the unseen row has weight 0
            reached.append(fit + sign * math.sqrt(unexplained * (budget - distance)))
        if budget >= 1 / n:  # it has infinite weight, and earns this end of the range
            terms = (reward - end).mul_(weight)
            variance = terms.var(correction=0).item() * n / (n + 1)
            reached.append(
                end + terms.mean().item() + sign * math.sqrt(variance * (budget - 1 / n))
            )
        ends.append(min(max(max(reached) if sign > 0 else min(reached), low), high))
    return ends[0], ends[1]
