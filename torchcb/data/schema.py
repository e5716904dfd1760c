"""A fitted encoding of named columns, which travels with an agent."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.data.columns import Column, as_array, as_columns, find, parse, read_number

TRUTHS = {"false": 0.0, "true": 1.0}


@dataclass(frozen=True, repr=False)
class Schema:
    """How a table's rows become an agent's x, and what its actions are called.

    The features are the numbers, with a missing one replaced by its column's mean; then a 0/1
    flag for each column that had missing numbers; then a 0/1 for each category of each text.
    A category that it has not seen gives all zeros. Every field is plain data.

    Attributes:
        numbers: The names of the columns of numbers.
        mean: Their means.
        deviation: Their standard deviations; 1 for a constant column.
        gaps: The indices of those that had missing numbers.
        categories: The categories of each column of text.
        standardize: Whether numbers become z-scores, in float32.
        actions: The actions' names.
    """

    numbers: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    standardize: bool = False
    actions: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Schema(columns={self.columns}, actions={self.actions})"

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    @cached_property
    def size(self) -> int:
        """The number of features."""
        return len(self.numbers) + len(self.gaps) + sum(map(len, self.categories.values()))

    @cached_property
    def digest(self) -> str:
        """A short text that differs if anything does, the order of the columns included."""
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]

    def encode(self, rows: Any) -> Tensor:
        """(B, size) features of raw rows. Columns go by name, and others are ignored.

        Args:
            rows: One row as a dict, a list of them, a dict of columns, or a data frame.
                Every row needs every column; a missing value is None.
        """
        return self.expand(*self.compact(rows))

    def names(self, action: Any) -> list[str]:
        """The names of a decision's (B,) actions."""
        return [self.actions[index] for index in as_array(action).reshape(-1).tolist()]

    def compact(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """(B, p) numbers, and (B, q) the index of the feature that each text turns on.

        For an unseen category that is ~i, where i is the first feature of its column.
        """
        table = _as_table(rows, self.columns)
        cells = {name: table[find(name, table, "rows")] for name in self.columns}
        if len(sizes := {len(column) for column in (cells or table).values()}) != 1:
            raise ValueError(f"rows: expected columns of one length, got {sorted(sizes)}")
        numbers = np.empty((size := sizes.pop(), len(self.numbers)))
        for index, name in enumerate(self.numbers):
            values = as_numbers(name, cells[name], required=False)
            filler = np.nan if index in self.gaps else self.mean[index]
            numbers[:, index] = np.where(np.isnan(values), filler, values)
        hot = np.empty((size, len(self.categories)), dtype=np.int32)
        for index, (name, (first, known)) in enumerate(self._places.items()):
            column = parse(name, cells[name], categorical=True)
            texts = column.categories or ()
            places = [known.get(text, known.get(text.casefold(), ~first)) for text in texts]
            hot[:, index] = np.array(places, dtype=np.int32)[column.values]
        return numbers, hot

    def expand(self, numbers: np.ndarray, hot: np.ndarray) -> Tensor:
        """The features of rows in the form that `compact` gives. It overwrites `numbers`."""
        mean, deviation = self._scales
        flags = np.isnan(numbers[:, self.gaps])
        if self.gaps:
            numbers[:, self.gaps] = np.where(flags, mean[self.gaps], numbers[:, self.gaps])
        if self.standardize:
            numbers -= mean.astype(numbers.dtype)
            numbers /= deviation.astype(numbers.dtype)
        encoded = numbers.astype(np.float32, copy=False) if self.standardize else numbers
        if more := self.size - numbers.shape[1]:
            encoded = np.pad(encoded, ((0, 0), (0, more)))
            encoded[:, numbers.shape[1] :][:, : len(self.gaps)] = flags
            np.put_along_axis(encoded, np.maximum(hot, ~hot), hot >= 0, axis=1)
        return torch.from_numpy(encoded)

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.array(self.deviation)

    @cached_property
    def _places(self) -> dict[str, tuple[int, dict[str, int]]]:
        """Each text column's first feature, and each category's, as written or in any case."""
        places, first = {}, len(self.numbers) + len(self.gaps)
        for name, texts in self.categories.items():
            exact = {text: place for place, text in enumerate(texts, first)}
            places[name] = first, {text.casefold(): place for text, place in exact.items()} | exact
            first += len(texts)
        return places


def as_numbers(name: str, cells: np.ndarray, required: bool = True) -> np.ndarray:
    """A column that must hold finite numbers, in float64. True is 1; a gap may be NaN."""
    column = parse(name, cells, categorical=cells.dtype.kind not in "biuf")
    values = column.values
    if column.categories is not None:
        numbers = [TRUTHS.get(text.casefold(), read_number(text)) for text in column.categories]
        words = np.array([number is None for number in numbers], dtype=bool)
        column.refuse(words[values], "a number")
        values = np.array(numbers, dtype=np.float64)[values]
    Column(name, values).refuse(~np.isfinite(values) if required else np.isinf(values), "a number")
    return values


def _as_table(rows: Any, names: list[str]) -> dict[str, np.ndarray]:
    if isinstance(rows, Mapping) and all(as_array(cell).ndim == 0 for cell in rows.values()):
        rows = [rows]
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        columns = {name: [_cell(row, name, i) for i, row in enumerate(rows, 1)] for name in names}
        rows = columns or {"row": [0] * len(rows)}  # with no columns, the rows still count
    return as_columns(rows, "rows")


def _cell(row: Mapping[Any, Any], name: str, number: int) -> Any:
    if name in row:
        return row[name]
    cells = {str(key): cell for key, cell in row.items()}
    return cells[find(name, cells, f"row {number}")]
