"""Find named columns in whatever form a caller gives rows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from torchcb.data.columns import any_nested, as_cells, as_columns, find_all, is_named

#: The cells that NumPy reads as `as_numbers` does, and much faster.
NUMBERS = {float, int, bool, type(None), np.float64, np.float32, np.int64}


def named_columns(
    rows: Any, names: list[str], lists: Collection[str] = ()
) -> tuple[int, list[Any]]:
    """The number of rows, and the named columns: as tuples if they came row by row.

    In the columns `lists`, a cell may be a list.
    """
    rows = _as_mapping(rows)
    if isinstance(rows, Mapping):
        rows = _needed(rows, names)
        rows = [rows] if _is_one_row(rows, names, lists) else rows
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


def _is_one_row(rows: Mapping[Any, Any], names: list[str], lists: Collection[str]) -> bool:
    """Where every column holds lists, an array or a list of lists is a whole column."""
    if not lists:
        return all(map(_is_cell, rows.values()))
    if others := [v for name, v in zip(names, rows.values(), strict=True) if name not in lists]:
        return all(map(_is_cell, others))
    return not any(
        any_nested(value) if isinstance(value, list | tuple) else not _is_cell(value)
        for value in rows.values()
    )


def _is_cell(value: Any) -> bool:
    return type(value) in NUMBERS or as_cells(value).ndim == 0


def _cells(row: Mapping[Any, Any], names: list[str], number: int) -> list[Any]:
    if not all(map(row.__contains__, names)):
        row = {str(key): cell for key, cell in row.items()}
        names = find_all(names, row, f"row {number}")
    return [row[name] for name in names]
