"""The encoding of a table that has one row for each candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from torchcb.core import Context
from torchcb.data.columns import find_all, parse
from torchcb.data.contexts import Side, assemble
from torchcb.data.encoders import Encoder
from torchcb.data.encoding import Parsed, parse_features
from torchcb.data.features import Features
from torchcb.data.groups import Groups
from torchcb.data.kinds import FEW_CATEGORIES, check_kinds, count_recurring
from torchcb.data.schema import Schema


@dataclass(eq=False)
class Candidates:
    """The features of n requests, and of all their candidates."""

    groups: Groups
    of_requests: Features
    of_candidates: Features

    @classmethod
    def fit(
        cls,
        columns: Mapping[str, np.ndarray],
        groups: Groups,
        categorical: Sequence[str] = (),
        keep: Sequence[str] = (),
        kinds: Mapping[str, str] | None = None,
        standardize: bool = True,
        encoder: Encoder | None = None,
    ) -> Self:
        """A column belongs to the request if it never varies within one."""
        categorical, keep = (
            find_all(categorical, columns, "categorical"),
            find_all(keep, columns, "keep"),
        )
        kinds = check_kinds(kinds, list(columns))

        def parsed(part: dict[str, np.ndarray], rows: int) -> Parsed:
            own = [[name for name in names if name in part] for names in (categorical, keep)]
            return parse_features(
                part, own[0], own[1], {n: kinds[n] for n in kinds if n in part}, rows
            )

        of_requests, of_candidates = groups.split(columns)
        requests, candidates = (
            parsed(of_requests, len(groups)),
            parsed(of_candidates, len(groups.order)),
        )
        if not candidates:
            raise ValueError("group: expected a column that tells candidates apart, got none")
        hashed = [name for name, kind in candidates.kinds.items() if kind in ("id", "text")]
        named = [parse(name, columns[name], categorical=True) for name in hashed]
        name = groups.naming([*named, *candidates.columns])
        numbers = [c for c in (*requests.columns, *candidates.columns) if c.categories is None]
        has_ids = any(c.name not in kinds and count_recurring(c) > FEW_CATEGORIES for c in numbers)
        tokens = has_ids or bool(requests.kinds or candidates.kinds)
        offered = Features.from_columns(candidates, standardize, tokens, name=name)
        fields = {"candidates": offered.schema, "encoder": encoder or Encoder()}
        return cls(groups, Features.from_columns(requests, standardize, tokens, **fields), offered)

    @classmethod
    def under(cls, schema: Schema, columns: Mapping[str, np.ndarray], groups: Groups) -> Self:
        """The table, encoded as a schema says."""
        if schema.candidates is None:
            raise ValueError("schema: expected that of a table of requests, got another")
        own = {name: columns[name] for name in find_all(schema.columns, columns, "rows")}
        for name in groups.split(own)[1]:
            raise ValueError(
                f"column {name!r}: expected one value in each request, as when the schema was "
                "fitted, got several"
            )
        firsts = {name: cells[groups.firsts] for name, cells in columns.items()}
        return cls(
            groups, Features.under(schema, firsts), Features.under(schema.candidates, columns)
        )

    @property
    def schema(self) -> Schema:
        return self.of_requests.schema

    def __len__(self) -> int:
        return len(self.groups)

    def context(self, requests: np.ndarray, schema: Schema | None = None) -> Context:
        """The context of the (B,) requests."""
        schema, (rows, mask) = schema or self.schema, self.groups.rows(requests)
        *parts, texts = self.of_candidates.side(rows.ravel(), schema.candidates)
        x, tokens, values = (p if p is None else p.view(*rows.shape, -1) for p in parts)
        actions = Side(x, tokens, values, texts)
        return assemble(
            schema.encoder, self.of_requests.side(requests, schema), actions, None, mask
        )

    def arrays(self) -> list[np.ndarray]:
        """All that it holds, for a checksum."""
        return [self.groups.request, *self.of_requests.arrays(), *self.of_candidates.arrays()]
