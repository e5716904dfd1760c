"""What a log's logger saw, and its encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from torchcb.core import Requests
from torchcb.core.checks import as_tensor, check_finite, check_shape
from torchcb.core.records import Rows, take
from torchcb.core.tensor_dict import as_tensor_dict
from torchcb.data import Features, Schema, as_columns
from torchcb.data.columns import as_array, as_list, counted, is_named
from torchcb.data.encoders import Encoder
from torchcb.data.encoding import parse_features
from torchcb.data.kinds import check_kinds
from torchcb.logs.raw import RawRows, records


class Fitting(NamedTuple):
    """The arguments of `Log` that say how its columns are encoded."""

    standardize: bool
    categorical: Sequence[str]
    keep: Sequence[str]
    kinds: Mapping[str, str] | None
    encoder: Encoder

    def open_schema(self) -> Schema:
        ids = dict.fromkeys(as_list(self.categorical), "id")
        return Schema(kinds=ids | check_kinds(self.kinds, None), open=True, encoder=self.encoder)


@dataclass(eq=False)
class Contexts:
    """The n rows of a log: an array, a table, raw requests, or nothing.

    Attributes:
        x: The array, or a `TensorDict`.
        table: The table's features.
        aside: Its other columns, which an agent's schema or `Log.clustered` may yet ask for.
        hidden: The names of those that are in its raw rows, though a fitted schema lacks them:
            the cluster's, and a lone column of lists that is x itself.
        raw: The requests.
        schema: The encoding; None for an array.
        encoded: The columns under a schema that has a fixed list of them. Any other schema
            encodes requests, a few at a time.
    """

    x: Any = None
    table: dict[str, np.ndarray] = field(default_factory=dict)
    aside: dict[str, np.ndarray] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()
    raw: RawRows | None = None
    schema: Schema | None = None
    encoded: Features | None = None

    @classmethod
    def of(cls, features: Any, rows: int) -> Self:
        """A log's argument `features`, not yet encoded."""
        if isinstance(features, Requests | RawRows):
            raw = RawRows.of(features) if isinstance(features, Requests) else features
            if len(raw) != rows:
                raise ValueError(f"features: expected {counted(rows, 'row')}, got {len(raw)}")
            return cls(raw=raw)
        if (tensors := as_tensor_dict(features)) is not None:
            if len(tensors) != rows:
                raise ValueError(f"features: expected {counted(rows, 'row')}, got {len(tensors)}")
            return cls(tensors)
        if features is None or is_named(features):
            table = {} if features is None else as_columns(features)
            for name, cells in table.items():
                if len(cells) != rows:
                    expected = counted(rows, "row")
                    raise ValueError(f"column {name!r}: expected {expected}, got {len(cells)}")
            return cls(table=table)
        x = as_tensor("features", features, "cpu")
        check_shape("features", x, (rows, *(x.shape[1:] or "d")))
        check_finite("features", x)
        return cls(x)

    def __getitem__(self, rows: Rows) -> Self:
        chosen = rows if isinstance(rows, slice) else as_array(rows)
        return type(self)(
            take(self.x, rows),
            {name: cells[chosen] for name, cells in self.table.items()},
            {name: cells[chosen] for name, cells in self.aside.items()},
            self.hidden,
            take(self.raw, chosen),  # type: ignore[arg-type]
            self.schema,
            take(self.encoded, chosen),  # type: ignore[arg-type]
        )

    def columns(self, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        """Columns among which the wanted ones are, if the log has them."""
        lacking = [name for name in wanted if name not in self.aside and name not in self.table]
        found = self.raw.columns(lacking) if self.raw and lacking else {}
        return found | self.aside | self.table

    @property
    def by_request(self) -> bool:
        """Whether its schema encodes requests."""
        return bool(self.schema and (self.schema.open or self.schema.candidates))

    def rows(self, count: int) -> list[dict[str, Any]]:
        if self.raw:
            return self.raw.requests().rows
        return records(self.table | {name: self.aside[name] for name in self.hidden}, count)

    def under(self, schema: Schema, actions: list[str]) -> Self:
        """Encoded by this schema. If that goes by columns, its actions become these."""
        if (contexts := replace(self, schema=schema, encoded=None)).by_request:
            return contexts
        schema = replace(schema, actions=actions)
        encoded = Features.under(schema, self.columns(schema.columns)) if schema.columns else None
        return replace(self, schema=schema, encoded=encoded)

    def fitted(self, actions: list[str], options: Fitting) -> Self:
        """Encoded by a schema that is fitted to the table."""
        if not (
            parsed := parse_features(self.table, options.categorical, options.keep, options.kinds)
        ):
            return replace(self, schema=Schema(actions=actions))
        encoded = Features.from_columns(
            parsed, options.standardize, actions=actions, encoder=options.encoder
        )
        return replace(self, schema=encoded.schema, encoded=encoded)

    def as_table(self, actions: list[str], options: Fitting) -> Self | None:
        """Raw rows as `fitted` encodes a table, if they hold only numbers and small categories.

        They must all have the same columns too, since its schema refuses a row that lacks one.
        """
        assert self.raw is not None
        names = self.raw[:1].requests().rows[0].keys()
        if any(row.keys() != names for batch in self.raw.batches() for row in batch.rows):
            return None
        table = self.raw.columns(list(names))
        try:
            contexts = replace(self, table=table).fitted(actions, options)
        except ValueError:  # such as "Oslo" beside "oslo", which tokens take as they come
            return None
        return None if contexts.schema and contexts.schema.tokens else replace(contexts, table={})
