"""An interval of actions as K equal cells, for smoothed inverse gap weighting.

Weighting the cells, and then playing uniformly within the one that is drawn, is SmoothIGW (Zhu and
Mineiro, 2022) with h = 1 / K, over predictions that are constant in each cell.
"""

import torch
from torch import Tensor

Interval = tuple[float, float]
FEWEST_CELLS, MOST_CELLS = 8, 64


def count_cells(rewards: int) -> int:
    """K after t rewards: 8 + 2 t^(1/3), up to 64.

    Smoothing a Lipschitz reward costs t / K and exploring costs sqrt(K t), hence the cube root.
    """
    return min(FEWEST_CELLS + int(2 * rewards ** (1 / 3)), MOST_CELLS)


def point_in_cell(cell: Tensor, offset: float | Tensor, cells: int, interval: Interval) -> Tensor:
    """The action that lies the share `offset` of the way through each cell, in float64."""
    low, high = interval
    return (low + (cell.double() + offset) / cells * (high - low)).clamp(low, high)


def cell_of(action: Tensor, cells: int, interval: Interval) -> Tensor:
    """The index of the cell that each action lies in."""
    low, high = interval
    return ((action - low) / (high - low) * cells).long().clamp(0, cells - 1)


def legendre_features(action: Tensor, interval: Interval) -> Tensor:
    """(...) -> (..., 2): u and (3 u^2 - 1) / 2, for the action scaled to u in [-1, 1].

    With these even a linear model has a best action inside the interval.
    """
    low, high = interval
    u = 2 * (action - low) / (high - low) - 1
    return torch.stack([u, 1.5 * u.square() - 0.5], -1)
