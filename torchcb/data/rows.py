"""The rows of a spreadsheet that are not data: blank ones, totals, and a second header."""

import re
from pathlib import Path

import numpy as np

TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt\w*|итого|合计|总计|合計)\W*", re.I
)
#: With fewer terms than this, a cell may be the sum of its column by chance.
FEW_TERMS = 5


def without_blank_rows(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Spreadsheets save an empty row as a row of separators."""
    if not all(map(np.ma.is_masked, columns.values())):
        return columns
    blank = np.logical_and.reduce([np.ma.getmaskarray(cells) for cells in columns.values()])
    return {name: cells[~blank] for name, cells in columns.items()}


def refuse_totals(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Refuse a first or last row that alone says "Total", or that mostly sums the others."""
    texts = [cells for cells in columns.values() if cells.dtype == object]
    numbers = [np.ma.filled(cells, 0) for cells in columns.values() if cells.dtype != object]
    for row in (len(next(iter(columns.values()))) - 1, 0):
        named = any(
            TOTAL.fullmatch(str(cells[row])) and (cells == cells[row]).sum() == 1 for cells in texts
        )
        sums = [_is_sum(cells, row) for cells in numbers if cells[row]]
        if named or 2 * sum(sums) > len(sums):
            raise ValueError(
                f"{path}: row {row + 1} looks like the totals of the other rows; delete it, "
                "or if it is data, move it among them"
            )


def refuse_second_header(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Files that were joined end to end have one, which would pass for a row of categories."""
    if all(cells.dtype == object for cells in columns.values()):
        same = [np.ma.filled(cells == name, True) for name, cells in columns.items()]
        if (rows := np.logical_and.reduce(same)).any() and len(columns) > 1:
            raise ValueError(f"{path}: row {rows.argmax() + 1} repeats the header; delete it")


def _is_sum(numbers: np.ndarray, row: int) -> bool:
    cell = numbers[row]
    return bool(
        abs(np.nansum(numbers) / cell - 2) < 0.001  # the cells may be rounded
        and np.count_nonzero(abs(numbers) >= abs(cell)) == 1
        and np.count_nonzero(numbers) > FEW_TERMS
    )
