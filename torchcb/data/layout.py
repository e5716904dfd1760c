"""Find the table in delimited text: its separator, its header and its rows."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from torchcb.data.columns import counted, is_number, read_number
from torchcb.data.database import is_gzipped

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
    def of(cls, path: Path) -> "Layout":
        """The layout that the head of a file shows."""
        with _opened(path) as file:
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
        rows = list(_rows(head, separator, strict=False))  # the head may end inside a quote
        line, header = _header(rows, width)
        names = [name.strip() or f"column{index}" for index, name in enumerate(header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{path}: {count} columns are named {name!r}, in line {line}")
        below = [cells for at, cells in rows if at > line and len(cells) >= len(names)]
        sample = {name: {cells[i].strip() for cells in below} for i, name in enumerate(names)}
        layout = cls(separator, line, names, sample)
        after = next((row for row in rows if row[0] > line), None)
        if len(names) < width and after and _filled(after[1][len(names) :]):
            misfit = layout._misfit(*after)
            raise ValueError(f"{path}: {misfit}; if line {line} is a title, delete it")
        return layout

    def copy(self, path: Path, plain: Path) -> None:
        """Write the table alone: with no title, no blank rows and one kind of line end."""
        width = len(self.names)
        with _opened(path) as file, plain.open("w", encoding="utf-8", newline="") as copy:
            writer = csv.writer(copy, delimiter=self.separator)
            for line, cells in _rows(file, self.separator, self.line):
                if len(cells) < width or _filled(cells[width:]):
                    raise csv.Error(self._misfit(line, cells))
                writer.writerow(cells[:width])

    def _misfit(self, line: int, cells: list[str]) -> str:
        return (
            f"line {line}, {self.separator.join(cells)!r:.50}, has {counted(len(cells), 'cell')} "
            f"where the header in line {self.line} has {len(self.names)}"
        )


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if is_gzipped(path) else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: it is not UTF-8 text; save it as CSV in UTF-8") from error
    except (csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def _rows(
    lines: Iterable[str], separator: str, first: int = 1, strict: bool = True
) -> Iterator[Row]:
    """The rows from line `first` on, but for blank ones."""
    padding = re.compile(rf'" +(?=[{separator}\n])')  # which a strict reader would refuse
    lines = (padding.sub('"', line) for line in islice(lines, first - 1, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if strict:
            raise csv.Error(f"line {line} has a stray or unclosed quote ({error})") from error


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
    widths = Counter(len(cells) for _, cells in _rows(lines, separator, strict=False))
    del widths[1]
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
