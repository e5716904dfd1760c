"""Weighting rules: from (..., K) scores to (..., K) probabilities, in float64.

A mask is (..., K), True where an action is allowed. Masked actions get exactly 0 and do not
count in K.
"""

import math
import sys

import torch
from torch import Tensor
from torch.nn.functional import normalize

#: FastCB divides by the best action's predicted loss or reward, held to at least this.
LEAST_LEVEL = 1e-3


def inverse_gap_weighting(
    scores: Tensor, gamma: float | Tensor, mask: Tensor | None = None
) -> Tensor:
    """SquareCB's distribution (Foster and Rakhlin, 2020), in float64.

        p(a) = 1 / (K + gamma (best score - score(a)))

    for every action but the best, which takes the rest. Tied best actions share the rest equally.
    `gamma` is finite and not negative: one number, or one for each row.
    """
    K, gap = count_allowed(scores, mask), gaps(scores, mask)
    gamma = gamma.unsqueeze(-1) if isinstance(gamma, Tensor) and gamma.ndim < gap.ndim else gamma
    probs = allowed_only(1.0 / (K + gamma * gap), mask)
    best, rest = 1.0 - gap.sign(), 1.0 - probs.sum(-1, keepdim=True)
    return probs + best * (rest / best.sum(-1, keepdim=True))


def adaptive_gamma(scale: float, actions: int | Tensor, rewards: int, gain: Tensor) -> Tensor:
    """scale sqrt(K t) / sd after t rewards, whose standard deviation sd is 1 / `gain`."""
    return scale * (actions * rewards) ** 0.5 * gain


def theorem_gamma(
    actions: int | Tensor, horizon: int, regret: float, delta: float
) -> float | Tensor:
    """sqrt(K T / (the oracle's regret + log(2 / delta))), for rewards in [0, 1]."""
    return (actions * horizon / (regret + math.log(2 / delta))) ** 0.5


def first_order_weighting(
    scores: Tensor, gamma: float | Tensor, small_losses: bool, mask: Tensor | None = None
) -> Tensor:
    """FastCB's distribution (Foster and Krishnamurthy, 2021), for rewards in [0, 1].

        p(a) = y / (K y + gamma (best score - score(a)))

    where y is the best action's loss, 1 - score, with `small_losses`, and otherwise its score.
    That is inverse gap weighting at the rate gamma / y.
    """
    best = masked(scores, mask).amax(-1)
    level = (1 - best if small_losses else best).clamp(LEAST_LEVEL, 1)
    return inverse_gap_weighting(scores, gamma / level, mask)


def boltzmann(scores: Tensor, rate: float | Tensor, mask: Tensor | None = None) -> Tensor:
    """p(a) is proportional to exp(rate score(a)). A rate of 0 gives uniform play."""
    return masked(-rate * gaps(scores, mask), mask).softmax(-1)


def chance_of_best(
    means: Tensor, deviations: Tensor, mask: Tensor | None = None, cells: int = 32
) -> Tensor:
    """Thompson sampling's distribution: how likely each of K independent normals is the largest.

    The largest has the distribution function F = prod F_a. Each cell of a grid holds a step of
    F, and the actions share it in proportion to their own steps of log F_a.
    """
    means, deviations = -gaps(means, mask).clamp_max(1e100), deviations.double()
    widest = masked(deviations, mask).amax(-1, keepdim=True)
    deviations = deviations.maximum(1e-9 * widest).clamp_min(1e-100)
    low, high = (masked(means + z * deviations, mask).amax(-1, keepdim=True) for z in (-4, 4))
    # Every contender, however narrow, begins below `low`, so the cells are finest there.
    steps = torch.linspace(0, 1, cells + 1, dtype=torch.float64, device=means.device) ** 3
    grid = (low + (high - low) * steps).unsqueeze(-1)
    z = (grid - means.unsqueeze(-2)) / deviations.unsqueeze(-2)  # (B, cells + 1, K)
    z = z if mask is None else z.where(mask.unsqueeze(-2), torch.inf)
    # log F_a. No z is far below -4, so this is as exact as log_ndtr, which is not vectorised.
    logs = (-(z.clamp(-7, 8) / 2**0.5).erfc() / 2).log1p()
    shares = normalize(logs.diff(dim=-2).clamp_min(0), p=1, dim=-1)
    masses = logs.sum(-1, keepdim=True).exp().diff(dim=-2).clamp_min(0)
    return normalize((masses * shares).sum(-2), p=1, dim=-1)


def with_epsilon(probs: Tensor, epsilon: float | Tensor, mask: Tensor | None = None) -> Tensor:
    """(1 - epsilon) p + epsilon / K. `epsilon` is one number, or (B, 1) of them."""
    return allowed_only((1 - epsilon) * probs + epsilon / count_allowed(probs, mask), mask)


def greedy(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """All the probability on the best action, or in equal parts on tied ones."""
    return uniform(gaps(scores, mask) == 0)


def uniform(mask: Tensor) -> Tensor:
    """Equal probability on each allowed action."""
    return mask / mask.sum(-1, keepdim=True, dtype=torch.float64)


def with_floor(probs: Tensor, floor: float, mask: Tensor | None = None) -> Tensor:
    """floor + (1 - K floor) p: a mix with uniform play that gives each action at least `floor`.

    A floor above 1 / K gives uniform play.
    """
    share = probs.new_ones(()) * count_allowed(probs, mask) * floor
    return with_epsilon(probs, share.clamp_max(1), mask)


def gaps(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """How far each score is below the best allowed one. A masked action's gap is vast."""
    scores = masked(scores, mask)
    # Gaps stay finite so that gamma = 0 times any of them is 0.
    return (scores.amax(-1, keepdim=True) - scores).clamp_max(sys.float_info.max)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The scores in float64, with -inf for a masked action."""
    return scores.double() if mask is None else scores.double().where(mask, -torch.inf)


def allowed_only(values: Tensor, mask: Tensor | None) -> Tensor:
    """The values, with 0 for a masked action."""
    return values if mask is None else values.where(mask, 0)


def count_allowed(scores: Tensor, mask: Tensor | None) -> int | Tensor:
    """K: a number, or (B, 1) of them under a mask."""
    return scores.shape[-1] if mask is None else mask.sum(-1, keepdim=True, dtype=torch.float64)
