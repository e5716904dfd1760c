"""Past decisions and their rewards."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Decision, Spec, pick
from torchcb.core.checks import (
    as_tensor,
    check_count,
    check_finite,
    check_number,
    check_range,
    check_rows,
    check_shape,
)
from torchcb.core.records import Rows, is_shared, take
from torchcb.data import Column, Features, Schema, as_columns, read_file
from torchcb.data.columns import among, as_array, as_list, counted, is_named
from torchcb.data.encoding import coded, parse_features
from torchcb.data.rows import refuse_totals
from torchcb.data.text import UTF8
from torchcb.logs.clusters import as_clusters
from torchcb.logs.fields import (
    MAX_ACTIONS,
    action_column,
    as_choices,
    name_actions,
    numbered,
    refuse_strays,
    rename,
)
from torchcb.logs.reading import MATRICES, Roles, arguments
from torchcb.logs.times import as_times
from torchcb.serving.journal import MARK, read_digest

#: About how many numbers are in memory at once, as a log is walked through.
TILE = 2**19


class Log:
    """n logged decisions over K actions. Tensors are not copied, and are kept on the CPU.

    Args:
        features: A data frame or a mapping of names to columns, which are encoded as a `Table`'s
            are; or an (n, ...) array, which is x as it is; or None.
        action: (n,) the actions played, as names or numbers.
        reward: (n,) their rewards.
        propensity: (n,) the probabilities that they were played with. Evaluation needs them.
        time: (n,) numbers that put the rows in order, or the name of a column of `features`; or
            False if they are in order. By default a column of times is looked for.
        cluster: (n,) values that are equal for rows that are not independent, such as a user's;
            or the name of a column of `features`. Evaluation's intervals allow for them.
        target: (n, K) or (K,) the probabilities of a policy to evaluate, or (n,) its actions.
        model: (n, K) or (K,) predicted rewards, from a model that never saw these rows.
        probs: (n, K) or (K,) the logger's whole distribution, which shows what it could not play.
        mask: (n, K) or (K,) True where an action was allowed.
        action_features: (n, K, d') or (K, d').
        actions: K, or the actions' names in order. By default, whole numbers that start at 0 are
            indices, and may skip none. Anything else is a name, and names are sorted. A value that
            looks like a mistake, such as "Cat" among "cat", is refused unless it is listed here.
        categorical: The names of columns whose numbers stand for categories.
        standardize: Give each column of numbers mean 0 and deviation 1.
        schema: An agent's encoding and action names, to use instead of fitting new ones.
        keep: The names of columns that are features, though they look like an index or an id,
            or are the time or the cluster.

    Attributes:
        action: (n,) indices into `action_names`.
        chosen: (n,) such indices, in place of `target`, if that came as actions.
        schema: The encoding of its columns; None if x came as an array.
        digest: For a ledger's log, that of the schema which encoded x; otherwise None.
    """

    def __init__(
        self,
        features: Any,
        action: Any,
        reward: Any,
        propensity: Any = None,
        *,
        time: Any = None,
        cluster: Any = None,
        target: Any = None,
        model: Any = None,
        probs: Any = None,
        mask: Any = None,
        action_features: Any = None,
        actions: int | Sequence[Any] | None = None,
        categorical: Sequence[str] = (),
        standardize: bool = False,
        schema: Schema | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        self.reward = as_tensor("reward", reward, "cpu").double()
        check_shape("reward", self.reward, ("n",))
        check_finite("reward", self.reward)
        if not len(self):
            raise ValueError("log: expected at least one row, got none")
        self.propensity = self._part("propensity", propensity)
        played = action if isinstance(action, Column) else action_column("action", as_array(action))
        chosen = as_choices(target, len(self), len(played.categories or ()))
        self.target = None if chosen else self._part("target", target, 1)
        self.model = self._part("model", model, 1)
        self.probs, self.mask = self._part("probs", probs, 1), self._part("mask", mask, 1)
        self.action_features = self._part("action_features", action_features, 2)

        tabular = is_named(features)
        if actions is None and schema is not None and tabular:
            actions = schema.actions
        if self.propensity is not None:
            least = torch.finfo(torch.float32).tiny
            check_range("propensity", self.propensity, least, 1, "above 0 and at most 1")
        self._read_actions(played, actions)
        self._check_play()
        self.chosen = torch.from_numpy(rename(chosen, self.action_names)) if chosen else None

        self.digest: str | None = None
        self.schema: Schema | None = None
        self._x: Tensor | None = None
        self._table = as_columns(features) if tabular else {}
        for name, cells in self._table.items():
            if len(cells) != len(self):
                raise ValueError(
                    f"column {name!r}: expected {counted(len(self), 'row')}, got {len(cells)}"
                )
        #: Columns that are no features, which an agent's schema or `clustered` may yet ask for.
        self._aside: dict[str, np.ndarray] = {}
        self.cluster = as_clusters(cluster, self._table, len(self))
        times = as_times(time, self._table)
        self.time, self._time_doubt = self._part("time", times.values), times.doubt
        roles = [name for name in (*times.columns, cluster) if isinstance(name, str)]
        kept = among([*as_list(keep), *as_list(categorical)], self._table)
        for name in among(roles, self._table) - kept:
            self._aside[name] = self._table.pop(name)
        if tabular or features is None:
            self._encode(schema, categorical, keep, standardize)
        else:
            self._x = as_tensor("features", features, "cpu")
            check_shape("features", self._x, (len(self), *(self._x.shape[1:] or "d")))
            check_finite("features", self._x)

    @classmethod
    def from_file(cls, path: str | PathLike[str], encoding: str = UTF8, **options: Any) -> Self:
        """Read the columns that are needed of a CSV, Parquet or JSON Lines file.

        Args:
            path: The file.
            encoding: That of delimited text, such as "cp1252" for Excel's on Windows.
            options: As for `from_table`.
        """
        roles = _roles(options)

        def choose(names: list[str]) -> list[str]:
            nonlocal roles
            roles = roles.among(names)
            return roles.used(names)

        codes = [name for name in (roles.target, roles.cluster) if isinstance(name, str)]
        table = read_file(path, choose, [roles.action, *codes, *coded(options)], encoding)
        return cls._from_columns(table, roles, options)

    @classmethod
    def from_table(cls, table: Any, **options: Any) -> Self:
        """Read a data frame, or a mapping of names to columns.

        Args:
            table: The columns.
            options: Those of `Log`, where a part is the name of its column, and two more.
                `action`, `reward` and `propensity` default to their own names.
                Pass `propensity=None` for a log without them. A part
                with an entry for each action is a column of lists, an array, or a pattern such as
                "target_*", whose star stands for the action. A pattern passes over a column that
                `features` or `drop` names. `target` may also be a column of chosen actions.

                features: The columns to use as features. By default, all the others.
                drop: Columns to leave out.
        """
        columns = as_columns(table, "table")
        roles = _roles(options).among(list(columns))
        refuse_totals("table", (columns[name] for name in roles.used(list(columns))))
        return cls._from_columns(columns, roles, options)

    @classmethod
    def from_decision(cls, decision: Decision, reward: Any, **options: Any) -> Self:
        """The log of what `Agent.act` returned, and of its rewards."""
        context = decision.context
        if context.choices is not None:
            raise ValueError("decision: a log cannot hold a product context")
        parts: dict[str, Any] = {"mask": context.mask, "action_features": context.action_features}
        return cls(
            context.x,
            decision.action,
            reward,
            decision.propensity,
            probs=decision.probs,
            **parts | options,
        )

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: Rows | int) -> Self:
        """Some of the rows, with the whole log's encoding and actions."""
        rows = [rows] if isinstance(rows, int) else rows
        part, chosen = copy.copy(self), rows if isinstance(rows, slice) else as_array(rows)
        for name in (
            "action",
            "chosen",
            "reward",
            "propensity",
            "time",
            "cluster",
            "_x",
            *MATRICES,
        ):
            setattr(part, name, take(getattr(self, name), rows))
        part._table = {name: cells[chosen] for name, cells in self._table.items()}
        part._aside = {name: cells[chosen] for name, cells in self._aside.items()}
        if self._encoded:
            part._features = self._features[chosen]
        return part

    @property
    def spec(self) -> Spec:
        """The shape of the problem, to build an agent from."""
        shape = (self.schema.size if self.schema else 0,) if self._x is None else self._x.shape[1:]
        features = shape[0] if len(shape) == 1 else tuple(shape)
        if self.action_features is None:
            return Spec(features, len(self.action_names))
        return Spec(features, None, self.action_features.shape[2])

    @property
    def context(self) -> Context:
        """What the logger saw, with the columns encoded."""
        x = self._x
        if self._encoded and self.schema:
            x = self._features.side(np.arange(len(self)), self.schema).x
        rounds = torch.arange(len(self), device="cpu")
        return Context(x, self.action_features, self.mask, rounds)

    def in_time_order(self) -> Self:
        """The rows from the first to the last."""
        if self._time_doubt:
            raise ValueError(self._time_doubt)
        order = self.time_order()
        return self if order is None else self[order]

    def time_order(self) -> Tensor | None:
        """(n,) the indices that sort the rows by time; None if they are sorted, or have no times.

        Rows of one time keep their order, unless the log runs from the newest to the oldest.
        """
        if self.time is None or bool((self.time.diff() >= 0).all()):
            return None
        if bool((self.time.diff() <= 0).all()):
            return torch.arange(len(self) - 1, -1, -1, device="cpu")
        return self.time.argsort(stable=True)

    def clustered(self, cluster: Any) -> Self:
        """The same log, with these (n,) clusters, or with those of the column of this name."""
        log = copy.copy(self)
        log.cluster = as_clusters(cluster, self._aside | self._table, len(self))
        return log

    def split(self, share: float = 0.5) -> tuple[Self, Self]:
        """The earliest `share` of the rows, and the rest."""
        cut = round(check_number("share", share, high=1) * len(self))
        if not 0 < cut < len(self):
            raise ValueError(
                f"share: expected some of {counted(len(self), 'row')} on each side, got {share}"
            )
        ordered = self.in_time_order()
        return ordered[:cut], ordered[cut:]

    def tiles(self) -> Iterator[tuple[slice, Self]]:
        """The rows, in pieces that are small enough to encode."""
        spec = replace(self.spec, actions=len(self.action_names))
        size = max(1, TILE // spec.round_size)
        for start in range(0, len(self), size):
            yield (rows := slice(start, start + size)), self[rows]

    def under(self, schema: Schema | None) -> Self:
        """The log as an agent with this schema reads it: columns and actions go by name."""
        if schema is None or (self.schema and schema.digest == self.schema.digest):
            return self
        if self.digest not in (None, schema.digest):
            raise ValueError(
                f"log: expected rows encoded with the agent's schema ({schema.digest}), got a "
                f"ledger's with another ({self.digest}); train the agent on a Log or Table made "
                "with schema=torchcb.load('FOLDER/checkpoint.pt').schema, from the ledger's folder"
            )
        indexed = self.action_names == numbered(len(self.action_names))
        if indexed and not self._table and (self._x is not None or not schema.columns):
            return self  # it holds x and indices, as a ledger's log does
        log = copy.copy(self)
        if schema.actions != self.action_names:
            played = Column(self._action_column, self.action.numpy(), self.action_names)
            log.action = torch.from_numpy(rename(played, schema.actions))
            if self.chosen is not None:
                chosen = Column("target", self.chosen.numpy(), self.action_names)
                log.chosen = torch.from_numpy(rename(chosen, schema.actions))
            log.action_names = schema.actions
            places = {action: place for place, action in enumerate(self.action_names)}
            for name in MATRICES:
                if (matrix := getattr(self, name)) is not None:
                    if set(schema.actions) != set(self.action_names):
                        raise ValueError(f"{name}: expected an entry for each of {schema.actions}")
                    order = [places[action] for action in schema.actions]
                    rows = matrix[:1] if is_shared(matrix) else matrix
                    setattr(log, name, rows[:, order].expand(matrix.shape))
        if self._x is None:
            log._encode(schema)
        return log

    @classmethod
    def _from_columns(cls, table: dict[str, np.ndarray], roles: Roles, options: Any) -> Self:
        schema, actions = options.get("schema"), options.get("actions")
        if actions is None and schema is not None and MARK not in table:
            actions = schema.actions
        digest = read_digest(table) if MARK in table else None
        # `Roles.among` leaves in `drop` the columns that `features` names one by one.
        keep = [*as_list(options.get("keep", ())), *among(roles.drop, roles.features or ())]
        if not len(table[roles.action]):
            raise ValueError("log: expected at least one row, got none")
        times = roles.times(table)
        aside = {name for name in (*times.columns, roles.cluster) if isinstance(name, str)}
        kept = among([*keep, *coded(options), *(schema.numbers if schema else ())], aside)
        features = [name for name in roles.features or () if name not in aside - kept]
        features += sorted(kept.difference(features))
        parts = arguments(table, replace(roles, features=features), actions)
        log = cls(**options | {"keep": keep, "time": times._replace(columns=())} | parts)
        log.digest = digest
        log._aside |= {name: table[name] for name in aside}
        return log

    @property
    def _encoded(self) -> bool:
        """Whether x is made from columns."""
        return self.schema is not None and self.schema.size > 0

    def _part(self, name: str, value: Any, axes: int = 0) -> Tensor | None:
        """A checked tensor with `axes` axes in each row. One that all rows share is repeated."""
        if value is None:
            return None
        part = as_tensor(name, value, "cpu")
        check_finite(name, part)
        if axes and part.ndim == axes:
            part = part.expand(len(self), *part.shape)
        check_shape(name, part, (len(self), "K", "d'")[: axes + 1])
        return part if axes else part.double()

    def _read_actions(self, played: Column, actions: int | Sequence[Any] | None) -> None:
        if len(played.values) != len(self):
            raise ValueError(
                f"action: expected {counted(len(self), 'row')}, got {len(played.values)}"
            )
        matrices = {name: m for name in MATRICES if (m := getattr(self, name)) is not None}
        known, count = None, next((matrix.shape[1] for matrix in matrices.values()), None)
        if isinstance(actions, int | np.integer):
            known = numbered(min(check_count("actions", actions), MAX_ACTIONS + 1))
        elif actions is not None and len(set(known := list(map(str, actions)))) < len(known):
            raise ValueError(f"actions: expected different names, got {known!r:.60}")
        self.action_names = name_actions(played, count) if known is None else known
        if known is None and count != len(self.action_names) and self.propensity is not None:
            refuse_strays(played, self.propensity.numpy(force=True))
        if known is None and count is None and len(self.action_names) == 1:
            raise ValueError(
                f"column {played.name!r}: expected 2 or more actions, got only "
                f"{self.action_names[0]!r}; pass actions (--actions) to name them all"
            )
        if len(self.action_names) > MAX_ACTIONS:
            raise ValueError(f"column {played.name!r}: expected at most {MAX_ACTIONS:,} actions")
        self.action = torch.from_numpy(rename(played, self.action_names))
        self._action_column = played.name
        for name, matrix in matrices.items():
            check_shape(name, matrix, (len(self), len(self.action_names), "d'")[: matrix.ndim])

    def _check_play(self) -> None:
        if self.mask is not None:
            if self.mask.dtype != torch.bool:
                raise ValueError(f"mask: expected booleans, got {self.mask.dtype}")
            check_rows("action", self.action, pick(self.mask, self.action), "an allowed action")
        if self.probs is not None and self.propensity is not None:
            agree = (pick(self.probs, self.action) / self.propensity - 1).abs() < 0.01
            check_rows("propensity", self.propensity, agree, "the played action's entry of probs")

    def _encode(
        self,
        schema: Schema | None,
        categorical: Sequence[str] = (),
        keep: Sequence[str] = (),
        standardize: bool = False,
    ) -> None:
        """Encode the columns with `schema`, or with one fitted to them."""
        if schema is not None and (schema.columns or self._table):
            self._features = Features.under(schema, self._aside | self._table)
        elif columns := parse_features(self._table, categorical, keep):
            self._features = Features.from_columns(columns, standardize)
            schema = self._features.schema
        else:
            schema, self._table, self._aside = Schema(), {}, self._aside | self._table
        self.schema = replace(schema, actions=self.action_names)


def _roles(options: dict[str, Any]) -> Roles:
    """Take the options that name columns out of `options`."""
    names = [field.name for field in fields(Roles)]
    return Roles(**{name: options.pop(name) for name in names if name in options})
