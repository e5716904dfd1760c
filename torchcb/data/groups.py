"""A table with one row for each candidate of each request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from torchcb.core.requests import MAX_ACTIONS, NAME_KEYS
from torchcb.data.columns import Column, factorise, parse, refuse_rounded_ids
from torchcb.data.indices import is_named_id


@dataclass(eq=False)
class Groups:
    """Which rows make up each request. Requests are in order of appearance.

    Attributes:
        request: (rows,) the request of each row.
        order: (rows,) the rows, request by request.
        starts: (requests,) where in `order` each request begins.
        sizes: (requests,) its number of candidates.
    """

    request: np.ndarray
    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, name: str, cells: np.ndarray) -> Self:
        """Rows with the same cell in this column are one request, wherever they stand."""
        refuse_rounded_ids(name, cells)
        column = parse(name, cells, categorical=True)
        column.refuse(column.missing(), "the request that the row belongs to")
        sizes = np.bincount(column.values)
        column.refuse((sizes > MAX_ACTIONS)[column.values], f"at most {MAX_ACTIONS:,} rows of one")
        if sizes.max() == 1:
            raise ValueError(f"group: expected several rows for a value of {name!r}, got one each")
        return cls(
            column.values, column.values.argsort(kind="stable"), sizes.cumsum() - sizes, sizes
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def firsts(self) -> np.ndarray:
        """(requests,) each request's first row."""
        return self.order[self.starts]

    def rows(self, requests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, K) the rows of these requests' candidates, and the mask that hides the padding."""
        sizes = self.sizes[requests][:, None]
        mask = (steps := np.arange(sizes.max())) < sizes
        return self.order[self.starts[requests][:, None] + steps * mask], mask

    def split(
        self, columns: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The requests' columns, with a row for each; and the candidates', which vary in one."""
        of_requests, of_candidates, firsts = {}, {}, self.firsts
        for name, cells in columns.items():
            codes, _ = factorise(cells)
            if (codes == codes[firsts][self.request]).all():
                of_requests[name] = cells[firsts]
            else:
                of_candidates[name] = cells
        return of_requests, of_candidates

    def naming(self, columns: list[Column]) -> str:
        """Of the columns that tell each request's candidates apart, the likeliest to name them."""
        counts = {}
        for column in columns:
            values, codes = np.unique(column.values, return_inverse=True)
            pairs = np.sort(self.request * len(values) + codes)
            if not column.missing().any() and (values % 1 == 0).all() and np.diff(pairs).all():
                called = column.name in NAME_KEYS, is_named_id(column.name, None)
                counts[column.name] = *called, column.categories is not None, len(values)
        return max(counts, key=counts.__getitem__, default="")
