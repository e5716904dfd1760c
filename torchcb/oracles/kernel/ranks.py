"""Feature maps for kernels: columns freed of their units, and a metric learned from slopes."""

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.oracles.scales import Standardize

#: Above this many columns a metric only weighs them, since rotating costs d^2 a row.
MAX_ROTATED = 128
TAILS = 0.3
#: A metric's power, the share of its function's own slopes, and the identity added to it.
POWER, OWN, IDENTITY = 0.4, 0.4, 0.04


class Ranks(Float64):
    """Maps each column to its rank in a sample, with variance 1, plus 0.3 times its z-score.

    Ranks spread out a skewed column and tame its outliers. The z-score keeps its tails apart.
    """

    ordered: Tensor  # (d, n)

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.standardize = Standardize(columns)
        self.register_resizable("ordered", torch.zeros(columns, 1, dtype=torch.float64))
        self._made: tuple[Tensor, Tensor] | None = None

    def fit(self, sample: Tensor) -> None:
        """Take the ranks from these (n, d) rows, and forget any earlier ones."""
        self.ordered = sample.T.contiguous().sort(1).values
        with torch.device(sample.device):
            self.standardize = Standardize(sample.shape[1])
        self.standardize.add(sample)

    def forward(self, rows: Tensor, columns: slice | None = None) -> Tensor:
        """(n, d) rows, or those of their `columns` alone."""
        steps = self._steps() if columns is None else self._steps()[columns]
        twice = torch.searchsorted(steps, rows.T.contiguous(), right=True)
        scores = self.standardize(rows, columns).mul_(TAILS).sub_(3**0.5)
        return scores.add_(twice.T, alpha=2 * 3**0.5 / steps.shape[1])

    def _steps(self) -> Tensor:
        """(d, 2 n) each value and the next float: one search counts those below and those up to."""
        if self._made is None or self._made[0] is not self.ordered:
            ordered = self.ordered
            above = ordered.nextafter(ordered.new_tensor(torch.inf))
            self._made = ordered, torch.stack([ordered, above], 2).flatten(1).sort(1).values
        return self._made[1]


def outer_mean(rows: Tensor) -> Tensor:
    """The mean outer product of (n, d) rows: (d, d), or for many columns its (d,) diagonal."""
    if rows.shape[1] > MAX_ROTATED:
        return rows.square().mean(0)
    return (rows.T @ rows).div_(len(rows))


def learn_metrics(energy: Tensor, points: Tensor) -> Tensor:
    """Linear maps that stretch the directions along which M functions change.

    Each is a power of the function's `energy`, the `outer_mean` of its slopes, as in recursive
    feature machines, shrunk towards that of all M, its own diagonal and the identity. It is
    scaled to put two of the (n, d) `points` at a mean squared distance of 4 / 3.

    (M, d, d) -> (M, d, d), or (M, d) -> (M, d) weights for many columns.
    """
    covariance = outer_mean(points - points.mean(0))
    if energy.ndim == 2:
        metrics = (_pooled(energy, energy.mean(1, keepdim=True)) + IDENTITY) ** POWER
        variance = metrics.square() @ covariance
    else:
        energy = _pooled(energy, energy.diagonal(dim1=1, dim2=2).mean(1)[:, None, None])
        diagonal = energy.diagonal(dim1=1, dim2=2) / 2 + IDENTITY
        values, vectors = torch.linalg.eigh(energy / 2 + diagonal.diag_embed())
        metrics = vectors * values.unsqueeze(1) ** POWER
        variance = (covariance @ metrics).mul_(metrics).sum((1, 2))
    spread = torch.where(variance > 1e-18 / len(points), (1.5 * variance).sqrt(), 1)
    return (metrics / spread.view(-1, *[1] * (metrics.ndim - 1))).contiguous()


def stretch(points: Tensor, metric: Tensor) -> Tensor:
    """(n, d) points under a (d, d) linear map, or under (d,) weights."""
    return points @ metric if metric.ndim == 2 else points * metric


def stretch_each(points: Tensor, metrics: Tensor) -> Tensor:
    """(n, d) points under each of M metrics: (M, n, d)."""
    if metrics.ndim == 2:
        return points * metrics.unsqueeze(1)
    return torch.bmm(points.expand(len(metrics), -1, -1), metrics)


def _pooled(energy: Tensor, size: Tensor) -> Tensor:
    """A blend of each function's own energy and their sum, each divided by its size."""
    tiny = 1e-18
    return torch.lerp(energy.sum(0) / (size.sum(0) + tiny), energy / (size + tiny), OWN)
