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

    def fit(self, sample: Tensor) -> None:
        """Take the ranks from these (n, d) rows, and forget any earlier ones."""
        self.ordered = sample.T.contiguous().sort(1).values
        with torch.device(sample.device):
            self.standardize = Standardize(sample.shape[1])
        self.standardize.add(sample)

    def forward(self, rows: Tensor) -> Tensor:
        columns = rows.T.contiguous()
        twice = torch.searchsorted(self.ordered, columns)
        twice += torch.searchsorted(self.ordered, columns, right=True)
        ranks = (twice.T.to(rows.dtype) / self.ordered.shape[1] - 1) * 3**0.5
        return self.standardize(rows).mul_(TAILS).add_(ranks)


def learn_metrics(slopes: Tensor, points: Tensor) -> Tensor:
    """Linear maps that stretch the directions along which M functions change.

    Each is a power of the function's average gradient outer product, as in recursive feature
    machines, shrunk towards that of all M, its own diagonal and the identity. It is scaled to
    put two of the (n, d) `points` at a mean squared distance of 4 / 3.

    (M, n, d) slopes at the points -> (M, d, d), or (M, d) weights for many columns.
    """
    if slopes.shape[2] > MAX_ROTATED:
        energy = slopes.square().mean(1)
        metrics = (_pooled(energy, energy.mean(1, keepdim=True)) + IDENTITY) ** POWER
    else:
        energy = slopes.mT @ slopes
        energy = _pooled(energy, energy.diagonal(dim1=1, dim2=2).mean(1)[:, None, None])
        diagonal = energy.diagonal(dim1=1, dim2=2) / 2 + IDENTITY
        values, vectors = torch.linalg.eigh(energy / 2 + diagonal.diag_embed())
        metrics = vectors * values.unsqueeze(1) ** POWER
    centred = points - points.mean(0)
    spread = torch.stack([stretch(centred, metric).norm() for metric in metrics])
    spread = torch.where(spread > 1e-9, spread * (1.5 / len(points)) ** 0.5, 1)
    return metrics / spread.view(-1, *[1] * (metrics.ndim - 1))


def stretch(points: Tensor, metric: Tensor) -> Tensor:
    """(n, d) points under a (d, d) linear map, or under (d,) weights."""
    return points @ metric if metric.ndim == 2 else points * metric


def _pooled(energy: Tensor, size: Tensor) -> Tensor:
    """A blend of each function's own energy and their sum, each divided by its size."""
    tiny = 1e-18
    return torch.lerp(energy.sum(0) / (size.sum(0) + tiny), energy / (size + tiny), OWN)
