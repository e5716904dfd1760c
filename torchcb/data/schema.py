"""A fitted encoding of named columns, which travels with an agent."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Requests, Spec
from torchcb.core.memory import check_memory
from torchcb.data.columns import (
    TRUTHS,
    Column,
    as_array,
    as_cells,
    parse,
    read_number,
    read_numbers,
    spelling,
)
from torchcb.data.contexts import Side, assemble, columns_of_tokens, encode_requests, open_actions
from torchcb.data.encoders import Encoder, Model
from torchcb.data.frames import NUMBERS, named_columns
from torchcb.data.hashed import HashedColumn, tokens_of

#: The fields that are stored only where they are in use.
OPTIONAL = ("tokens", "kinds", "open", "candidates", "name", "encoder", "original")


@dataclass(frozen=True, repr=False)
class Schema:
    """How raw rows become an agent's contexts, and what its actions are called.

    The features, x, are the numbers, with a missing one replaced by its column's mean; then a 0/1
    flag for each column that had missing numbers; then a 0/1 for each category of each text.
    A category that it has not seen gives all zeros. Where there are tokens, they stand for every
    column: the numbers, and those that have a kind.

    Attributes:
        numbers: The names of the columns of numbers.
        mean: Their means.
        deviation: Their standard deviations; 1 for a constant column.
        gaps: The indices of those that had missing numbers.
        categories: The categories of each column of text.
        standardize: Whether numbers become z-scores, in float32.
        actions: The actions' names, where each has a model of its own.
        tokens: Whether rows have tokens.
        kinds: The kind of each column that becomes tokens: "id", "list", "text" or "date".
        open: Take any column as tokens, as its cells suggest, and any action.
        candidates: For requests, the encoding of the candidates' columns.
        name: In that encoding or an open one, the column that names a candidate; "" for none.
        encoder: Turns texts into vectors.
        original: Once requests have added to `actions`, how many there were before.
    """

    numbers: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    standardize: bool = False
    actions: list[str] = field(default_factory=list)
    tokens: bool = False
    kinds: dict[str, str] = field(default_factory=dict)
    open: bool = False
    candidates: "Schema | None" = None
    name: str | None = None
    encoder: Encoder = field(default_factory=Encoder)
    original: int = 0

    def __post_init__(self) -> None:
        vars(self)["tokens"] |= self.open

    @classmethod
    def from_plain(cls, plain: dict[str, Any], encoder: Model = None) -> Self:
        """What `plain` gave. `encoder` stands in for the one that it names."""
        parts: dict[str, Any] = plain | {"encoder": Encoder(encoder or plain.get("encoder"))}
        if "candidates" in plain:
            parts["candidates"] = cls.from_plain(plain["candidates"])
        return cls(**parts)

    def plain(self) -> dict[str, Any]:
        """The fields as plain data. A user's own encoder is {"own": its name}."""
        parts, name = self.__getstate__(), self.encoder.name
        parts["encoder"] = {"own": name} if callable(self.encoder.model) else name
        parts["candidates"] = self.candidates and self.candidates.plain()
        return {
            name: part for name, part in parts.items() if part or part == "" or name not in OPTIONAL
        }

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, so that a sweep knows a table again once it has been played."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def __repr__(self) -> str:
        return f"Schema(columns={self.columns}, actions={self.actions})"

    @property
    def columns(self) -> list[str]:
        naming = [self.name] if self.name else []
        return list(dict.fromkeys([*naming, *self.numbers, *self.categories, *self.kinds]))

    @property
    def own_actions(self) -> list[str]:
        """Those of its table or log, without any that requests have added."""
        return self.actions[: self.original or None]

    @cached_property
    def size(self) -> int:
        """The number of features."""
        return len(self.numbers) + len(self.gaps) + sum(map(len, self.categories.values()))

    @cached_property
    def digest(self) -> str:
        """A short text that differs if the encoding does, the order of the columns included."""
        encoding = {name: part for name, part in self.plain().items() if name != "original"}
        return hashlib.sha256(json.dumps(encoding).encode()).hexdigest()[:16]

    def encode(self, rows: Any) -> Tensor:
        """(B, size) features of raw rows. Columns go by name, and others are ignored.

        Args:
            rows: One row as a dict, a Series or a named tuple; a list of them; a dict of
                columns; or a data frame.
                Every row needs every column; a missing value is None.
        """
        if self.tokens:
            raise ValueError("rows: some columns become tokens, so pass the rows themselves to act")
        return self.expand(*self.compact(rows)[:2])

    def spec(self, reward_range: tuple[float, float] | None = None) -> Spec:
        """The shape of its contexts."""
        of_actions = self.candidates.size if self.candidates else 0
        actions = len(self.actions) or None
        return Spec(self.size, actions, of_actions, reward_range, tokens=self.tokens)

    def context(self, rows: Any) -> Context:
        """The context of `Requests`; or of raw rows, as for `encode`, with all its actions."""
        if isinstance(rows, Requests):
            return encode_requests(self, rows)
        return self.offering(self.side(rows))

    def offering(self, rows: Side) -> Context:
        """The context in which these rows offer all its actions."""
        return assemble(self.encoder, rows, self._catalogue, None, None)

    def catalogued(self, context: Context, mask: Tensor | None) -> Context:
        """The same rows with its own actions, of which the (B, K) mask allows some."""
        _, tokens, values, texts = self._catalogue
        named = context.text is not None and any(texts)
        parts = {"action_tokens": tokens, "action_token_values": values}
        parts["action_text"] = self.encoder(texts) if named else None
        shared: dict[str, Any] = {
            name: None if part is None else part.to(context.device).expand(len(context), -1, -1)
            for name, part in parts.items()
        }
        return replace(context, mask=mask, requests=None, **shared)

    def side(self, rows: Any) -> Side:
        """The features, tokens and texts of raw rows."""
        return self.expand_all(*self.compact(rows))

    def expand_all(self, numbers: np.ndarray, hot: np.ndarray, hashed: list[HashedColumn]) -> Side:
        """`expand`, with the tokens and the texts of the same rows."""
        side = tokens_of(hashed, self.numbers, numbers, self.name == "") if self.tokens else Side()
        return side._replace(x=self.expand(numbers, hot) if self.size else None)

    def feature_columns(self) -> list[str]:
        """The column that each feature of x comes from."""
        hot = [name for name, values in self.categories.items() for _ in values]
        return [*self.numbers, *(self.numbers[index] for index in self.gaps), *hot]

    def token_columns(self, tokens: Tensor, requests: Requests | None) -> list[str]:
        """The column that each of (n,) tokens of these requests comes from."""
        return columns_of_tokens(self, tokens, requests)

    def names(self, action: Any) -> list[str]:
        """The names of a decision's (B,) actions. Those that have none go by their indices."""
        indices = as_array(action).reshape(-1).tolist()
        return [self.actions[index] if self.actions else str(index) for index in indices]

    def compact(self, rows: Any) -> tuple[np.ndarray, np.ndarray, list[HashedColumn]]:
        """(B, p) numbers; (B, q) the index of the feature that each text turns on; and `hashed`.

        For an unseen category that is ~i, where i is the first feature of its column.
        """
        lists = [name for name, kind in self.kinds.items() if kind == "list"]
        size, found = named_columns(rows, names := self.columns, lists)
        columns = dict(zip(names, found, strict=True))
        numbers = np.ascontiguousarray(self._numbers([columns[n] for n in self.numbers], size).T)
        hot = np.empty((size, len(self.categories)), dtype=np.int32)
        for index, (name, (first, known)) in enumerate(self._places.items()):
            cells = as_cells(columns[name])
            column = parse(name, cells, categorical=True)
            if cells.dtype.kind == "f" and (twins := self._twins[name]):
                advice = "; give the column as text, or list it as categorical"
                column.refuse(column.where(twins.__contains__), "a code as it is written", advice)
            texts = column.categories or ()
            places = [known.get(text, known.get(spelling(text), ~first)) for text in texts]
            hot[:, index] = np.array(places, dtype=np.int32)[column.values]
        return numbers, hot, self.hashed(columns)

    def hashed(self, columns: Mapping[str, Any]) -> list[HashedColumn]:
        """Those of the columns that become tokens, with the one that names a candidate first."""
        naming = [(self.name, "name")] if self.name and self.tokens else []
        return [HashedColumn.of(n, columns[n], kind) for n, kind in (*naming, *self.kinds.items())]

    def expand(self, numbers: np.ndarray, hot: np.ndarray) -> Tensor:
        """The features of rows in the form that `compact` gives. It overwrites `numbers`."""
        mean, deviation = self._scales
        (rows, count), dtype = numbers.shape, np.float32 if self.standardize else numbers.dtype
        if self.gaps:
            flags = np.isnan(numbers[:, self.gaps])
            numbers[:, self.gaps] = np.where(flags, mean[self.gaps], numbers[:, self.gaps])
        if self.standardize:
            numbers -= mean.astype(numbers.dtype)
            numbers /= deviation.astype(numbers.dtype)
        if self.size == count:
            return torch.from_numpy(numbers.astype(dtype, copy=False))
        size = rows * self.size * np.dtype(dtype).itemsize
        check_memory("rows", f"{rows:,} rows of {self.size:,} features", size, "take fewer at once")
        encoded = np.zeros((rows, self.size), dtype)
        encoded[:, :count] = numbers
        if self.gaps:
            encoded[:, count : count + len(self.gaps)] = flags
        encoded[np.arange(rows)[:, None], np.maximum(hot, ~hot)] = hot >= 0
        return torch.from_numpy(encoded)

    def _numbers(self, columns: Sequence[Any], size: int) -> np.ndarray:
        """(p, B) numbers. Where a column had no gaps, and so has no flag, a gap is the mean."""
        read = [
            cells
            if isinstance(cells, tuple) and NUMBERS.issuperset(map(type, cells))
            else as_numbers(name, as_cells(cells), required=False)
            for name, cells in zip(self.numbers, columns, strict=True)
        ]
        try:
            numbers = np.array(read, dtype=np.float64).reshape(len(read), size)
        except OverflowError:
            raise ValueError("rows: expected finite numbers, got one of over 308 digits") from None
        for index in np.flatnonzero(~np.isfinite(numbers).all(1)).tolist():
            values = as_numbers(self.numbers[index], numbers[index], required=False)
            if index not in self.gaps:
                numbers[index, np.isnan(values)] = self.mean[index]
        return numbers

    @cached_property
    def _catalogue(self) -> Side:
        return open_actions(self.actions, {}) if self.tokens and self.actions else Side()

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.array(self.deviation)

    @cached_property
    def _twins(self) -> dict[str, set[str]]:
        """Each text column's spellings that several categories share, as 1.1 and 1.10 do."""
        return {
            name: {loose for loose, count in Counter(map(spelling, texts)).items() if count > 1}
            for name, texts in self.categories.items()
        }

    @cached_property
    def _places(self) -> dict[str, tuple[int, dict[str, int]]]:
        """Each text column's first feature, and each category's, as written or respelt."""
        places, first = {}, len(self.numbers) + len(self.gaps)
        for name, texts in self.categories.items():
            exact = {text: place for place, text in enumerate(texts, first)}
            places[name] = first, {spelling(text): place for text, place in exact.items()} | exact
            first += len(texts)
        return places


def as_numbers(name: str, cells: np.ndarray, required: bool = True) -> np.ndarray:
    """A column that must hold finite numbers, in float64. True is 1; a gap may be NaN."""
    if cells.ndim != 1 or (values := read_numbers(cells)) is None:
        column = parse(name, cells, categorical=True)
        texts = column.categories or ()
        numbers = {text: TRUTHS.get(text.casefold(), read_number(text)) for text in texts}
        column.refuse(column.where(lambda text: numbers[text] is None), "a number")
        values = np.array(list(numbers.values()), dtype=np.float64)[column.values]
    wrong = ~np.isfinite(values) if required else np.isinf(values)
    Column(name, values, cells=cells).refuse(wrong, "a number")
    return values
