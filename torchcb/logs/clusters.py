"""Groups of rows that are not independent of each other, such as those of one user."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core.checks import check_shape
from torchcb.data import find, parse
from torchcb.data.columns import among, as_array
from torchcb.logs.estimators import effective_sample_size


def as_clusters(cluster: Any, columns: Mapping[str, np.ndarray], rows: int) -> Tensor | None:
    """A log's argument `cluster`: None, a column's name, or each row's value."""
    if cluster is None:
        return None
    name = "cluster"
    if isinstance(cluster, str):
        if not among([cluster], columns):
            raise ValueError(
                f"cluster: the log holds no column {cluster!r}; name it as the log is read, "
                f"as in Log.from_file(path, cluster={cluster!r}), or pass each row's value"
            )
        cluster = columns[name := find(cluster, columns, "cluster")]
    labels = _labels(name, cluster)
    check_shape("cluster", labels, (rows,))
    return labels


def _labels(name: str, cells: Any) -> Tensor:
    """(n,) whole numbers that are equal where the cells are."""
    cells = as_array(cells)
    if cells.dtype.kind in "iu" and cells.ndim == 1 and not np.ma.is_masked(cells):
        return torch.from_numpy(np.array(cells, dtype=np.int64))
    column = parse(name, cells, categorical=True)
    advice = "; give a row that belongs to no cluster a value of its own"
    column.refuse(column.missing(), "the row's cluster", advice)
    return torch.from_numpy(column.values)


class Clusters:
    """The G independent units of a log: its clusters, or else its n rows.

    Args:
        labels: (n,) whole numbers that are equal within a cluster, or None.
        weight: (n,) the rows' importance weights. A cluster's weight W is the sum of its rows'.

    Attributes:
        count: G.
        effective: sum(W)^2 / sum(W^2), about how many equal clusters would say as much.
        freedom: The degrees of freedom of a variance: n for rows, or else `effective` - 1.
        typical_weight: sum(W^2) / sum(W), the mean W of a row that is drawn by its weight.
    """

    def __init__(self, labels: Tensor | None, weight: Tensor) -> None:
        self._index: Tensor | None = None
        self._sizes: Tensor | int = 1
        if labels is not None:
            _, index, sizes = labels.unique(return_inverse=True, return_counts=True)
            if len(sizes) < 2:
                raise ValueError("cluster: expected at least 2 clusters, got 1")
            self._index, self._sizes = index, sizes
        totals = self._sum(weight)
        self.count, self.effective = len(totals), effective_sample_size(totals).nan_to_num().item()
        self.freedom = self.count if self.count == len(weight) else max(self.effective - 1, 1)
        self.typical_weight = totals.sum().item() / (self.effective or 1)

    def variance_of_mean(self, terms: Tensor) -> float:
        """The cluster-robust variance of the mean of (n,) terms, in the form known as CR2.

            sum over g of z_g^2 / (n (n - n_g))

        where cluster g has n_g rows, and z_g is its sum of terms - mean(terms). With one row in
        each cluster this is var(terms) / n.
        """
        n, z = len(terms), self._sum(terms - terms.mean())
        return z.dot(z / (n - self._sizes)).item() / n

    def _sum(self, terms: Tensor) -> Tensor:
        """(G,) each cluster's sum of (n,) terms."""
        return terms if self._index is None else self._index.bincount(terms)
