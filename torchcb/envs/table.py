"""A table of data, played as a bandit."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_finite, check_seed
from torchcb.core.files import digest
from torchcb.core.memory import check_memory
from torchcb.data import Column, Features, Schema, as_columns, find, parse, read_file, read_openml
from torchcb.data.columns import (
    as_array,
    as_list,
    counted,
    find_all,
    is_named,
    refuse_doubtful_actions,
    refuse_formula_errors,
)
from torchcb.data.encoding import coded, parse_features, side_by_side
from torchcb.data.rows import refuse_totals
from torchcb.data.text import UTF8
from torchcb.envs.base import Environment, Rounds

MAX_ACTIONS = 10_000
#: Among classes of this many rows or more, one with a single row stands out.
COMMON_CLASS = 20


class Table(Environment):
    """Plays a table's rows in a shuffled order. The agent sees only its own action's reward.

    Args:
        features: A data frame, a mapping of names to columns, or an array. Text is one-hot
            encoded, and missing numbers are filled in and flagged. An array of integers
            (tokens), or one with more than two axes (images), is played as it is.
        labels: (n,) classes, or the name of their column. There is an action for each, in sorted
            order; the right one pays 1.
        rewards: Instead of labels, the (n, K) reward of each action.
        categorical: The names of columns whose numbers stand for categories.
        standardize: Give each column of numbers mean 0 and deviation 1.
        passes: How many times each row is played, in a new order each time.
        seed: Fixes the order.
        schema: Encode columns and actions by name as this says, such as a trained `agent.schema`.
        keep: The names of columns that are features, though they look like an index or an id.

    Attributes:
        action_names: The label, or the column of rewards, that each action stands for.
        left_out: The columns that are no features, since they are empty or number the rows.
    """

    unsaved = ("action_names", "left_out", "schema", "_x", "_answers", "_shuffle")
    length: int

    def __init__(
        self,
        features: Any,
        labels: Any = None,
        rewards: Any = None,
        categorical: Sequence[str] = (),
        standardize: bool = True,
        passes: int = 1,
        seed: int = 0,
        schema: Schema | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if (labels is None) == (rewards is None):
            raise ValueError("labels: expected labels or rewards, and not both")
        if is_named(features):
            features, labels, categorical = _apart(features, labels, rewards, categorical)
        self.standardize, self.passes = standardize, check_count("passes", passes)
        self.seed = check_seed(seed)
        if rewards is None:
            self.action_names, self._answers = _classes(labels)
            bounds = (0.0, 1.0)
        else:
            self.action_names, self._answers = _payoffs(rewards)
            bounds = (self._answers.min().item(), self._answers.max().item())
        self._x: Features | np.ndarray
        if schema is None:
            self._x = _encode(features, categorical, keep, standardize)
        else:
            self._x = Features(schema, *schema.compact(features))
            self._answers = _reordered(self._answers, self.action_names, schema.actions)
            self.action_names = schema.actions
        if len(self._x) != len(self._answers):
            raise ValueError(
                f"features: expected {counted(len(self._answers), 'row')}, got {len(self._x)}"
            )
        self.spec = Spec(
            self._x.schema.size if isinstance(self._x, Features) else _shape(self._x),
            len(self.action_names),
            reward_range=bounds if bounds[0] < bounds[1] else None,
        )
        self.left_out: list[str] = []
        if isinstance(self._x, Features):
            self.schema = replace(self._x.schema, actions=self.action_names)
            if schema is None and is_named(features):
                used = set(self.schema.columns)
                self.left_out = [name for name in features if name not in used]
        self.length = len(self._x) * passes
        stored = (self._x.numbers, self._x.hot) if isinstance(self._x, Features) else (self._x,)
        self.checksum = digest(*stored, self._answers)
        self._shuffle: tuple[int, np.ndarray] | None = None

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        label: str | None = None,
        rewards: Sequence[str] = (),
        drop: Sequence[str] = (),
        encoding: str = UTF8,
        **options: Any,
    ) -> Self:
        """Play a CSV, TSV, Parquet or JSON Lines file.

        Args:
            path: The file. Text may be gzipped, and needs a header row.
            label: The column of labels; "label" unless `rewards` is given.
            rewards: Instead of a label, one column of rewards for each action.
            drop: Columns to leave out.
            encoding: That of delimited text, such as "cp1252" for Excel's on Windows.
            options: As for `Table`.
        """
        label = label or (None if rewards else "label")
        codes = [*as_list(label or ()), *coded(options)]
        columns = read_file(path, lambda names: _without(drop, names), codes, encoding)
        return cls._from_columns(columns, label, rewards, options)

    @classmethod
    def from_openml(
        cls,
        data_id: int,
        label: str | None = None,
        rewards: Sequence[str] = (),
        drop: Sequence[str] = (),
        **options: Any,
    ) -> Self:
        """Play an OpenML data set, by default on its own target. The rest is as in `from_file`."""
        columns, targets, categories = read_openml(check_count("data_id", data_id))
        label = label or (None if rewards else next(iter(targets), "label"))
        columns = {name: columns[name] for name in _without(drop, columns)}
        declared = find_all(options.get("categorical", ()), columns, "categorical")
        options["categorical"] = [*declared, *(name for name in categories if name in columns)]
        return cls._from_columns(columns, label, rewards, options)

    @classmethod
    def digits(cls, **options: Any) -> Self:
        """Play the 1,797 handwritten digits that come with scikit-learn."""
        from sklearn.datasets import load_digits

        return cls(*load_digits(return_X_y=True), **options)

    @classmethod
    def _from_columns(
        cls,
        columns: dict[str, np.ndarray],
        label: str | None,
        rewards: Sequence[str],
        options: dict[str, Any],
    ) -> Self:
        categorical = find_all(options.pop("categorical", ()), columns, "categorical")
        paying, labels = find_all(rewards, columns, "rewards"), None
        if label is not None:
            label = find(label, columns, "label")
            labels = _parse_labels(label, columns[label], label in categorical)
            if label not in categorical:
                refuse_doubtful_actions(labels, scales=True)
        taken = {label, *paying}
        features = {name: cells for name, cells in columns.items() if name not in taken}
        payoffs = {name: columns[name] for name in paying} or None
        return cls(features, labels, payoffs, [n for n in categorical if n in features], **options)

    def shuffled(self, seed: int) -> Self:
        """The same rows, not copied, in the order that a table made with `seed` plays them in."""
        twin = copy.copy(self)
        twin.seed, twin._shuffle = check_seed(seed), None
        return twin

    def draw(self, start: int, stop: int) -> Rounds:
        if not 0 <= start < stop <= self.length:
            raise ValueError(
                f"start, stop: expected rounds 0 to {self.length}, got {start}, {stop}"
            )
        size = len(self._answers)
        rows = np.concatenate(
            [
                self._order(turn)[max(start - turn * size, 0) : stop - turn * size]
                for turn in range(start // size, (stop - 1) // size + 1)
            ],
            dtype=np.int64,
        )
        if isinstance(self._x, Features):
            x = self._x.take(rows, self.schema)
        else:
            x = torch.from_numpy(self._x[rows])
        rewards = self._answers.take(rows, axis=0)
        if rewards.ndim == 1:
            actions = np.arange(count := len(self.action_names), dtype=rewards.dtype)
            request = f"{len(rows):,} rounds of {count:,} actions"
            check_memory("start, stop", request, 5 * len(rows) * count, "draw fewer at once")
            rewards = np.equal.outer(actions, rewards).astype(np.float32).T
        context = Context(x, round=torch.arange(start, stop, device="cpu"))
        return Rounds(context, torch.from_numpy(rewards))

    def _order(self, turn: int) -> np.ndarray:
        if self._shuffle is None or self._shuffle[0] != turn:
            stream, size = generator(self.seed, "shuffle", turn), len(self._answers)
            order = torch.randperm(size, generator=stream, dtype=torch.int32, device="cpu")
            self._shuffle = turn, order.numpy()
        return self._shuffle[1]


def _without(drop: Sequence[str], names: Collection[str]) -> list[str]:
    dropped = set(find_all(drop, names, "drop"))
    if len(dropped) == len(names):
        raise ValueError("drop: expected some columns to be left, got none")
    return [name for name in names if name not in dropped]


def _apart(
    table: Any, labels: Any, rewards: Any, categorical: Sequence[str]
) -> tuple[dict[str, np.ndarray], Any, list[str]]:
    """The columns but for those that hold the answers, the labels, and the categorical columns."""
    columns = as_columns(table)
    declared = [
        str(name) for name in getattr(table, "columns", ()) if str(table[name].dtype) == "category"
    ]
    if not isinstance(labels, Column):  # or else `read_file` has seen the whole rows
        given = [as_array(labels)] if rewards is None else as_columns(rewards, "rewards").values()
        refuse_totals("features", [*columns.values(), *given])
    if isinstance(labels, str):
        labels = _parse_labels(name := find(labels, columns, "labels"), columns[name])
    answers = as_columns(rewards) if is_named(rewards) else [str(getattr(labels, "name", None))]
    columns = {name: cells for name, cells in columns.items() if name not in answers}
    return columns, labels, [*categorical, *(name for name in declared if name in columns)]


def _encode(
    features: Any, categorical: Sequence[str], keep: Sequence[str], standardize: bool
) -> Features | np.ndarray:
    if not (is_named(features) or categorical or np.ma.is_masked(features)):
        features = np.asarray(as_array(features))
        if features.ndim == 2 and features.dtype in (np.float32, np.float64) and len(features):
            return Features.fit(features, standardize=standardize)
        if features.ndim >= 2 and features.dtype.kind in "biuf":
            check_finite("features", torch.tensor(features.reshape(len(features), -1).sum(1)))
            return features
    columns = as_columns(features)
    if len(lengths := {len(cells) for cells in columns.values()}) > 1:
        raise ValueError(f"features: expected columns of one length, got {sorted(lengths)}")
    keep = keep if is_named(features) else list(columns)  # an array has no index column
    return Features.from_columns(parse_features(columns, categorical, keep), standardize)


def _shape(array: np.ndarray) -> int | tuple[int, ...]:
    return array.shape[1] if array.ndim == 2 else array.shape[1:]


def _parse_labels(name: str, cells: np.ndarray, categorical: bool = False) -> Column:
    """Labels that float64 cannot tell apart are read as text: long ids, or 1.1 and 1.10."""
    column = parse(name, cells, categorical)
    long = np.abs(column.values) >= 2**53
    if cells.dtype.kind == "f":
        column.refuse(long, "a label that float64 holds exactly", "; give long ids as text")
    if column.categories is not None or (cells.dtype.kind in "biuf" and not long.any()):
        return column
    texts = parse(name, cells, categorical=True)
    written = {text.removesuffix(".0") for text in texts.categories or ()}
    merged = not column.missing().any() and len(written) > len(np.unique(column.values))
    return texts if long.any() or merged else column


def _classes(labels: Any) -> tuple[list[str], np.ndarray]:
    """The classes' names in sorted order, and each row's index into them."""
    column = labels if isinstance(labels, Column) else _parse_labels("labels", as_array(labels))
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


def _reordered(answers: np.ndarray, names: list[str], order: list[str]) -> np.ndarray:
    """Classes, or columns of rewards, for actions that stand in another order."""
    if set(names) - set(order) or (answers.ndim == 2 and len(names) != len(order)):
        raise ValueError(f"schema: expected the actions {order!r:.80}, got {names!r:.80}")
    places = {name: place for place, name in enumerate(order)}
    moved = np.array([places[name] for name in names], np.int32)
    return answers[:, moved.argsort()] if answers.ndim == 2 else moved.astype(np.int16)[answers]


def _payoffs(rewards: Any) -> tuple[list[str], np.ndarray]:
    """The actions' names, and the (n, K) rewards."""
    columns = [parse(name, cells) for name, cells in as_columns(rewards, "rewards").items()]
    if len(columns) < 2 or not len(columns[0].values):
        raise ValueError(f"rewards: expected rows with 2 or more columns, got {len(columns)}")
    for column in columns:
        column.refuse(~np.isfinite(column.values) | (column.categories is not None), "a reward")
    paid = [column.values for column in columns]
    return [column.name for column in columns], side_by_side("rewards", paid, len(paid[0]))
