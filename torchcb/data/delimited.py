"""Read the cells of delimited text, as numbers where a whole column is plainly numbers.

DuckDB parses every row, and reports the lines that do not fit.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from torchcb.data.columns import counted, read_number
from torchcb.data.database import connected, fetch, is_gzipped, literal
from torchcb.data.layout import Layout
from torchcb.data.text import UTF8, is_utf8, opened

#: A number with the decimal mark {0}; and one in which {0} may as well set off thousands.
DECIMAL = r"\s*([-+]?\d*)[{0}](\d+(?:[eE][-+]?\d+)?)\s*"
GROUPED = r"\s*[-+]?[1-9]\d?\d?[{0}]\d\d\d\s*"
#: Where commas split the cells, "1,2" may be a list. One with a leading zero, as in "1,05", is not.
NO_LIST = r"[-+]?\d*,0\d+(?:[eE][-+]?\d+)?"
#: A cell as a number, or as infinity if it is a word, a code like 007, or like 3_1.
NUMBER = """CASE WHEN cell >= '00' AND cell < '0:' OR contains(cell, '_') THEN 'inf'::DOUBLE
    ELSE coalesce(try_cast(cell AS DOUBLE), if(trim(cell) <> '', 'inf'::DOUBLE, NULL)) END"""
#: A code as a number, or as infinity if the number would not give its text back, as for 1.10.
CODE = r"""CASE WHEN regexp_full_match(cell, ' *(0|-?[1-9]\d*)(\.0)? *')
    THEN try_cast(cell AS DOUBLE) WHEN trim(cell) <> '' THEN 'inf'::DOUBLE END"""
#: Programs write the code 1 as 1.0 if its column has gaps or fractions.
WHOLE = r"regexp_replace(cell, '^(-?\d+)\.0$', '\1')"
TEXT = "nullif(trim(cell), '')"
CHECK_POINT = f"""if(regexp_full_match(cell, '{GROUPED.format(".")}'), error('the point in ' || cell
    || ' may set off decimals or thousands; save the file without thousands separators, or with '
    || 'commas between its cells'), cell)"""
COMMA_TO_POINT = rf"regexp_replace(cell, '^{DECIMAL.format(',')}$', '\1.\2')"
#: The first line that DuckDB left out, unless it has only spaces and separators; and how many
#: cells it has too many, from the entry that there is for each missing or extra one.
MISFIT = r"""SELECT line, any_value(csv_line), max(error_type),
    count_if(error_type = 'TOO MANY COLUMNS') - count_if(error_type = 'MISSING COLUMNS')
    FROM reject_errors WHERE regexp_matches(csv_line, '[^\s\pZ{0}]')
    GROUP BY scan_id, line ORDER BY line LIMIT 1"""


class _Misfit(ValueError):
    """A line is no row of the table."""


def read_delimited(
    path: Path, encoding: str, layout: Layout, names: Sequence[str], codes: Collection[str]
) -> list[np.ndarray]:
    """The columns with these names, of which `codes` keep their spelling.

    DuckDB reads a copy of what it would misread in place: a title, since its `skip` loses rows
    below one with quotes; another encoding; and mixed line ends or several spaces before a quote,
    which show only as it reads.
    """
    import duckdb

    if layout.line == 1 and is_utf8(encoding):
        with connected(path) as database, suppress(duckdb.InvalidInputException, _Misfit):
            return _read(database, path, layout, names, codes)
    padded = re.compile(rf'(?<![^{layout.separator}]) *("(?:[^"]|"")*"?)')  # a whole quoted cell
    with TemporaryDirectory() as folder, connected(path) as database:
        copy = Path(folder, path.stem + ".csv")
        with opened(path, encoding) as text, copy.open("w", encoding=UTF8, newline="") as file:
            lines = islice(text, layout.line - 1, None)
            file.writelines(padded.sub(r"\1", line) if '  "' in line else line for line in lines)
        try:
            return _read(database, copy, layout, names, codes)
        except _Misfit as error:
            raise ValueError(f"{path}: {error}") from None


def _read(
    database: Any, path: Path, layout: Layout, names: Sequence[str], codes: Collection[str]
) -> list[np.ndarray]:
    keys = {name: f"c{place}" for place, name in enumerate(layout.names)}
    table = database.read_csv(
        literal(path),
        auto_detect=False,
        header=True,
        columns=dict.fromkeys(keys.values(), "VARCHAR"),
        sep=layout.separator,
        quotechar='"',
        escapechar='"',
        compression="gzip" if is_gzipped(path) else "none",
        hive_partitioning=False,
        store_rejects=True,
    )

    def read(*groups: tuple[list[str], list[str]]) -> dict[str, np.ndarray]:
        """Take each group of columns through its steps. As one list, since DuckDB would take
        seconds to plan an expression for each of a thousand columns."""
        lists: list[str] = []
        entries: dict[str, str] = {}
        for group, steps in (pair for pair in groups if pair[0]):
            cells = f"[{', '.join(keys[name] for name in group)}]"
            for step in steps:
                cells = f"list_transform({cells}, lambda cell: {step})"
            entries |= {name: f"l{len(lists)}[{i}]" for i, name in enumerate(group, 1)}
            lists.append(f"{cells} AS l{len(lists)}")
        chosen = table.project(", ".join(lists)).project(", ".join(entries.values()))
        return dict(zip(entries, fetch(chosen, path), strict=True))

    numeric = [name for name in names if _mostly_numbers(layout.sample[name])]
    texts = list(set(names).difference(numeric))
    numbers = {text for name in numeric for text in layout.sample[name]}
    pointed = _to_decimal_points(numbers, layout.separator)
    plain, coded = _apart(numeric, codes)
    found = read((plain, [*pointed, NUMBER]), (coded, [*pointed, CODE]), (texts, [TEXT]))
    _refuse_misfits(database, layout)
    # From 2**53 on, float64 cannot tell ids apart.
    if odd := [name for name in numeric if (abs(np.ma.filled(found[name], 0)) >= 2**53).any()]:
        plain, coded = _apart(odd, codes)
        found |= read((plain, [*pointed, TEXT]), (coded, [*pointed, TEXT, WHOLE]))
    return [found[name] for name in names]


def _refuse_misfits(database: Any, layout: Layout) -> None:
    for place, text, kind, extra in database.sql(MISFIT.format(layout.separator)).fetchall():
        text, width = text.strip("\r\n"), len(layout.names)
        line = f"line {place + layout.line - 1}"
        if kind == "UNQUOTED VALUE":
            raise _Misfit(f"{line} has a stray or unclosed quote: {text!r:.50}")
        if not extra:
            raise _Misfit(f"{line}, {text!r:.50}, cannot be read: {kind.lower()}")
        raise _Misfit(
            f"{line}, {text!r:.50}, has {counted(width + extra, 'cell')} "
            f"where the header in line {layout.line} has {width:,}"
        )


def _apart(names: list[str], codes: Collection[str]) -> tuple[list[str], list[str]]:
    return [name for name in names if name not in codes], [name for name in names if name in codes]


def _mostly_numbers(texts: set[str]) -> bool:
    """Not if there is a "1,2,3", beside which a "1,2" must stay as it is."""
    words = [text for text in texts if read_number(text.replace(",", ".")) is None]
    return 2 * len(words) <= len(texts) and all(word.count(",") < 2 for word in words)


def _to_decimal_points(texts: set[str], separator: str) -> list[str]:
    """The steps that leave a cell with a decimal point, in a file that has these numbers.

    A file has one decimal mark, which 1,5 proves and 1,500 does not. Unproven, it is the point,
    but not for certain among semicolons, which go with decimal commas.
    """
    if separator == "," and not any(re.fullmatch(NO_LIST, text) for text in texts):
        return []
    for mark, steps in ((".", []), (",", [CHECK_POINT, COMMA_TO_POINT])):
        decimal, grouped = re.compile(DECIMAL.format(mark)), re.compile(GROUPED.format(mark))
        if any(decimal.fullmatch(text) and not grouped.fullmatch(text) for text in texts):
            return steps
    return [CHECK_POINT] if separator == ";" else []
