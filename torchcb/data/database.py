"""DuckDB, as the readers use it: it touches one file, and fetches only what fits in memory."""

import glob
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchcb.core.memory import check_memory, memory_limit

#: Left to itself, DuckDB downloads extensions and spills into the working directory.
SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
#: The most that a file is expected to grow by in memory, if it is plain text and if it is not.
TEXT_GROWTH, PACKED_GROWTH = 50, 100_000
NUMBERS = {"DOUBLE", "FLOAT", "BIGINT", "INTEGER", "SMALLINT", "TINYINT", "UTINYINT", "BOOLEAN"}


@contextmanager
def connected(path: Path) -> Iterator[Any]:
    """A connection, whose errors become ValueErrors about `path`."""
    import duckdb

    try:
        with duckdb.connect(config=SETTINGS) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        cause = str(error).splitlines()[0].partition("Error: ")[2]
        if cause.startswith("Malformed JSON"):  # the line that it names is not the right one
            cause = "a line is not one whole JSON object in plain UTF-8, as JSON Lines requires"
        raise ValueError(f"{path}: {cause:.400}") from error


def literal(path: Path) -> str:
    """The path as DuckDB must get it, not to take it for a pattern or an address."""
    return glob.escape(str(path.absolute()))


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def fetch(table: Any, path: Path) -> list[np.ndarray]:
    """The columns of a relation over `path`. Its rows are counted first, if they may not fit."""
    growth = PACKED_GROWTH if is_gzipped(path) or is_parquet(path) else TEXT_GROWTH
    if growth * path.stat().st_size > memory_limit():
        [(rows,)] = table.count("*").fetchall()
        check_memory(
            str(path),
            f"{rows:,} rows of {len(table.columns):,} columns",
            rows * _row_size(table),
            "drop columns, or use a part of the rows",
        )
    return list(table.fetchnumpy().values())


def _row_size(table: Any) -> float:
    """The mean bytes of the first rows. Numbers need no look, which is slow in a wide table."""
    others = [f"#{place}" for place, kind in enumerate(table.types, 1) if str(kind) not in NUMBERS]
    sample = table.project(", ".join(others)).limit(100).fetchnumpy() if others else {}
    return 8 * (len(table.columns) - len(others)) + sum(map(_cell_size, sample.values()))


def _cell_size(cells: np.ndarray) -> float:
    """The mean bytes of a cell, with the text or the list that it points to."""
    size: float = max(cells.itemsize, 8) * len(cells)  # numbers become float64
    for cell in cells.tolist() if cells.dtype == object else ():
        size += sys.getsizeof(cell)
        size += len(cell) * _cell_size(cell) if isinstance(cell, np.ndarray) else 0
    return size / max(len(cells), 1)
