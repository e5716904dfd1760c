"""Means over seeds, with confidence intervals."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torchcb.core.checks import check_number


class Interval(NamedTuple):
    """A mean of n values, and the ends of its interval. They are NaN with fewer than two values."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: np.ndarray


def mean_interval(values: np.ndarray, axis: int = 0, level: float = 0.95) -> Interval:
    """Student's t interval for the mean along `axis`, leaving NaNs out.

    mean +- t(n - 1, (1 + level) / 2) * deviation / sqrt(n)
    """
    if check_number("level", level, high=1, above=True) == 1:
        raise ValueError("level: expected a number below 1, got 1")
    n = (~np.isnan(values)).sum(axis)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(values, axis) / n
        variance = np.nansum((values - np.expand_dims(mean, axis)) ** 2, axis) / (n - 1)
        half = stdtrit(n - 1, (1 + level) / 2) * np.sqrt(variance / n)
    return Interval(mean, mean - half, mean + half, n)
