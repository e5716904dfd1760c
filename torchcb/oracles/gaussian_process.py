"""Gaussian-process regression in bounded memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchcb.core import Float64

#: The noise that no number of merged rows averages away. It keeps the matrix well conditioned.
NUGGET = 0.002
#: A full process is merged down to this share of its capacity.
KEPT = 0.75


def matern(a: Tensor, b: Tensor) -> Tensor:
    """The Matern-3/2 kernel (1 + r) exp(-r), r = sqrt(3) |a - b|: (n, d), (m, d) -> (n, m)."""
    distance = squared_distances(a, b).mul_(3).sqrt_()
    decay = distance.neg().exp_()
    return decay.addcmul_(decay, distance)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|^2: (n, d), (m, d) -> (n, m)."""
    norms = torch.linalg.vecdot(a, a).unsqueeze(1) + torch.linalg.vecdot(b, b)
    return norms.addmm_(a, b.T, alpha=-2).clamp_min_(0)


def merge(rows: Tensor, counts: Tensor, points: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Reduce (n, p) rows, each the mean of `counts` (n,) others, to `size` such means.

    Merging two rows has Ward's cost, |a - b|^2 / (1 / count + 1 / count), at their (n, d) points.
    Those that are cheapest to merge with an earlier row each join their cheapest survivor.
    The total count and the overall mean are preserved.
    """
    cost = squared_distances(points, points).div_(1 / counts + 1 / counts.unsqueeze(1))
    later = torch.ones_like(cost, dtype=torch.bool).triu_()
    order = cost.masked_fill(later, torch.inf).amin(1).argsort(descending=True, stable=True)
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

    def mean(self, points: Tensor, prior: float) -> Tensor:
        """(B,) posterior means at (B, d) points, for a constant prior mean."""
        return matern(points, self.points) @ self._coefficients(prior) + prior

    def posterior(self, points: Tensor, prior: float) -> Tensor:
        """(2, B) the means, and the variances, which are between 0 and 1."""
        cross = matern(points, self.points)
        variance = (1 - self._whitened(cross).square_().sum(0)).clamp_min_(0)
        return torch.stack([cross @ self._coefficients(prior) + prior, variance])

    def slopes(self, points: Tensor, prior: float) -> Tensor:
        """(B, d) gradients of the mean."""
        decay = squared_distances(points, self.points).mul_(3).sqrt_().neg_().exp_()
        pulls = decay.mul_(3 * self._coefficients(prior))
        return pulls @ self.points - pulls.sum(1, keepdim=True) * points

    def add(self, rows: Tensor, points: Tensor, embed: Callable[[Tensor], Tensor]) -> None:
        """Learn from (B, d + 1) rows, whose (B, d) points are `embed` of their first d columns."""
        if len(self.rows) + len(rows) > self.capacity:
            size = math.ceil(self.capacity * KEPT)
            for chunk in torch.arange(len(rows), device=rows.device).split(self.capacity):
                self._append(rows[chunk], points[chunk])
                self.rows, self.counts = merge(self.rows, self.counts, self.points, size)
                self.points = embed(self.rows[:, :-1])
            self._factorise()
            return
        known, cross = len(self.rows), self._whitened(matern(points, self.points))
        self._append(rows, points)
        block = self._covariance(points, self.counts[known:]).addmm_(cross.T, cross, alpha=-1)
        factor = pad(self.factor, (0, len(rows), 0, len(rows)))
        factor[known:, :known], factor[known:, known:] = cross.T, torch.linalg.cholesky(block)
        self._solve(factor)

    def refit(self, embed: Callable[[Tensor], Tensor]) -> None:
        """Map the rows afresh."""
        self.points = embed(self.rows[:, :-1])
        self._factorise()

    def _append(self, rows: Tensor, points: Tensor) -> None:
        self.rows, self.points = torch.cat([self.rows, rows]), torch.cat([self.points, points])
        self.counts = pad(self.counts, (0, len(rows)), value=1.0)

    def _factorise(self) -> None:
        self._solve(torch.linalg.cholesky(self._covariance(self.points, self.counts)))

    def _solve(self, factor: Tensor) -> None:
        self.factor = factor = factor.contiguous()
        targets = pad(self.rows[:, -1:], (0, 1), value=1.0)
        half = torch.linalg.solve_triangular(factor, targets, upper=False)
        self.solution = torch.linalg.solve_triangular(factor.T, half, upper=True).contiguous()

    def _covariance(self, points: Tensor, counts: Tensor) -> Tensor:
        covariance = matern(points, points)
        covariance.diagonal().add_(self.noise / counts + NUGGET)
        return covariance

    def _whitened(self, cross: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, cross.T, upper=False)

    def _coefficients(self, prior: float) -> Tensor:
        of_target, of_one = self.solution.unbind(1)
        return of_target.sub(of_one, alpha=prior)
