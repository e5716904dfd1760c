"""Find the table in the head of delimited text: its separator and its header.

DuckDB's sniffer cannot. It splits "1,5;2,5" at the commas, takes a title that is padded with
separators for the header, and skips every row above one that has a cell too many.
"""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torchcb.data.columns import is_number, read_number
from torchcb.data.text import opened

#: Where two fit equally well the first wins, since commas are also decimal marks.
SEPARATORS = "\t;|,"
#: The layout is judged by this many lines, and about this many characters more.
HEAD_LINES, HEAD_CHARACTERS = 50, 2**17

#: The number of a row's first line, and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """What the head of a file shows.

    Attributes:
        separator: The character between cells.
        line: The header's line, counted from 1. Above it are titles and blank lines.
        names: The columns' names. One that has none is called as in "column0".
        sample: Each column's different texts in the first rows.
    """

    separator: str
    line: int
    names: list[str]
    sample: dict[str, set[str]]

    @classmethod
    def of(cls, path: Path, encoding: str) -> "Layout":
        """The layout that the head of a file shows."""
        with opened(path, encoding) as file:
            head = [*islice(file, HEAD_LINES), *file.readlines(HEAD_CHARACTERS)]
        if not "".join(head).strip(f" \n{SEPARATORS}"):
            raise ValueError(f"{path}: it is empty")
        separator = max(SEPARATORS, key=lambda each: _usual_width(head[:HEAD_LINES], each)[1])
        width, _ = _usual_width(head[:HEAD_LINES], separator)
        if not width:
            raise ValueError(
                f"{path}: expected columns split by commas, semicolons, tabs or bars, "
                f"got the one column {head[0].strip()!r:.50}"
            )
        rows = list(_rows(head, separator))
        line, header = _header(rows, width)
        names = [name.strip() or f"column{index}" for index, name in enumerate(header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{path}: {count} columns are named {name!r}, in line {line}")
        below = [cells for at, cells in rows if at > line and len(cells) >= len(names)]
        sample = {name: {cells[i].strip() for cells in below} for i, name in enumerate(names)}
        at, after = next((row for row in rows if row[0] > line), (0, []))
        if len(names) < width and _filled(after[len(names) :]):
            raise ValueError(
                f"{path}: line {at}, {separator.join(after)!r:.50}, has {len(after)} cells where "
                f"the header in line {line} has {len(names)}; if line {line} is a title, delete it"
            )
        return cls(separator, line, names, sample)


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    with suppress(csv.Error):  # an unclosed quote made a huge cell, which DuckDB will name
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1


def _header(rows: list[Row], width: int) -> Row:
    """The first row that fills more than half as many cells as the fullest.

    That is a title if it stops short, and the first row that does not has words above numbers.
    """
    fullest = max((cells for _, cells in rows if len(cells) == width), key=_filled)
    rows = [row for row in rows if 2 * _filled(row[1]) > _filled(fullest)]
    last = max(place for place, cell in enumerate(fullest) if cell.strip())
    whole = next(place for place, (_, cells) in enumerate(rows) if _filled(cells[last:]))
    words = all(read_number(cell) is None for cell in rows[whole][1] if cell.strip())
    below = (cell.replace(",", ".") for _, cells in rows[whole + 1 :] for cell in cells)
    return rows[whole if whole and words and any(map(is_number, below)) else 0]


def _usual_width(lines: list[str], separator: str) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in _rows(lines, separator))
    del widths[1]
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
