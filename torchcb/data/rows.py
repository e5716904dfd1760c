"""The rows of a spreadsheet that are not data: blank ones, totals, and a header out of place."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from torchcb.data.columns import is_number

SUM = r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt\w*|итого|合计|总计|合計)"
MEAN = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|gemiddelde|среднее|平均"
TOTAL = re.compile(rf"{SUM}\W*", re.I)
#: Either word, alone or beside the name of a group, as in "North Total".
SUMMARY = re.compile(rf"\b({SUM}|(?P<mean>{MEAN}))\b", re.I)
#: The search for those is slow, so it is only run on a column that holds one of these.
STEMS = ("tota", "sum", "gesamt", "итого", "合计", "总计", "合計", *MEAN.split("|"))
#: This many rows of such a name are tested, on this many columns.
TESTED = 20
#: With fewer rows than this, a first row may well have texts that no other has.
FEW_ROWS = 20
#: With fewer terms than this, a cell may be the sum of its column by chance.
FEW_TERMS = 5


def without_blank_rows(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Spreadsheets save an empty row as a row of separators."""
    if not all(map(np.ma.is_masked, columns.values())):
        return columns
    blank = np.logical_and.reduce([np.ma.getmaskarray(cells) for cells in columns.values()])
    return {name: cells[~blank] for name, cells in columns.items()}


def refuse_totals(source: Path | str, columns: Iterable[np.ndarray]) -> None:
    """Refuse a row that sums or averages others, by its name and its numbers.

    In the first or the last row, either a lone "Total" or the sums are enough.
    """
    flat = [cells for cells in columns if cells.ndim == 1]
    if len(sizes := set(map(len, flat))) != 1 or 0 in sizes:
        return  # whoever reads the columns says what is wrong with them
    texts = [_texts(cells) for cells in flat if cells.dtype.kind in "OU"]
    measured = [cells for cells in flat if cells.dtype.kind in "iuf"]
    numbers = [np.ma.filled(cells, 0) for cells in measured]
    for row in (sizes.pop() - 1, 0):
        named = any(TOTAL.fullmatch(cells[row]) and cells.count(cells[row]) == 1 for cells in texts)
        sums = [_is_sum(cells, row) for cells in numbers if 0 < abs(cells[row]) < np.inf]
        if named or 2 * sum(sums) > len(sums):
            raise ValueError(
                f"{source}: row {row + 1} looks like the totals of the other rows; delete it, "
                "or if it is data, move it among them"
            )
    for cells in texts if measured else ():
        if (found := _first_summary(cells, measured)) is not None:
            raise ValueError(
                f"{source}: row {found + 1}, {cells[found]!r:.40}, looks like the totals or "
                "averages of other rows; delete such rows, or if it is data, give it another name"
            )


def refuse_misplaced_header(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Refuse a header that would pass for a row of categories, and a row that passed for it."""
    texts = {name: cells for name, cells in columns.items() if cells.dtype == object}
    if len(texts) == len(columns) > 1:
        same = [np.ma.filled(cells == name, True) for name, cells in texts.items()]
        if (rows := np.logical_and.reduce(same)).any():
            raise ValueError(f"{path}: row {rows.argmax() + 1} repeats the header; delete it")
        if all(map(_only_the_first_is_alone, texts.values())):
            raise ValueError(
                f"{path}: row 1 looks like the header, since no text of it recurs; delete the "
                "title above it, or if it is data, move it among the other rows"
            )
    if (
        0 < len(texts) < len(columns)
        and all(is_number(name.replace(",", ".")) != (name in texts) for name in columns)
        and all(np.ma.filled(cells == name, False).any() for name, cells in texts.items())
    ):
        raise ValueError(f"{path}: its first line looks like data; add a header of names above it")


def _texts(cells: np.ndarray) -> list[str]:
    return [cell if isinstance(cell, str) else "" for cell in cells.tolist()]


def _only_the_first_is_alone(cells: np.ndarray) -> bool:
    first, *others = np.ma.filled(cells[:1000], "").tolist()
    if len(others) < FEW_ROWS or not first or len(set(others)) > len(others) / 5:
        return False
    return bool(np.ma.filled(cells == first, False).sum() == 1)


def _first_summary(texts: list[str], columns: list[np.ndarray]) -> int | None:
    """The first row that is named as a total or an average, if most such rows bear that out.

    Those of a category that is called "Total" or "Average" do not.
    """
    if not any(map("\n".join(texts).lower().__contains__, STEMS)):
        return None
    is_mean = {text: bool(match["mean"]) for text in set(texts) if (match := SUMMARY.search(text))}
    named = np.fromiter(map(is_mean.__contains__, texts), bool, len(texts))
    data = np.flatnonzero(~named)
    starts = np.flatnonzero(np.diff(data, prepend=-2) > 1)  # of each run of rows of data
    edges = np.concatenate([[0], starts, [len(data)] * 2])
    first = np.flatnonzero(named)[:TESTED].tolist()
    for mean in (False, True):
        rows, found = [row for row in first if is_mean[texts[row]] == mean], []
        for row in rows:
            run = np.searchsorted(data[starts], row)
            groups = [data[edges[run] : edges[run + 1]], data[edges[run + 1] : edges[run + 2]]]
            groups += [data] * (len(first) < TESTED)  # a common name is no grand total
            found += [row] * any(_summarises(row, group, columns, mean) for group in groups)
        if 2 * len(found) > len(rows):
            return found[0]
    return None


def _summarises(row: int, group: np.ndarray, columns: list[np.ndarray], mean: bool) -> bool:
    """Whether most of the row's numbers are the sums, or the means, of the group of rows."""
    votes, weight = [], 0
    for cells in columns[:TESTED]:
        cell, terms = float(np.ma.filled(cells[row], np.nan)), np.ma.compressed(cells[group])
        terms = terms[np.isfinite(terms)]
        if np.isnan(cell) or np.count_nonzero(terms) < 2 or (mean and not np.ptp(terms)):
            continue
        if mean:
            rounding = 0.5 * 0.1 ** len(np.format_float_positional(cell).partition(".")[2])
            slack = np.clip(rounding, 0.001 * terms.std(), 0.05 * terms.std())
            votes.append(abs(terms.mean() - cell) <= slack)
        else:
            votes.append(abs(terms.sum() - cell) <= 0.001 * abs(terms).sum())
        # One whole number is often the mean by chance, as 3 is among ratings.
        weight += votes[-1] * (1 if mean and cell.is_integer() else 2)
    return 2 * sum(votes) > len(votes) and weight >= 2


def _is_sum(numbers: np.ndarray, row: int) -> bool:
    cell = numbers[row]
    return bool(
        np.count_nonzero(abs(numbers[:1000]) >= abs(cell)) <= 1  # most columns end here
        and abs(np.nansum(numbers) / cell - 2) < 0.001  # the cells may be rounded
        and np.count_nonzero(abs(numbers) >= abs(cell)) == 1
        and np.count_nonzero(numbers) > FEW_TERMS
    )
