"""Decide what each column of a table holds: numbers, or categories."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

#: How people write a missing number, in any letter case.
MISSING = {"", "?", "-", "--", ".", "#n/a", "n/a", "<na>", "na", "nan", "null", "none", "\\n"}
#: A number with a decimal comma, separators, a currency, a percent sign or a short unit.
NUMBER_LIKE = re.compile(r"[^\w<>]{0,3}\d[\d.,'\s]*([eE][-+]?\d+)?(\W{0,2}|\s[^\W\d]{1,3})")


@dataclass(eq=False)
class Column:
    """Numbers, with NaN where one is missing; or indices into `categories`, where "" is missing."""

    name: str
    values: np.ndarray
    categories: list[str] | None = None

    def missing(self) -> np.ndarray:
        if self.categories is None:
            return np.isnan(self.values)
        return np.array([text == "" for text in self.categories], dtype=bool)[self.values]

    def refuse(self, rows: np.ndarray, expected: str, advice: str = "") -> None:
        """Raise an error about the first of `rows` that is True, if there is one."""
        if rows.any():
            row = int(rows.argmax())
            cell = self.values[row].item()
            cell = cell if self.categories is None else self.categories[cell]
            got = "an empty cell" if self.missing()[row] else f"{cell!r:.40}"
            raise ValueError(
                f"column {self.name!r}: expected {expected}, got {got} in row {row + 1}{advice}"
            )


def is_named(table: Any) -> bool:
    """Whether it is a data frame or a mapping, whose columns have names."""
    return isinstance(table, Mapping) or hasattr(table, "columns")


def as_columns(table: Any, role: str = "features") -> dict[str, np.ndarray]:
    """The columns of a data frame, a mapping of names to arrays, or a 2-D array."""
    if is_named(table):
        names = table if isinstance(table, Mapping) else table.columns
        return {str(name): as_array(table[name]) for name in names}
    cells = as_array(table)
    if cells.ndim != 2:
        raise ValueError(f"{role}: expected shape (rows, columns), got {cells.shape}")
    return {str(index): column for index, column in enumerate(cells.T)}


def as_array(values: Any) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asanyarray(values)
    # Among texts, NumPy would spell a missing value as the text "nan", and 1 as "1.0".
    mixed = array.dtype.kind == "U" and isinstance(values, list | tuple)
    return np.array(values, dtype=object) if mixed else array


def without_blank_rows(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Spreadsheets save an empty row as a row of separators."""
    blank = np.logical_and.reduce([np.ma.getmaskarray(cells) for cells in columns.values()])
    return {name: cells[~blank] for name, cells in columns.items()} if blank.any() else columns


def find(name: str, names: Iterable[str], role: str) -> str:
    """The column that `name` means, apart from letter case and surrounding spaces."""
    names = list(names)
    matches = [other for other in names if other.strip().casefold() == name.strip().casefold()]
    if name in names:
        return name
    if len(matches) == 1:
        return matches[0]
    shown = names if len(names) <= 20 else [*names[:12], "...", *names[-5:]]
    raise ValueError(f"{role}: expected one column named {name!r} among {', '.join(shown)}")


def parse(name: str, cells: np.ndarray, categorical: bool = False) -> Column:
    """Numbers if all the cells are numbers or missing, or else categories in order of appearance.

    A column that is mostly like numbers but is not numeric is refused, unless `categorical`.
    """
    if cells.ndim != 1:
        raise ValueError(f"column {name!r}: expected one value a row, got shape {cells.shape}")
    if cells.dtype.kind in "biuf" and not categorical:
        return Column(name, np.ma.filled(cells.astype(np.float64), np.nan))
    column = _categories(name, cells)
    if categorical:
        return column
    texts = column.categories or []
    numbers = [read_number(text) for text in texts]
    if None not in numbers:
        return Column(name, np.array(numbers, dtype=np.float64)[column.values])
    word = np.array([number is None for number in numbers])[column.values]
    absent = np.array([text.casefold() in MISSING for text in texts])[column.values]
    alike = np.array([bool(NUMBER_LIKE.fullmatch(text)) for text in texts])[column.values]
    if 2 * ((alike | ~word) & ~absent).sum() > (~absent).sum():
        advice = "; write plain numbers such as 1234.5, or list the column as categorical"
        column.refuse(word, "a number like the rest", advice)
    return column


def refuse_respellings(column: Column, remedy: str = "list the column as categorical") -> None:
    """Refuse a "Yes" or a "yes." among "yes", where each text is to be an action of its own."""
    spellings: dict[str, str] = {}
    for index, text in enumerate(column.categories or ()):
        loose = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if len(loose) > 1 and (first := spellings.setdefault(loose, text)) != text:
            advice = f"; if they do differ, {remedy}"
            column.refuse(column.values == index, f"the one spelling {first!r}", advice)


def _categories(name: str, cells: np.ndarray) -> Column:
    index: dict[str, int] = {}
    codes = [index.setdefault(_text(cell), len(index)) for cell in cells.tolist()]
    return Column(name, np.array(codes, dtype=np.int64), list(index))


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    text = str(cell)
    return "" if text in ("None", "nan", "<NA>", "NaT") else text.removesuffix(".0")


def read_number(text: str) -> float | None:
    """The number that a text spells: NaN for a missing one, and None for a word."""
    if text.casefold() in MISSING:
        return np.nan
    try:
        return None if "_" in text else float(text)  # Python would read "3_1" as 31
    except ValueError:
        return None
