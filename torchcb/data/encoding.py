"""Turn a table's columns into feature rows."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcb.data.columns import Column

MAX_CATEGORIES = 1000
#: Means and deviations are taken over at most this many evenly spaced rows.
SCALE_ROWS = 2**14
ID_NAME = re.compile(r"|column0+|unnamed: ?0|__index_level_0__|#|(.*[ _.])?(id|idx|index|row|no)")


class Features:
    """A table's rows as features, encoded as they are asked for.

    The features are the numbers, with a missing one replaced by its column's mean; then a 0/1
    flag for each column that has missing numbers; then a 0/1 for each category of each text.

    Args:
        numbers: (n, p) floats, with NaN where one is missing. It is not copied.
        texts: Columns of categories.
        standardize: Give each column of numbers mean 0 and deviation 1. A constant one is all 0.
            The features are then float32; otherwise they keep the numbers' precision.
    """

    def __init__(
        self, numbers: np.ndarray, texts: Sequence[Column] = (), standardize: bool = True
    ) -> None:
        self.numbers = numbers
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(np.ones(len(numbers), numbers.dtype) @ numbers))
        for index in suspects.tolist():
            _refuse_infinity(Column(str(index), numbers[:, index]))
        self.gaps = [index for index in suspects.tolist() if np.isnan(numbers[:, index]).any()]

        sample = np.ma.masked_invalid(numbers[:: -(-len(numbers) // SCALE_ROWS)].astype(np.float64))
        constant = np.ma.filled(sample.max(0) == sample.min(0), True)
        self.mean = np.where(constant, sample.max(0).filled(0), sample.mean(0).filled(0))
        self.deviation = np.where(constant, 1, sample.std(0).filled(1))
        self.standardize = standardize

        self.size = numbers.shape[1] + len(self.gaps)
        self.hot = np.empty((len(numbers), len(texts)), dtype=np.int32)
        for index, column in enumerate(texts):
            self.hot[:, index] = self.size + column.values
            self.size += len(column.categories or ())

    @classmethod
    def from_columns(cls, columns: Sequence[Column], standardize: bool = True) -> "Features":
        """Encode parsed columns. One that is empty, or only numbers the rows, is left out."""
        columns = [c for c in columns if not (c.missing().all() or _numbers_the_rows(c))]
        if not columns:
            raise ValueError("features: expected at least one column, got none")
        for column in columns:
            (_refuse_infinity if column.categories is None else _refuse_free_text)(column)
        numbers = [column.values for column in columns if column.categories is None]
        texts = [column for column in columns if column.categories is not None]
        matrix = np.stack(numbers, axis=1) if numbers else np.empty((len(columns[0].values), 0))
        return cls(matrix, texts, standardize)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray) -> Tensor:
        """(B, size) features of these rows."""
        numbers = self.numbers.take(rows, axis=0)
        flags = np.isnan(numbers[:, self.gaps])
        if self.gaps:
            numbers[:, self.gaps] = np.where(flags, self.mean[self.gaps], numbers[:, self.gaps])
        if self.standardize:
            numbers -= self.mean.astype(numbers.dtype)
            numbers /= self.deviation.astype(numbers.dtype)
        encoded = numbers.astype(np.float32, copy=False) if self.standardize else numbers
        if more := self.size - numbers.shape[1]:
            encoded = np.pad(encoded, ((0, 0), (0, more)))
            encoded[:, numbers.shape[1] :][:, : len(self.gaps)] = flags
            np.put_along_axis(encoded, self.hot[rows], 1, axis=1)
        return torch.from_numpy(encoded)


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
