"""Read a table, from a file or from OpenML, as one array for each column."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

# Left to itself, DuckDB skips rows that look like a title or a comment, without a word.
CSV: dict[str, Any] = {
    "skiprows": 0,
    "comment": "",
    "quotechar": '"',
    "escapechar": '"',
    "sample_size": -1,
    "hive_partitioning": False,
}
JSON: dict[str, Any] = {
    "format": "newline_delimited",
    "records": "true",
    "sample_size": -1,
    "hive_partitioning": False,
}
CAUSES = {
    "not utf-8": "it is not UTF-8 text; save it as CSV in UTF-8, or as Parquet",
    "Malformed JSON": "a line is not one whole JSON object, as JSON Lines requires",
    "Sniffed: false": "it is empty",
    "parsing dialect": "its lines do not fit one header; look for a title or blank lines "
    "above the header, a line of spaces, an unclosed quote, or mixed line endings; "
    "save a workbook or UTF-16 text as CSV in UTF-8",
}


def read_file(
    path: str | PathLike[str], choose: Callable[[list[str]], list[str]] | None = None
) -> dict[str, np.ndarray]:
    """The columns of Parquet, JSON Lines, or delimited text with a header. Text may be gzipped.

    `choose` picks from the columns' names. The others never reach memory.
    """
    path = Path(path).expanduser()
    with _opened(path, auto_type_candidates=["BIGINT", "DOUBLE", "VARCHAR"]) as table:
        if choose is not None:
            table = table.project(", ".join(map(_quoted, choose(table.columns))))
        columns: dict[str, Any] = table.fetchnumpy()
    if not len(next(iter(columns.values()))):
        raise ValueError(f"{path}: it has a header, but no rows")
    return columns


def read_names(path: str | PathLike[str]) -> list[str]:
    """The names of the columns that `read_file` would give."""
    with _opened(Path(path).expanduser(), all_varchar=True) as table:
        return table.columns


@contextmanager
def _opened(path: Path, **typing: Any) -> Iterator[Any]:
    """The file as a DuckDB relation, whose errors become ValueErrors."""
    import duckdb

    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    if not path.stat().st_size:
        raise ValueError(f"{path}: it is empty")
    literal, name = glob.escape(str(path.absolute())), path.name.lower().removesuffix(".gz")
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            if name.endswith((".parquet", ".pq")):
                yield database.read_parquet(literal, hive_partitioning=False)
            elif name.endswith((".jsonl", ".ndjson", ".json")):
                yield _unquote_mixed(database.read_json(literal, **JSON))
            else:
                table = database.read_csv(literal, header=True, **typing, **CSV)
                names = table.columns
                if any(f"{name}_1" in names for name in names):  # DuckDB's name for a repeat
                    raw = database.read_csv(literal, header=False, all_varchar=True, **CSV)
                    _refuse_repeated_names(path, raw.limit(1).fetchall()[0])
                if len(names) == 1 and len(lines := table.limit(2**20).fetchnumpy()[names[0]]):
                    _refuse_ragged_rows(path, (names[0], np.asanyarray(lines)))
                yield table
    except duckdb.Error as error:
        known = (cause for sign, cause in CAUSES.items() if sign in str(error))
        cause = next(known, "; ".join(str(error).splitlines()[:3]))
        raise ValueError(f"{path}: {cause}") from error


def read_openml(data_id: int) -> tuple[dict[str, np.ndarray], list[str], list[str]]:
    """An OpenML data set's columns, the names of its default targets, and of its categories."""
    from sklearn.datasets import fetch_openml

    try:
        found = fetch_openml(data_id=data_id, as_frame=False, parser="liac-arff")
    except OSError as error:
        raise OSError(f"OpenML data set {data_id} could not be fetched: {error}") from error
    data = found.data.toarray() if hasattr(found.data, "toarray") else found.data
    columns = dict(zip(found.feature_names, data.T, strict=True))
    for name, values in found.categories.items():
        if name in columns:
            columns[name] = np.array([*values, ""])[
                np.nan_to_num(columns[name], nan=-1).astype(int)
            ]
    if found.target is not None:
        targets = found.target.reshape(len(data), -1).T
        columns |= dict(zip(found.target_names, targets, strict=True))
    return columns, found.target_names, list(found.categories)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _unquote_mixed(table: Any) -> Any:
    """DuckDB leaves a key that holds both numbers and texts as JSON, with its quotes."""
    kinds = zip(map(_quoted, table.columns), map(str, table.types), strict=True)
    cells = (f"{name} ->> '$' AS {name}" if kind == "JSON" else name for name, kind in kinds)
    return table.project(", ".join(cells))


def _refuse_repeated_names(path: Path, header: tuple[str | None, ...]) -> None:
    for name, count in Counter(name.strip() for name in header if name).items():
        if count > 1:
            raise ValueError(f"{path}: {count} columns are named {name!r}")


def _refuse_ragged_rows(path: Path, column: tuple[str, np.ndarray]) -> None:
    """DuckDB reads whole lines as one column when no separator splits them all alike."""
    lines = [column[0], *(str(line or "") for line in column[1].tolist())]
    cells = [len(re.split("[,;\t|]", line)) for line in lines]
    usual = Counter(cells).most_common(1)[0][0]
    for number, (line, count) in enumerate(zip(lines, cells, strict=True), 1):
        if line and count != usual:
            advice = "; remove any title above the header" if number == 1 else ""
            raise ValueError(
                f"{path}: line {number}, {line!r:.50}, has {count} cells where most have "
                f"{usual}{advice}"
            )
    raise ValueError(
        f"{path}: expected columns split by commas, semicolons, tabs or bars, "
        f"got the one column {column[0]!r:.50}"
    )
