"""Exploration formulas: pure functions from (B, K) scores to (B, K) probabilities.

A mask is (B, K), True where an action is allowed. Masked actions get exactly 0 and do not
count in K.
"""

import sys

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcb.core.checks import check_finite

#: FastCB divides by the best action's predicted loss or reward, held to at least this.
LEAST_LEVEL = 1e-3


def inverse_gap_weighting(
    scores: Tensor, gamma: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """SquareCB's distribution (Foster and Rakhlin, 2020), in float64.

        p(a) = 1 / (K + gamma (best score - score(a)))

    for every action but the best, which takes the rest. Tied best actions share the rest equally.
    `gamma` is finite and not negative: one number, or (B,) of them.
    """
    gap = gaps(scores, mask)
    rate = gamma.unsqueeze(-1) if isinstance(gamma, Tensor) else gamma
    probs = (rate * gap).add_(count_allowed(scores, mask)).reciprocal_()
    if mask is not None:
        probs = probs.where(mask, 0)
    # Each best action has 1 / K so far.
    best, rest = gap.eq_(0.0), torch.rsub(probs.sum(-1, keepdim=True), 1.0)
    return probs.addcmul_(best, rest / best.sum(-1, keepdim=True))


def first_order_weighting(
    scores: Tensor, gamma: float | Tensor, small_losses: bool, mask: Tensor | None = None
) -> Tensor:
    """FastCB's distribution (Foster and Krishnamurthy, 2021), for rewards in [0, 1].

        p(a) = y / (K y + gamma (best score - score(a)))

    where y is the best action's loss, 1 - score, with `small_losses`, and otherwise its score.
    That is inverse gap weighting at the rate gamma / y.
    """
    best = masked(scores, mask).amax(-1)
    level = (1 - best if small_losses else best).clamp_(LEAST_LEVEL, 1)
    return inverse_gap_weighting(scores, gamma / level, mask)


def boltzmann(scores: Tensor, rate: float, mask: Tensor | None = None) -> Tensor:
    """p(a) is proportional to exp(rate score(a)). A rate of 0 gives uniform play."""
    return masked(-rate * gaps(scores, mask), mask).softmax(-1)


def chance_of_best(
    means: Tensor, deviations: Tensor, mask: Tensor | None = None, cells: int = 32
) -> Tensor:
    """Thompson sampling's distribution: how likely each of K independent normals is the largest.

    The largest has the distribution function F = prod F_a. Each cell of a grid holds a step of
    F, and the actions share it in proportion to their own steps of log F_a.
    """
    means, deviations = -gaps(means, mask).clamp_max_(1e100), deviations.double()
    widest = masked(deviations, mask).amax(-1, keepdim=True)
    deviations = deviations.maximum(1e-9 * widest).clamp_min_(1e-100)
    low, high = (masked(means + z * deviations, mask).amax(-1, keepdim=True) for z in (-4, 4))
    # Every contender, however narrow, begins below `low`, so the cells are finest there.
    steps = torch.linspace(0, 1, cells + 1, dtype=torch.float64, device=means.device) ** 3
    grid = (low + (high - low) * steps).unsqueeze(-1)
    z = (grid - means.unsqueeze(-2)) / deviations.unsqueeze(-2)  # (B, cells + 1, K)
    z = z if mask is None else z.where(mask.unsqueeze(-2), torch.inf)
    # log F_a. No z is far below -4, so this is as exact as log_ndtr, which is not vectorised.
    logs = z.clamp_(-7, 8).mul_(0.5**0.5).erfc_().mul_(-0.5).log1p_()
    shares = normalize(logs.diff(dim=-2).clamp_min_(0), p=1, dim=-1)
    masses = logs.sum(-1, keepdim=True).exp().diff(dim=-2).clamp_min_(0)
    return normalize((masses * shares).sum(-2), p=1, dim=-1)


def with_epsilon(probs: Tensor, epsilon: float | Tensor, mask: Tensor | None = None) -> Tensor:
    """(1 - epsilon) p + epsilon / K. `epsilon` is one number, or (B, 1) of them."""
    mixed = (1 - epsilon) * probs + epsilon / count_allowed(probs, mask)
    return mixed if mask is None else mixed.where(mask, 0)


def greedy(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """All the probability on the best action, or in equal parts on tied ones."""
    return uniform(gaps(scores, mask) == 0)


def greedy_(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`greedy` for (B, N, K) scores under a (B, K) mask, in place and so in far fewer passes."""
    if mask is not None:
        scores.masked_fill_(~mask.unsqueeze(1), -torch.inf)
    best = scores.amax(2, keepdim=True)
    check_finite("the context's scores", best)
    # A matrix product may round the scores of equal actions differently.
    return scores.ge_(best - 1e-13 * best.abs()).div_(scores.sum(2, keepdim=True))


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
    scores = masked(scores, mask)
    # Gaps stay finite so that gamma = 0 times any of them is 0.
    return (scores.amax(-1, keepdim=True) - scores).clamp_max_(sys.float_info.max)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The scores in float64, with -inf for a masked action."""
    return scores.double() if mask is None else scores.double().where(mask, -torch.inf)


def count_allowed(scores: Tensor, mask: Tensor | None) -> int | Tensor:
    """K: a number, or (B, 1) of them under a mask."""
    return scores.shape[-1] if mask is None else mask.sum(-1, keepdim=True, dtype=torch.float64)
