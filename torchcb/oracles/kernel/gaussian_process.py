"""Gaussian-process regression in bounded memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchcb.core import Float64
from torchcb.functional.gaussian_process import (
    matern,
    posterior,
    posterior_mean,
    squared_distances,
    squared_norms,
    whitened,
)

#: The noise that no number of merged rows averages away. It keeps the matrix well conditioned.
NUGGET = 0.002
#: A full process is merged down to this share of its capacity.
KEPT = 0.75


def merge(rows: Tensor, counts: Tensor, points: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Reduce (n, p) rows, each the mean of `counts` (n,) others, to `size` such means.

    Merging two rows has Ward's cost, |a - b|^2 / (1 / count + 1 / count), at their (n, d) points.
    Those that are cheapest to merge with an earlier row each join their cheapest survivor.
    The total count and the overall mean are preserved.
    """
    cost = squared_distances(points, points).div_(1 / counts + 1 / counts.unsqueeze(1))
    cheapest = torch.full_like(cost, torch.inf).triu_().add_(cost).amin(1)
    order = cheapest.argsort(descending=True, stable=True)
    kept, moved = order[:size].sort().values, order[size:]
    host = cost[moved][:, kept].argmin(1)
    members = one_hot(host, len(kept)).T * counts[moved]
    rows, shifts = rows[kept], rows[moved] - rows[kept[host]]
    counts = counts[kept] + members.sum(1)
    return rows + members @ shifts / counts.unsqueeze(1), counts


class GaussianProcess(Float64):
    """One regression with a Matern kernel of variance 1, exact up to `capacity` rows.

    Beyond that, close rows merge into their mean, with less noise. Rows are kept as they came
    and mapped to points by the `embed` of each call, so that the map can change with a `refit`.
    """

    rows: Tensor  # (n, d + 1), with the target last
    counts: Tensor  # (n,)
    points: Tensor  # (n, d)
    factor: Tensor  # (n, n), the lower Cholesky factor of kernel + noise
    solution: Tensor  # (n, 2), the inverse of that matrix times (target, 1)

    def __init__(self, columns: int, noise: float, capacity: int) -> None:
        super().__init__()
        self.noise, self.capacity = noise, capacity
        shapes = {"rows": (columns + 1,), "counts": (), "points": (columns,), "factor": (0,)}
        for name, shape in (shapes | {"solution": (2,)}).items():
            self.register_resizable(name, torch.zeros(0, *shape, dtype=torch.float64))

    def norms(self) -> Tensor:
        return squared_norms(self.points)

    def posterior(self, points: Tensor, prior: float, variance: bool = True) -> Tensor:
        """The means at (B, d) points and, unless spared, their variances: (2, B) or (1, B)."""
        return posterior(points, self.points, None, self.factor, self.solution, prior, variance)

    def add(
        self, rows: Tensor, points: Tensor, embed: Callable[[Tensor], Tensor], prior: float = 0.0
    ) -> Tensor:
        """Learn from (B, d + 1) rows, whose (B, d) points are `embed` of their first d columns.

        Returns the (B,) means that it gave them before, which cost little more.
        """
        known, count = self.counts.shape[0], rows.shape[0]
        if known + count > self.capacity:
            chunks = points.split(self.capacity)
            means = torch.cat([self.posterior(chunk, prior, False)[0] for chunk in chunks])
            size = math.ceil(self.capacity * KEPT)
            for chunk in zip(rows.split(self.capacity), chunks, strict=True):
                self._append(*chunk)
                self.rows, self.counts = merge(self.rows, self.counts, self.points, size)
                self.points = embed(self.rows[:, :-1])
            self._factorise()
            return means
        solution = self.solution
        self._append(rows, points)
        # The factor's new rows start as the kernel between the new points and all of them.
        below = matern(points, self.points)
        cross, block = below[:, :known].contiguous(), below[:, known:]
        means, cross = posterior_mean(cross, solution, prior), whitened(self.factor, cross)
        block.diagonal().add_(self.noise + NUGGET)
        corner = torch.linalg.cholesky(block.addmm(cross, cross.T, alpha=-1))
        factor = below.new_empty(known + count, known + count)
        factor[:known, :known], factor[:known, known:] = self.factor, 0
        torch.cat([cross, corner], 1, out=factor[known:])
        self._solve(factor)
        return means

    def refit(self, embed: Callable[[Tensor], Tensor]) -> None:
        """Map the rows afresh."""
        self.points = embed(self.rows[:, :-1])
        self._factorise()

    def clear(self) -> None:
        """Drop all its rows."""
        self.rows, self.counts, self.points = self.rows[:0], self.counts[:0], self.points[:0]
        self.factor, self.solution = self.factor[:0, :0], self.solution[:0]

    def _append(self, rows: Tensor, points: Tensor) -> None:
        self.rows, self.points = torch.cat([self.rows, rows]), torch.cat([self.points, points])
        self.counts = pad(self.counts, (0, len(rows)), value=1.0)

    def _factorise(self) -> None:
        covariance = matern(self.points, self.points)
        covariance.diagonal().add_(self.noise / self.counts + NUGGET)
        # The upper factor comes in column order, so its transpose needs no copy.
        self._solve(torch.linalg.cholesky(covariance, upper=True).T)

    def _solve(self, factor: Tensor) -> None:
        self.factor = factor = factor.contiguous()
        targets = pad(self.rows[:, -1:], (0, 1), value=1.0)
        half = torch.linalg.solve_triangular(factor, targets, upper=False)
        self.solution = torch.linalg.solve_triangular(factor.T, half, upper=True).contiguous()
