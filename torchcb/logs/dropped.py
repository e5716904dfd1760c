"""Logs from which rows were dropped at random, as most of those with no click often are."""

import torch
from torch import Tensor

from torchcb.core.checks import check_rows

#: A learner is shown the rows of a log at most this many times, on average.
MOST_COPIES = 16


def shares_of(pdrop: Tensor) -> Tensor:
    """(n,) the rounds that each row stands for, over the mean of that: c = 1 / (1 - pdrop)."""
    rounds = 1 / (1 - pdrop)
    return rounds / rounds.mean()


def copies_of(pdrop: Tensor) -> Tensor:
    """(n,) whole numbers in proportion to the shares, with each remainder carried to the next row.

    The least share has one copy, unless that makes more than `MOST_COPIES` a row.
    """
    check_rows("pdrop", pdrop, (pdrop >= 0) & (pdrop < 1), "at least 0 and below 1")
    shares = shares_of(pdrop)
    totals = (shares / shares.min().clamp(min=1 / MOST_COPIES)).cumsum(0).add_(0.5).long()
    return totals.diff(prepend=torch.zeros_like(totals[:1]))
