"""The G-optimal design: where to spend pulls so that least squares is good on every arm."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcb.core.checks import as_tensor, check_finite, check_number

MIN_TOLERANCE = 1e-6
_STEPS_PER_REFRESH = 200


class Design(NamedTuple):
    """A distribution pi over the arms. With V = sum pi(x) x x^T, x has leverage x^T V^+ x."""

    weights: Tensor
    """pi: (N,), float64, on the arms' device."""
    rank: int
    """The dimension r of the arms' span. No design has a largest leverage below it."""
    max_leverage: float
    """The largest leverage of any arm, at most (1 + tolerance) r."""


def g_optimal_design(arms: Tensor | np.ndarray, tolerance: float = 0.1) -> Design:
    """A design on `arms` (N, d) whose largest leverage is at most (1 + tolerance) * rank.

    It has at most r (r + 1) / 2 + 1 support points. Directions in which the arms vary by no more
    than their dtype's rounding do not count in the rank, so pass float32 arms as float32.
    The search is sequential, and runs on the CPU in float64 wherever the arms are.
    """
    device = arms.device if isinstance(arms, Tensor) else "cpu"
    arms = as_tensor("arms", arms, "cpu")
    if arms.ndim != 2 or 0 in arms.shape:
        raise ValueError(f"arms: expected shape (N, d) with N, d >= 1, got {tuple(arms.shape)}")
    check_finite("arms", arms)
    tolerance = check_number("tolerance", tolerance, MIN_TOLERANCE)

    points = _span_coordinates(arms)
    rank = points.shape[1]
    weights = points.new_zeros(len(points))
    if rank == 0:
        weights[0] = 1
        return Design(weights.to(device), 0, 0.0)

    weights[_independent_rows(points)] = 1 / rank
    bound = (1 + tolerance) * rank
    while (max_leverage := float(_leverages(points, weights)[0].max())) > bound:
        weights = _frank_wolfe(points, weights, bound)
    return Design(_thinned(points, weights).to(device), rank, max_leverage)


def _span_coordinates(arms: Tensor) -> Tensor:
    """The arms in a well-conditioned basis of their span, (N, r). Leverages are the same there."""
    eps = torch.finfo(arms.dtype if arms.is_floating_point() else torch.float64).eps
    units = arms.double().abs().amax(0)
    scaled = arms.double() / units.where(units > 0, 1.0)
    left, singular, _ = torch.linalg.svd(scaled, full_matrices=False)
    noise = (4 * eps + max(arms.shape) * torch.finfo(torch.float64).eps) * singular.norm()
    return left[:, singular > noise].contiguous()


def _independent_rows(points: Tensor) -> list[int]:
    """r rows, each the furthest from the span of those before it: the pivots of a QR."""
    residual, rows = points.clone(), []
    for _ in range(points.shape[1]):
        rows.append(int(residual.norm(dim=1).argmax()))
        direction = residual[rows[-1]] / residual[rows[-1]].norm()
        residual.addr_(residual @ direction, direction, alpha=-1)
    return rows


def _leverages(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """x^T V^-1 x for every point, (N,), and V^-1, (r, r)."""
    inverse = torch.linalg.inv(points.T @ (weights[:, None] * points))
    return torch.linalg.vecdot(points @ inverse, points), inverse


def _frank_wolfe(points: Tensor, weights: Tensor, bound: float) -> Tensor:
    """A run of steps pi <- (1 - s) pi + s 1_x, each with the s that most raises log det V.

    For an arm of leverage l that is s = (l / r - 1) / (l - 1). A step goes towards the arm of
    largest leverage, or away from the support arm of smallest, whichever is further from r.
    """
    rank = points.shape[1]
    leverages, inverse = _leverages(points, weights)
    weights = weights.clone()
    for _ in range(_STEPS_PER_REFRESH):
        high, towards = leverages.max(0)
        if high <= bound:
            break
        low, away = leverages.where(weights > 0, math.inf).min(0)
        arm = int(towards if high + low >= 2 * rank else away)
        leverage, weight = float(leverages[arm]), float(weights[arm])
        drop = -weight / (1 - weight)
        step = max(drop, (leverage / rank - 1) / (leverage - 1)) if leverage > 1 else drop
        weights *= 1 - step
        weights[arm] = 0.0 if step == drop else (1 - step) * weight + step

        direction = inverse @ points[arm]  # Sherman-Morrison
        gain = step / (1 - step + step * leverage)
        inverse.addr_(direction, direction, alpha=-gain).div_(1 - step)
        leverages.sub_((points @ direction).square_(), alpha=gain).div_(1 - step)
    return weights / weights.sum()


def _thinned(points: Tensor, weights: Tensor) -> Tensor:
    """A design with the same V on at most r (r + 1) / 2 + 1 points, as Caratheodory promises.

    Non-negative least squares finds a solution with no more non-zeros than it has equations.
    """
    rank = points.shape[1]
    support = weights.nonzero()[:, 0]
    if len(support) <= rank * (rank + 1) // 2 + 1:
        return weights
    from scipy.optimize import nnls  # slow to import, and seldom needed

    chosen = points[support] / points[support].abs().max()
    i, j = torch.triu_indices(rank, rank, device="cpu")
    moments = torch.cat([chosen[:, i] * chosen[:, j], chosen.new_ones(len(chosen), 1)], dim=1).T
    solution, _ = nnls(moments.numpy(), (moments @ weights[support]).numpy())
    thinned = torch.zeros_like(weights).index_put_((support,), torch.from_numpy(solution))
    return thinned / thinned.sum()
