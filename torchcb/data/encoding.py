"""Turn a table's columns into feature rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchcb.data.columns import Column, find, parse
from torchcb.data.schema import Schema

MAX_CATEGORIES = 1000
#: Means and deviations are taken over at most this many evenly spaced rows.
SCALE_ROWS = 2**14
ID_NAME = re.compile(
    r"|column0+|unnamed: ?0|__index_level_0__|#|(.*[ _.])?(id|idx|index|row|n[or]\.?)"
)


@dataclass(eq=False)
class Features:
    """A table's rows in the form of `Schema.compact`, expanded as they are asked for."""

    schema: Schema
    numbers: np.ndarray
    hot: np.ndarray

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
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(np.ones(len(numbers), numbers.dtype) @ numbers))
        for index in suspects.tolist():
            _refuse_infinity(Column(str(index), numbers[:, index]))
        gaps = [index for index in suspects.tolist() if np.isnan(numbers[:, index]).any()]

        sample = np.ma.masked_invalid(numbers[:: -(-len(numbers) // SCALE_ROWS)].astype(np.float64))
        constant = np.ma.filled(sample.max(0) == sample.min(0), True)
        mean = np.where(constant, sample.max(0).filled(0), sample.mean(0).filled(0))
        deviation = np.where(constant, 1, sample.std(0).filled(1))
        names = list(names or map(str, range(numbers.shape[1])))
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
    def from_columns(cls, columns: Sequence[Column], standardize: bool = True) -> "Features":
        """Encode the columns that `parse_features` gave."""
        if not columns:
            raise ValueError("features: expected at least one column, got none")
        for column in columns:
            (_refuse_infinity if column.categories is None else _refuse_free_text)(column)
        numbers = [column.values for column in columns if column.categories is None]
        texts = [column for column in columns if column.categories is not None]
        matrix = np.stack(numbers, axis=1) if numbers else np.empty((len(columns[0].values), 0))
        names = [column.name for column in columns if column.categories is None]
        return cls.fit(matrix, texts, standardize, names)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray) -> Tensor:
        """(B, size) features of these rows."""
        return self.schema.expand(self.numbers.take(rows, axis=0), self.hot.take(rows, axis=0))


def parse_features(columns: Mapping[str, np.ndarray], categorical: Sequence[str]) -> list[Column]:
    """Parse each column. One that is empty, or only numbers the rows, is left out."""
    chosen = {find(name, columns, "categorical") for name in categorical}
    parsed = (parse(name, cells, name in chosen) for name, cells in columns.items())
    return [c for c in parsed if not (c.missing().all() or _numbers_the_rows(c))]


def _numbers_the_rows(column: Column) -> bool:
    """An index or an id, which gives the label away in a table sorted by label."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", column.name).strip().casefold()
    if not ID_NAME.fullmatch(name) or (column.values != column.values.round()).any():
        return False
    return len(np.unique(column.values)) == len(column.values)


def _refuse_infinity(column: Column) -> None:
    column.refuse(np.isinf(column.values), "a finite number")


def _refuse_free_text(column: Column) -> None:
    count, rows = len(column.categories or ()), len(column.values)
    if count > MAX_CATEGORIES or count > max(20, 0.9 * rows):
        raise ValueError(
            f"column {column.name!r}: {count:,} different texts in {rows:,} rows look like ids, "
            f"dates or free text, not like up to {MAX_CATEGORIES:,} categories; drop the column"
        )
