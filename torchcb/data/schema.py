"""A fitted encoding of named columns, which travels with an agent."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core.memory import check_memory
from torchcb.data.columns import (
    Column,
    as_array,
    as_columns,
    find_all,
    is_named,
    parse,
    read_number,
    read_numbers,
    spelling,
)

TRUTHS = {"false": 0.0, "true": 1.0}
#: The cells that NumPy reads as `as_numbers` does, and much faster.
NUMBERS = {float, int, bool, type(None), np.float64, np.float32, np.int64}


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
            rows: One row as a dict, a Series or a named tuple; a list of them; a dict of
                columns; or a data frame.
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
        size, columns = _columns(rows, self.columns)
        numbers = np.ascontiguousarray(self._numbers(columns[: len(self.numbers)], size).T)
        hot = np.empty((size, len(self.categories)), dtype=np.int32)
        for index, (name, (first, known)) in enumerate(self._places.items()):
            cells = as_array(columns[len(self.numbers) + index])
            column = parse(name, cells, categorical=True)
            if cells.dtype.kind == "f" and (twins := self._twins[name]):
                advice = "; give the column as text, or list it as categorical"
                column.refuse(column.where(twins.__contains__), "a code as it is written", advice)
            texts = column.categories or ()
            places = [known.get(text, known.get(spelling(text), ~first)) for text in texts]
            hot[:, index] = np.array(places, dtype=np.int32)[column.values]
        return numbers, hot

    def expand(self, numbers: np.ndarray, hot: np.ndarray) -> Tensor:
        """The features of rows in the form that `compact` gives. It overwrites `numbers`."""
        mean, deviation = self._scales
        (rows, count), dtype = numbers.shape, np.float32 if self.standardize else numbers.dtype
        if self.gaps:
            flags = np.isnan(numbers[:, self.gaps])
            numbers[:, self.gaps] = np.where(flags, mean[self.gaps], numbers[:, self.gaps])
        if self.standardize:
            numbers -= mean.astype(numbers.dtype)
            numbers /= deviation.astype(numbers.dtype)
        if self.size == count:
            return torch.from_numpy(numbers.astype(dtype, copy=False))
        size = rows * self.size * np.dtype(dtype).itemsize
        check_memory("rows", f"{rows:,} rows of {self.size:,} features", size, "take fewer at once")
        encoded = np.zeros((rows, self.size), dtype)
        encoded[:, :count] = numbers
        if self.gaps:
            encoded[:, count : count + len(self.gaps)] = flags
        encoded[np.arange(rows)[:, None], np.maximum(hot, ~hot)] = hot >= 0
        return torch.from_numpy(encoded)

    def _numbers(self, columns: Sequence[Any], size: int) -> np.ndarray:
        """(p, B) numbers. Where a column had no gaps, and so has no flag, a gap is the mean."""
        read = [
            cells
            if isinstance(cells, tuple) and NUMBERS.issuperset(map(type, cells))
            else as_numbers(name, as_array(cells), required=False)
            for name, cells in zip(self.numbers, columns, strict=True)
        ]
        numbers = np.array(read, dtype=np.float64).reshape(len(read), size)
        for index in np.flatnonzero(~np.isfinite(numbers).all(1)).tolist():
            values = as_numbers(self.numbers[index], numbers[index], required=False)
            if index not in self.gaps:
                numbers[index, np.isnan(values)] = self.mean[index]
        return numbers

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.array(self.deviation)

    @cached_property
    def _twins(self) -> dict[str, set[str]]:
        """Each text column's spellings that several categories share, as 1.1 and 1.10 do."""
        return {
            name: {loose for loose, count in Counter(map(spelling, texts)).items() if count > 1}
            for name, texts in self.categories.items()
        }

    @cached_property
    def _places(self) -> dict[str, tuple[int, dict[str, int]]]:
        """Each text column's first feature, and each category's, as written or respelt."""
        places, first = {}, len(self.numbers) + len(self.gaps)
        for name, texts in self.categories.items():
            exact = {text: place for place, text in enumerate(texts, first)}
            places[name] = first, {spelling(text): place for text, place in exact.items()} | exact
            first += len(texts)
        return places


def as_numbers(name: str, cells: np.ndarray, required: bool = True) -> np.ndarray:
    """A column that must hold finite numbers, in float64. True is 1; a gap may be NaN."""
    if cells.ndim != 1 or (values := read_numbers(cells)) is None:
        column = parse(name, cells, categorical=True)
        texts = column.categories or ()
        numbers = {text: TRUTHS.get(text.casefold(), read_number(text)) for text in texts}
        column.refuse(column.where(lambda text: numbers[text] is None), "a number")
        values = np.array(list(numbers.values()), dtype=np.float64)[column.values]
    wrong = ~np.isfinite(values) if required else np.isinf(values)
    Column(name, values, cells=cells).refuse(wrong, "a number")
    return values


def _columns(rows: Any, names: list[str]) -> tuple[int, list[Any]]:
    """The number of rows, and the named columns: as tuples if they came row by row."""
    rows = _as_mapping(rows)
    if isinstance(rows, Mapping):
        rows = _needed(rows, names)
        rows = [rows] if all(map(_is_cell, rows.values())) else rows
    if isinstance(rows, list | tuple):
        records = list(map(_as_mapping, rows))
        if all(isinstance(row, Mapping) for row in records):
            cells = (_cells(row, names, number) for number, row in enumerate(records, 1))
            return len(rows), list(zip(*cells, strict=True)) or [()] * len(names)
    table = as_columns(rows, "rows")
    columns = [table[name] for name in find_all(names, table, "rows")]
    if len(sizes := {cells.shape[:1] for cells in columns or table.values()}) != 1:
        got = ", ".join(str(size[0]) if size else "a single value" for size in sorted(sizes))
        raise ValueError(f"rows: expected columns of one length, got {got}")
    return sizes.pop()[0], columns


def _as_mapping(row: Any) -> Any:
    """A Series or a named tuple as a dict, and anything else as it is."""
    if is_named(row):
        return row
    if hasattr(row, "keys"):
        return dict(row)
    return row._asdict() if hasattr(row, "_asdict") else row


def _needed(rows: Mapping[Any, Any], names: list[str]) -> Mapping[Any, Any]:
    """Without the other keys, whose values say nothing of whether this is one row or many."""
    keys = names
    if not all(map(rows.__contains__, names)):
        spelt = {str(key): key for key in rows}
        keys = [spelt[name] for name in find_all(names, spelt, "rows")]
    return {key: rows[key] for key in keys} or rows


def _is_cell(value: Any) -> bool:
    return type(value) in NUMBERS or as_array(value).ndim == 0


def _cells(row: Mapping[Any, Any], names: list[str], number: int) -> list[Any]:
    if not all(map(row.__contains__, names)):
        row = {str(key): cell for key, cell in row.items()}
        names = find_all(names, row, f"row {number}")
    return [row[name] for name in names]
