"""Read a table, from a file or from OpenML, as one array for each column."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchcb.data.columns import among
from torchcb.data.database import connected, fetch, is_gzipped, is_parquet, literal
from torchcb.data.delimited import read_delimited
from torchcb.data.layout import Layout
from torchcb.data.rows import refuse_misplaced_header, refuse_totals, without_blank_rows
from torchcb.data.text import UTF8, check_gzip, without_lone_surrogates

JSON: dict[str, Any] = {
    "format": "newline_delimited",
    "records": "true",
    "sample_size": -1,  # a key may first appear in the last line
    "map_inference_threshold": -1,  # or else 200 keys become one column
    "date_format": "iso",  # or else it guesses whether 01-02-2024 is in January
    "timestamp_format": "iso",
    "hive_partitioning": False,
}
#: Ids in JSON that would lose their letter case, or their last digits.
AS_WRITTEN = {"UUID": "VARCHAR", "UUID[]": "VARCHAR[]", "HUGEINT": "VARCHAR"}


def read_file(
    path: str | PathLike[str],
    choose: Callable[[list[str]], list[str]] = list,
    codes: Iterable[str] = (),
    encoding: str = UTF8,
) -> dict[str, np.ndarray]:
    """The columns of Parquet, JSON Lines, or delimited text with a header. Text may be gzipped.

    `choose` picks from the columns' names. The others never reach memory. In the columns that
    `codes` names, numbers stand for things, so 1.10 stays apart from 1.1. `encoding` is that of
    delimited text, since the other forms have their own.
    """
    if is_gzipped(path := existing(path)):
        check_gzip(path)
    with _typed_table(path) as table:
        if table is None:
            names = choose((layout := Layout.of(path, encoding)).names)
            cells = read_delimited(path, encoding, layout, names, among(codes, names))
        else:
            names = choose(table.columns)
            cells = fetch(_chosen(table, names), path)
    columns = without_blank_rows(dict(zip(names, cells, strict=True)))
    if not len(columns[names[0]]):
        raise ValueError(f"{path}: it has a header, but no rows")
    if table is None:
        refuse_misplaced_header(path, columns)
    refuse_totals(path, columns.values())
    return columns


def read_names(path: str | PathLike[str], encoding: str = UTF8) -> list[str]:
    """The names of the columns that `read_file` would give."""
    with _typed_table(path := existing(path)) as table:
        return Layout.of(path, encoding).names if table is None else table.columns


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


def existing(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    if not path.stat().st_size:
        raise ValueError(f"{path}: it is empty")
    return path


@contextmanager
def _typed_table(path: Path) -> Iterator[Any]:
    """A DuckDB relation over Parquet or JSON Lines; None for any other file."""
    import duckdb

    with ExitStack() as copies, connected(path) as database:
        table = None
        if is_parquet(path):
            table = database.read_parquet(literal(path), hive_partitioning=False)
        elif path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
            try:
                table = _json_table(database, path)
            except duckdb.InvalidInputException:
                table = _json_table(database, copies.enter_context(without_lone_surrogates(path)))
        yield table


def _json_table(database: Any, path: Path) -> Any:
    compression = "gzip" if is_gzipped(path) else "uncompressed"
    read = partial(database.read_json, literal(path), compression=compression, **JSON)
    found = read()  # every use of this one would go through the whole file for its types
    return read(columns={name: AS_WRITTEN.get(kind, kind) for name, kind in _kinds(found).items()})


def _kinds(table: Any) -> dict[str, str]:
    return dict(zip(table.columns, map(str, table.types), strict=True))


def _chosen(table: Any, names: list[str]) -> Any:
    """Only these columns. Naming thousands would take longer than reading them."""
    kinds = _kinds(table)
    if names == list(kinds) and "JSON" not in kinds.values():
        return table
    return table.project(", ".join(_cell(name, kinds[name]) for name in names))


def _cell(name: str, kind: str) -> str:
    """SQL for a column. DuckDB leaves a key with both numbers and texts as JSON, in its quotes."""
    quoted = '"' + name.replace('"', '""') + '"'
    return f"{quoted} ->> '$' AS {quoted}" if kind == "JSON" else quoted
