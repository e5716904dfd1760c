"""Decide how each of a table's columns is encoded."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcb.core.memory import check_memory
from torchcb.data.columns import (
    Column,
    as_list,
    find_all,
    parse,
    read_numbers,
    refuse_near_numbers,
    refuse_respellings,
    refuse_rounded_ids,
)
from torchcb.data.indices import all_differ, is_named_id, numbers_the_rows
from torchcb.data.kinds import (
    FEW_CATEGORIES,
    check_kinds,
    count_recurring,
    date_kind,
    has_words,
    holds_lists,
    is_too_varied,
    text_kind,
)
from torchcb.data.schema import as_numbers

#: What programs write for a missing number, in a column that has no negative ones.
SENTINELS = (-999, -9999, -99999)


@dataclass(eq=False)
class Parsed:
    """A table's features: `columns` of numbers and categories, and the `kinds` of the others.

    Attributes:
        fixed: The columns whose kind the user gave.
    """

    cells: Mapping[str, np.ndarray]
    rows: int
    columns: list[Column] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    fixed: Collection[str] = ()

    def __bool__(self) -> bool:
        return bool(self.columns or self.kinds)

    def with_tokens(self) -> tuple[list[Column], dict[str, str]]:
        """The columns and the kinds once there are tokens, which stand for every column.

        Whole numbers that recur are then ids too, and only a few categories are one-hot encoded.
        """
        columns, kinds = [], dict(self.kinds)
        for column in self.columns:
            name, free = column.name, column.name not in self.fixed
            if column.categories is not None:
                kinds[name] = text_kind(column) if free else "id"
            elif free and count_recurring(column):
                kinds[name] = "id"
            few = len(column.categories or ()) <= FEW_CATEGORIES
            if not free or (few and kinds.get(name) != "list"):  # a list may come as a real one
                columns.append(column)
        return columns, kinds


def parse_features(
    columns: Mapping[str, np.ndarray],
    categorical: Sequence[str],
    keep: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    rows: int = 0,
) -> Parsed:
    """Parse each column. An empty one is left out, and so is an index or id that `keep` lacks."""
    given = dict.fromkeys(find_all(categorical, columns, "categorical"), "category")
    given |= (kinds := check_kinds(kinds, list(columns)))
    kept = {*find_all(keep, columns, "keep"), *kinds}
    parsed = Parsed(columns, max(map(len, columns.values()), default=rows), fixed=given)
    for name, cells in columns.items():
        # Beside a column1, a column0 is the first feature of a table that had no header.
        headless = name == "column0" and "column1" in columns
        feature = _feature(name, cells, given.get(name), name in kept, headless)
        if isinstance(feature, Column):
            parsed.columns.append(feature)
        elif feature:
            if feature == "id":
                refuse_rounded_ids(name, cells)
            parsed.kinds[name] = feature
    return parsed


def _feature(
    name: str, cells: np.ndarray, kind: str | None, kept: bool, headless: bool
) -> Column | str | None:
    """A column of numbers or of categories; the kind of its tokens; or None to leave it out."""
    if kind == "number":
        return Column(name, as_numbers(name, cells, required=False))
    if kind == "date":
        return date_kind(parse(name, cells, categorical=True)) or kind
    if kind not in (None, "category"):
        return kind
    if holds_lists(cells):
        return "list"
    numbers = read_numbers(cells)
    is_id = not kept and is_named_id(name, numbers)
    if numbers is None or kind:
        column = parse(name, cells, categorical=True)
    else:
        column = Column(name, numbers, cells=cells)
    if column.missing().all():
        return None
    if is_id:
        ids = parse(name, cells, categorical=cells.dtype.kind != "f")  # too long for float64
        if all_differ(ids):
            return None
        # Two numbers, as in a 0/1 has_id, say no more than two categories would.
        if column.categories is None and len(np.unique(ids.values[~column.missing()])) > 2:
            return "id"
    if column.categories is not None and not kind:
        if dates := date_kind(column):
            return dates
        if not (is_id and is_too_varied(column)) and text_kind(column) != "list":
            refuse_near_numbers(column)
    if not kept and numbers_the_rows(column, headless):
        return None
    if is_too_varied(column):
        if kind:
            return "id"
        if (found := text_kind(column)) != "id" or not all_differ(column):
            return found
        return "text" if has_words(column) else "id" if kept else None
    _warn_of_a_sentinel(column)
    if not kind:
        refuse_respellings(column)
    return column


def coded(options: Mapping[str, Any]) -> list[str]:
    """The columns that a table's or a log's options make categories."""
    schema = options.get("schema")
    kinds = check_kinds(options.get("kinds"), None)
    named = [name for name, kind in kinds.items() if kind != "number"]
    for known in filter(None, (schema, schema and schema.candidates)):
        named += (name for name in known.columns if name not in known.numbers)
    return [*as_list(options.get("categorical", ())), *named]


def side_by_side(role: str, columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """(rows, p) float64 of p columns, if that fits in memory."""
    request = f"{rows:,} rows of {len(columns):,} columns"
    check_memory(role, request, 8 * rows * len(columns), "drop columns, or use a part of the rows")
    return np.stack(columns, axis=1) if columns else np.empty((rows, 0))


def _warn_of_a_sentinel(column: Column) -> None:
    """It may be a true value, so it is not refused."""
    values = column.values
    if column.categories is not None or (low := np.fmin.reduce(values)) not in SENTINELS:
        return
    if (values[values < 0] == low).all() and (values >= 0).any():
        warnings.warn(
            f"column {column.name!r}: {low:.0f}, first in row {(values == low).argmax() + 1}, "
            "is its only negative number; if it stands for a gap, leave those cells empty",
            stacklevel=1,
        )
