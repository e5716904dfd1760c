"""Comparing unit vectors, such as those of texts."""

import torch
from torch import Tensor

from torchcb.functional.weighting import allowed_only, count_allowed, gaps


def cosine_kernel(a: Tensor, b: Tensor, sharpness: float) -> Tensor:
    """exp(sharpness (cosine - 1)) of each pair: (..., n, e), (..., m, e) -> (..., n, m)."""
    return (sharpness * (a @ b.mT - 1)).exp()


def closeness(cosines: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """exp(-rate (highest cosine - cosine) / sd) among a round's (..., K) actions.

    It is 1 for the nearest, and 0 where all are equally near.
    """
    count, gap = count_allowed(cosines, mask), allowed_only(gaps(cosines, mask), mask)
    offsets = allowed_only(gap - gap.sum(-1, keepdim=True) / count, mask)
    deviation = (offsets.square().sum(-1, keepdim=True) / count).sqrt()
    return torch.where(deviation > 1e-6, (-rate * gap / deviation).exp(), 0)
