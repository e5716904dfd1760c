"""What each action pays in a table: from its labels, or from its columns of rewards."""

import warnings
from typing import Any

import numpy as np

from torchcb.data import Column, as_columns, find, parse
from torchcb.data.columns import are_long, as_array, counted, is_named, refuse_formula_errors
from torchcb.data.encoding import side_by_side
from torchcb.data.groups import Groups
from torchcb.data.schema import as_numbers

MAX_ACTIONS = 10_000
#: Among classes of this many rows or more, one with a single row stands out.
COMMON_CLASS = 20


def parse_labels(name: str, cells: np.ndarray, categorical: bool = False) -> Column:
    """Labels that float64 cannot tell apart are read as text: long ids, or 1.1 and 1.10."""
    column = parse(name, cells, categorical)
    long = are_long(column.values)
    if cells.dtype.kind == "f":
        column.refuse(long, "a label that float64 holds exactly", "; give long ids as text")
    if column.categories is not None or (cells.dtype.kind in "biuf" and not long.any()):
        return column
    texts = parse(name, cells, categorical=True)
    written = {text.removesuffix(".0") for text in texts.categories or ()}
    merged = not column.missing().any() and len(written) > len(np.unique(column.values))
    return texts if long.any() or merged else column


def classes(labels: Any) -> tuple[list[str], np.ndarray]:
    """The classes' names in sorted order, and each row's index into them."""
    column = labels if isinstance(labels, Column) else parse_labels("labels", as_array(labels))
    column.refuse(column.missing(), "a label")
    refuse_formula_errors(column)
    values = np.unique(column.values)
    if not 2 <= len(values) <= min(MAX_ACTIONS, max(100, len(column.values) // 2)):
        raise ValueError(
            f"column {column.name!r}: expected 2 to {MAX_ACTIONS:,} classes that recur, "
            f"got {len(values):,} in {counted(len(column.values), 'row')}"
        )
    if column.categories is None:
        names = [str(value).removesuffix(".0") for value in values.tolist()]
        return names, np.searchsorted(values, column.values).astype(np.int16)
    _warn_of_a_lone_label(column)
    ranks = np.argsort(np.argsort(column.categories)).astype(np.int16)
    return sorted(column.categories), ranks[column.values]


def _warn_of_a_lone_label(column: Column) -> None:
    """A typo looks just like a rare class, so neither is refused."""
    rows = np.bincount(column.values)
    lone, others = np.flatnonzero(rows == 1), rows[rows > 1]
    if len(lone) < len(others) and others.min() >= COMMON_CLASS:
        for index in lone.tolist():
            warnings.warn(
                f"column {column.name!r}: {(column.categories or [])[index]!r:.40} is the label of "
                f"row {(column.values == index).argmax() + 1} alone, and becomes an action; "
                "mend it if it is a mistake",
                stacklevel=1,
            )


def reordered(answers: np.ndarray, names: list[str], order: list[str]) -> np.ndarray:
    """Classes, or columns of rewards, for actions that stand in another order."""
    if set(names) - set(order) or (answers.ndim == 2 and len(names) != len(order)):
        raise ValueError(f"schema: expected the actions {order!r:.80}, got {names!r:.80}")
    places = {name: place for place, name in enumerate(order)}
    moved = np.array([places[name] for name in names], np.int32)
    return answers[:, moved.argsort()] if answers.ndim == 2 else moved.astype(np.int16)[answers]


def amounts(labels: Any) -> np.ndarray:
    """(n, 1) labels that are numbers, and not all the same."""
    column = labels if isinstance(labels, Column) else parse("labels", as_array(labels))
    cells = (
        column.values if column.categories is None else np.array(column.categories)[column.values]
    )
    values = as_numbers(column.name, cells)
    if not len(values) or values.min() == values.max():
        raise ValueError(f"column {column.name!r}: expected numbers that differ, for continuous")
    return values[:, None]


def payoffs(rewards: Any) -> tuple[list[str], np.ndarray]:
    """The actions' names, and the (n, K) rewards."""
    columns = [parse(name, cells) for name, cells in as_columns(rewards, "rewards").items()]
    if len(columns) < 2 or not len(columns[0].values):
        raise ValueError(f"rewards: expected rows with 2 or more columns, got {len(columns)}")
    for column in columns:
        column.refuse(~np.isfinite(column.values) | (column.categories is not None), "a reward")
    paid = [column.values for column in columns]
    return [column.name for column in columns], side_by_side("rewards", paid, len(paid[0]))


def requests(
    table: Any, group: str, rewards: Any
) -> tuple[dict[str, np.ndarray], Groups, np.ndarray]:
    """For a row for each candidate: the other columns, the requests, and each row's reward."""
    columns = as_columns(table)
    if isinstance(rewards, str):
        rewards = {(name := find(rewards, columns, "rewards")): columns[name]}
    elif rewards is not None and not is_named(rewards):
        rewards = {str(getattr(rewards, "name", "rewards")): rewards}
    if len(paid := {} if rewards is None else as_columns(rewards)) != 1:
        raise ValueError(f"rewards: with group, expected one column (--rewards), got {len(paid)}")
    ((name, cells),), group = paid.items(), find(group, columns, "group")
    if len(cells) != (rows := len(columns[group])):
        raise ValueError(f"rewards: expected {counted(rows, 'row')}, got {len(cells)}")
    others = {key: column for key, column in columns.items() if key not in (name, group)}
    return others, Groups.of(group, columns[group]), as_numbers(name, cells)
