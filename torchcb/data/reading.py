"""Read a table, from a file or from OpenML, as one array for each column."""

import glob
import re
from collections import Counter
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
CAUSES = {
    "not utf-8": "it is not UTF-8 text; save it as CSV in UTF-8, or as Parquet",
    "Sniffed: false": "it is empty",
    "parsing dialect": "its lines do not fit one header; look for a title or blank lines "
    "above the header, a line of spaces, an unclosed quote, or mixed line endings",
}


def read_file(path: str | PathLike[str]) -> dict[str, np.ndarray]:
    """The columns of a Parquet file, or of delimited text with a header row, gzipped or not."""
    import duckdb

    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    literal = glob.escape(str(path.absolute()))
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            if path.suffix.lower() in (".parquet", ".pq"):
                return database.read_parquet(literal, hive_partitioning=False).fetchnumpy()
            types = ["BIGINT", "DOUBLE", "VARCHAR"]
            table = database.read_csv(literal, header=True, auto_type_candidates=types, **CSV)
            columns: dict[str, Any] = table.fetchnumpy()
            if any(f"{name}_1" in columns for name in columns):  # DuckDB's name for a repeat
                raw = database.read_csv(literal, header=False, all_varchar=True, **CSV)
                _refuse_repeated_names(path, raw.limit(1).fetchall()[0])
    except duckdb.Error as error:
        known = (cause for sign, cause in CAUSES.items() if sign in str(error))
        cause = next(known, "; ".join(str(error).splitlines()[:3]))
        raise ValueError(f"{path}: {cause}") from error
    if not len(next(iter(columns.values()))):
        raise ValueError(f"{path}: it has a header, but no rows")
    if len(columns) == 1:
        _refuse_ragged_rows(path, *columns.items())
    return columns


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
