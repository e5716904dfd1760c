"""A table's rows, with the schema that is fitted to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from torchcb.core import Context
from torchcb.data.columns import Column
from torchcb.data.contexts import Side
from torchcb.data.encoding import Parsed, side_by_side
from torchcb.data.hashed import HashedColumn
from torchcb.data.schema import Schema

#: Means and deviations are summed over this many rows at a time, so the table is never copied.
BLOCK_ROWS = 2**14


@dataclass(eq=False)
class Features:
    """A table's rows in the form of `Schema.compact`, expanded on demand."""

    schema: Schema
    numbers: np.ndarray
    hot: np.ndarray
    hashed: list[HashedColumn] = field(default_factory=list)

    @classmethod
    def under(cls, schema: Schema, rows: Any) -> "Features":
        """Raw rows, encoded as a schema says."""
        return cls(schema, *schema.compact(rows))

    @classmethod
    def fit(
        cls,
        numbers: np.ndarray,
        texts: Sequence[Column] = (),
        standardize: bool = True,
        names: Sequence[str] = (),
    ) -> "Features":
        """Fit a schema to these rows.

        Args:
            numbers: (n, p) floats, with NaN where one is missing. It is not copied.
            texts: Columns of categories.
            standardize: Make each column of numbers a float32 z-score. A constant one is all 0.
            names: The names of the columns of numbers. By default, their indices.
        """
        names = list(names or map(str, range(numbers.shape[1])))
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(np.ones(len(numbers), numbers.dtype) @ numbers))
        for index in suspects.tolist():
            column = Column(names[index], numbers[:, index])
            column.refuse(np.isinf(column.values), "a finite number")
        gaps = [index for index in suspects.tolist() if np.isnan(numbers[:, index]).any()]

        mean, deviation = _scales(numbers, gaps)
        categories = {column.name: column.categories or [] for column in texts}
        schema = Schema(
            names, mean.tolist(), deviation.tolist(), gaps, categories, bool(standardize)
        )

        first = numbers.shape[1] + len(gaps)
        hot = np.empty((len(numbers), len(texts)), dtype=np.int32)
        for index, column in enumerate(texts):
            hot[:, index] = first + column.values
            first += len(column.categories or ())
        return cls(schema, numbers, hot)

    @classmethod
    def from_columns(
        cls, parsed: Parsed, standardize: bool = True, tokens: bool = False, **fields: Any
    ) -> "Features":
        """Encode what `parse_features` gave, with tokens if it needs them or if told to.

        `fields` are the schema's.
        """
        tokens = tokens or bool(parsed.kinds)
        columns, kinds = parsed.with_tokens() if tokens else (parsed.columns, {})
        if kinds.get(name := fields.get("name") or "") == "id":  # the name's own token says that
            del kinds[name]
        numbers = [column for column in columns if column.categories is None]
        texts = [column for column in columns if column.categories is not None]
        matrix = side_by_side("features", [column.values for column in numbers], parsed.rows)
        dense = cls.fit(matrix, texts, standardize, [column.name for column in numbers])
        schema = replace(dense.schema, tokens=tokens, kinds=kinds, **fields)
        return cls(schema, dense.numbers, dense.hot, schema.hashed(parsed.cells))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Features":
        hashed = [column[rows] for column in self.hashed]
        return Features(self.schema, self.numbers[rows], self.hot[rows], hashed)

    def side(self, rows: np.ndarray, schema: Schema | None = None) -> Side:
        """The encoding of the (B,) rows, by default with the scales that were fitted."""
        numbers, hot = self.numbers.take(rows, axis=0), self.hot.take(rows, axis=0)
        return (schema or self.schema).expand_all(numbers, hot, [c[rows] for c in self.hashed])

    def context(self, rows: np.ndarray, schema: Schema | None = None) -> Context:
        """The context in which the (B,) rows offer all the schema's actions."""
        return (schema or self.schema).offering(self.side(rows, schema))

    def arrays(self) -> list[np.ndarray]:
        """All that it holds, for a checksum."""
        hashed = [(c.codes, c.bags.tokens, c.bags.values) for c in self.hashed]
        return [self.numbers, self.hot, *chain.from_iterable(hashed)]


def _scales(numbers: np.ndarray, gaps: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation, without the NaN that the columns `gaps` have."""

    def total(less: np.ndarray | None = None) -> np.ndarray:
        """The sum of each column; or of its squares, once `less` is taken from it."""
        sums = np.zeros(numbers.shape[1])
        for start in range(0, len(numbers), BLOCK_ROWS):
            block = numbers[start : start + BLOCK_ROWS].astype(np.float64)
            if less is not None:
                np.square(np.subtract(block, less, out=block), out=block)
            if gaps:
                block[np.isnan(block)] = 0
            sums += block.sum(0)
        return sums

    count = np.full(numbers.shape[1], len(numbers))
    count[gaps] = [max(1, np.count_nonzero(~np.isnan(numbers[:, index]))) for index in gaps]
    mean = total() / count
    deviation = np.sqrt(total(less=mean) / count)
    # Rounding leaves a constant column a deviation near 0, where it should have 1.
    for index in np.flatnonzero(deviation <= 1e-6 * abs(mean)):
        if not (high := np.fmax.reduce(numbers[:, index])) > np.fmin.reduce(numbers[:, index]):
            mean[index], deviation[index] = np.nan_to_num(high), 1
    return mean, deviation
