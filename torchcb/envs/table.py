"""A table of data, played as a bandit."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_finite, check_seed, check_shape
from torchcb.core.files import digest
from torchcb.core.memory import check_memory
from torchcb.core.tensor_dict import TensorDict, as_tensor_dict, numbers_in
from torchcb.data import Column, Features, Schema, as_columns, find, read_file, read_openml
from torchcb.data.candidates import Candidates
from torchcb.data.columns import (
    as_array,
    as_list,
    counted,
    find_all,
    is_named,
    refuse_doubtful_actions,
)
from torchcb.data.encoders import Encoder, Model
from torchcb.data.encoding import coded, parse_features
from torchcb.data.rows import refuse_totals
from torchcb.data.text import UTF8
from torchcb.envs.answers import amounts, classes, parse_labels, payoffs, reordered, requests
from torchcb.envs.base import Environment, Outcome, Rounds


class Table(Environment):
    """Plays a table's rows in a shuffled order. The agent sees only its own action's reward.

    Args:
        features: A data frame, a mapping of names to columns, or an array. Categories are one-hot
            encoded, and missing numbers are filled in and flagged. Ids, lists, free text and dates
            become tokens. An array of integers, or one with more than two axes, is played as it is,
            and so is a `TensorDict`, or a dict of tensors of which one has several axes.
        labels: (n,) classes, or the name of their column. There is an action for each, in sorted
            order; the right one pays 1.
        rewards: Instead of labels, the (n, K) reward of each action. With `group`, each row's own
            reward, or the name of its column.
        categorical: The names of columns whose numbers stand for categories.
        standardize: Give each column of numbers mean 0 and deviation 1.
        passes: How many times each row is played, in a new order each time.
        seed: Fixes the order.
        schema: Encode columns and actions by name as this says, such as a trained `agent.schema`.
        keep: The names of columns that are features, though they look like an index or an id.
        group: For a table with a row for each candidate, the column that says whose request it is.
            Each request is then a round, and its candidates are the actions.
        kinds: Overrides what columns are taken for, as in {"zip": "id"}.
        encoder: What turns text into vectors: the name or the folder of a sentence-transformers
            model, or a function from n texts to an (n, e) array. By default, hashed n-grams.
        slots: Each round is a slate of so many places, and each pays its action's reward.
        continuous: The labels are numbers. An action is any number from the lowest to the highest,
            and pays -|action - label|.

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
        group: str | None = None,
        kinds: Mapping[str, str] | None = None,
        encoder: Model = None,
        slots: int | None = None,
        continuous: bool = False,
    ) -> None:
        super().__init__()
        if (labels is None) == (rewards is None):
            raise ValueError("labels: expected labels or rewards, and not both")
        self.standardize, self.passes = standardize, check_count("passes", passes)
        self.seed, self.continuous = check_seed(seed), bool(continuous)
        self.slots = None if slots is None else check_count("slots", slots)
        if continuous and (labels is None or slots or group or (schema and schema.actions)):
            raise ValueError("continuous: expected labels, and no slots, group or named actions")
        if schema is not None and schema.open:
            raise ValueError("schema: a Bandit needs no Table; give it the rows, or a Log of them")
        if schema is not None and encoder is not None and Encoder(encoder) != schema.encoder:
            raise ValueError("encoder: expected it or a schema, which has its own, got both")
        options = {
            "keep": keep,
            "kinds": kinds,
            "standardize": standardize,
            "encoder": Encoder(encoder),
        }
        self._x: Features | Candidates | TensorDict | np.ndarray
        if group is not None:
            features, groups, self._answers = requests(features, group, rewards)
            self.action_names: list[str] = []
            if schema is None:
                self._x = Candidates.fit(features, groups, categorical, **options)  # type: ignore[arg-type]
            else:
                self._x = Candidates.under(schema, features, groups)
        else:
            if tensors := as_tensor_dict(features):
                features = tensors
            elif is_named(features):
                features, labels, categorical = _apart(features, labels, rewards, categorical)
            if continuous:
                self.action_names, self._answers = [], amounts(labels)
            else:
                self.action_names, self._answers = (
                    payoffs(rewards) if labels is None else classes(labels)
                )
            if schema is None:
                self._x = tensors or _encode(features, categorical, **options)  # type: ignore[arg-type]
            else:
                self._x = Features.under(schema, features)
                if not continuous:
                    self._answers = reordered(self._answers, self.action_names, schema.actions)
                self.action_names = schema.actions
            if len(self._x) != (rows := len(self._answers)):
                raise ValueError(f"features: expected {counted(rows, 'row')}, got {len(self._x)}")
        ends = (
            (self._answers.min().item(), self._answers.max().item()) if labels is None else (0, 1)
        )
        bounds = ends if ends[0] < ends[1] else None
        self.left_out: list[str] = []
        actions = len(self.action_names) or None
        if isinstance(self._x, np.ndarray):
            self.spec = Spec(_shape(self._x), actions, reward_range=bounds)
            self.checksum = digest(self._x, self._answers)
        elif isinstance(self._x, TensorDict):
            size = numbers_in(self._x, 1)
            self.spec = Spec(size, actions, reward_range=bounds, structured=True)
            self.checksum = digest(*self._x.values(), self._answers)
        else:
            self.schema = replace(self._x.schema, actions=self.action_names)
            self.spec, self.checksum = (
                self.schema.spec(bounds),
                digest(*self._x.arrays(), self._answers),
            )
            if schema is None and is_named(features):
                used = {*self.schema.columns, *(self.schema.candidates or self.schema).columns}
                self.left_out = [name for name in features if name not in used]
        if encoder is not None and not (self.schema and "text" in self.schema.kinds.values()):
            raise ValueError("encoder: expected a column of text; name one in kinds (--kinds)")
        if self.schema and self.schema.encoder.name:
            self.checksum += f" {self.schema.encoder.name}"
        if continuous:
            low, high = self._answers.min().item(), self._answers.max().item()
            self.spec = replace(self.spec, interval=(low, high), reward_range=(low - high, 0))
        if self.slots:
            self._check_slots(self.slots)
            self.checksum += f" {self.slots} slots"
        self.length = len(self._x) * passes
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
            rewards: Instead of a label, one column of rewards for each action; with `group`, the
                one column of rewards.
            drop: Columns to leave out.
            encoding: That of delimited text, such as "cp1252" for Excel's on Windows.
            options: As for `Table`.
        """
        label = label or (None if rewards else "label")
        codes = [*as_list(label or ()), *as_list(options.get("group") or ()), *coded(options)]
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
            labels = parse_labels(label, columns[label], label in categorical)
            if label not in categorical and not options.get("continuous"):
                refuse_doubtful_actions(labels, scales=True)
        taken = {label, *paying}
        features = {name: cells for name, cells in columns.items() if name not in taken}
        paid = {name: columns[name] for name in paying} or None
        return cls(features, labels, paid, [n for n in categorical if n in features], **options)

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
        size = len(self._x)
        rows = np.concatenate(
            [
                self._order(turn)[max(start - turn * size, 0) : stop - turn * size]
                for turn in range(start // size, (stop - 1) // size + 1)
            ],
            dtype=np.int64,
        )
        if isinstance(self._x, np.ndarray):
            context = Context(torch.from_numpy(self._x[rows]))
        elif isinstance(self._x, TensorDict):
            context = Context(self._x[torch.from_numpy(rows)])
        else:
            context = self._x.context(rows, self.schema)
        context.round = torch.arange(start, stop, device="cpu")
        if isinstance(self._x, Candidates):
            rows = self._x.groups.rows(rows)[0]
        rewards = self._answers.take(rows, axis=0)
        if rewards.ndim == 1:
            actions = np.arange(count := len(self.action_names), dtype=rewards.dtype)
            request = f"{len(rows):,} rounds of {count:,} actions"
            check_memory("start, stop", request, 5 * len(rows) * count, "draw fewer at once")
            rewards = np.equal.outer(actions, rewards).astype(np.float32).T
        return Rounds(context, torch.from_numpy(rewards))

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        if not self.continuous:
            return super().play(rounds, action)
        check_shape("action", action, (len(rounds),))
        check_finite("action", action)
        error = (action.to(rounds.rewards) - rounds.rewards[:, 0]).abs()
        return Outcome(-error, error)

    def _check_slots(self, slots: int) -> None:
        fewest = len(self.action_names)
        if isinstance(self._x, Candidates):
            fewest = int(self._x.groups.sizes.min())
        if slots > fewest:
            raise ValueError(
                f"slots: expected at most {fewest}, the fewest actions in a round, got {slots}"
            )

    def _order(self, turn: int) -> np.ndarray:
        if self._shuffle is None or self._shuffle[0] != turn:
            stream, size = generator(self.seed, "shuffle", turn), len(self._x)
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
        labels = parse_labels(name := find(labels, columns, "labels"), columns[name])
    answers = as_columns(rewards) if is_named(rewards) else [str(getattr(labels, "name", None))]
    columns = {name: cells for name, cells in columns.items() if name not in answers}
    return columns, labels, [*categorical, *(name for name in declared if name in columns)]


def _encode(
    features: Any,
    categorical: Sequence[str],
    keep: Sequence[str],
    kinds: Mapping[str, str] | None,
    standardize: bool,
    encoder: Encoder,
) -> Features | np.ndarray:
    if not (is_named(features) or categorical or kinds or np.ma.is_masked(features)):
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
    if not (parsed := parse_features(columns, categorical, keep, kinds)):
        raise ValueError(
            "features: expected at least one column, got none; one that numbers the rows "
            "counts only if it is listed in keep"
        )
    return Features.from_columns(parsed, standardize, encoder=encoder)


def _shape(array: np.ndarray) -> int | tuple[int, ...]:
    return array.shape[1] if array.ndim == 2 else array.shape[1:]
