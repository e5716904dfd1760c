"""Drawing actions, given the random numbers."""

import torch
from torch import Tensor


def sample(probs: Tensor, uniform: Tensor) -> Tensor:
    """Invert each distribution function at a draw from [0, 1): (..., K), (...) -> (...) indices.

    An index with probability 0 is never returned.
    """
    # Multiples of 2^-52 add up exactly, so even a parallel scan cannot step up across a zero.
    cumulative = (probs.double() + 1.0 - 1.0).cumsum(-1).contiguous()
    point = uniform.unsqueeze(-1) * cumulative[..., -1:]
    return torch.searchsorted(cumulative, point, right=True).squeeze(-1)
