"""Exploration formulas: pure functions from (B, K) scores to (B, K) probabilities.

A mask is (B, K), True where an action is allowed. Masked actions get exactly 0 and do not
count in K.
"""

import torch
from torch import Tensor


def inverse_gap_weighting(
    scores: Tensor, gamma: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """SquareCB's distribution (Foster and Rakhlin, 2020), in float64.

        p(a) = 1 / (K + gamma (best score - score(a)))

    for every action but the best, which takes the rest. Tied best actions share the rest equally.
    `gamma` is finite and not negative: one number, or (B,) of them.
    """
    gap = gaps(scores, mask)
    best = 1 - gap.sign()
    rate = gamma.unsqueeze(-1) if isinstance(gamma, Tensor) else gamma
    probs = (rate * gap + count_allowed(scores, mask)).reciprocal_()
    if mask is not None:
        probs = probs.where(mask, 0)
    # Each best action has 1 / K so far.
    rest = 1 - probs.sum(-1, keepdim=True)
    return probs.addcmul_(best, rest / best.sum(-1, keepdim=True))


def greedy(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """All the probability on the best action, or in equal parts on tied ones."""
    return uniform(gaps(scores, mask) == 0)


def uniform(mask: Tensor) -> Tensor:
    """Equal probability on each allowed action."""
    return mask / mask.sum(-1, keepdim=True, dtype=torch.float64)


def with_floor(probs: Tensor, floor: float, mask: Tensor | None = None) -> Tensor:
    """floor + (1 - K floor) p: a mix with uniform play that gives each action at least `floor`."""
    allowed = count_allowed(probs, mask)
    most = allowed if isinstance(allowed, int) else int(allowed.max())
    if floor * most > 1:
        raise ValueError(f"floor: expected at most 1/{most} for {most} actions, got {floor}")
    mixed = floor + (1 - floor * allowed) * probs
    return mixed if mask is None else mixed.where(mask, 0)


def gaps(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """How far each score is below the best allowed one. A masked action's gap is vast."""
    scores = scores.double() if mask is None else scores.double().where(mask, -torch.inf)
    # Gaps stay finite so that gamma = 0 times any of them is 0.
    return (scores.amax(-1, keepdim=True) - scores).clamp_max_(torch.finfo(torch.float64).max)


def count_allowed(scores: Tensor, mask: Tensor | None) -> int | Tensor:
    """K: a number, or (B, 1) of them under a mask."""
    return scores.shape[-1] if mask is None else mask.sum(-1, keepdim=True, dtype=torch.float64)
