"""The records of decisions among named actions, which hold the raw request and not its encoding.

A record is a `HEAD`, the round's numbers, each action's numbers, and then the row and the actions
as JSON. Records of one layout may differ in K, so that they are still learned together.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from torchcb.core import Requests
from torchcb.core.inputs import has_names
from torchcb.data import Schema
from torchcb.data.frames import named_columns
from torchcb.serving.jsons import from_json, to_json
from torchcb.serving.padding import Shape, fitting
from torchcb.serving.records import from_table, record_type, to_table

#: K, and the bytes of the row and of the actions.
HEAD = struct.Struct("<III")
#: Stands between the layout of a round's numbers and that of an action's.
SEPARATOR = "\n"


class DefaultOffer(list):
    """Actions that a request did not give, so that they are no part of what its retry repeats."""


def offering_all(x: Any, schema: Schema | None) -> Any:
    """Raw rows for a table's agent as `Requests` that offer its actions; any other x as it is."""
    if not (schema and schema.actions and schema.columns and has_names(x)):
        return x
    if isinstance(x, Mapping):
        size, columns = named_columns(x, schema.columns)
        if not isinstance(columns[0], tuple):  # it is a dict of columns, and not one row
            whole = {n: list(c) for n, c in x.items() if _is_column(c, size)}
            x = [{name: cells[row] for name, cells in whole.items()} for row in range(size)]
    return with_default_offer(x, schema)


def with_default_offer(rows: Any, schema: Schema) -> Requests:
    """Requests that gave no actions. They get none that another request has added."""
    requests = Requests.of(rows, schema.own_actions)
    return Requests(requests.rows, [DefaultOffer(requests.actions[0])] * len(requests))


def _is_column(cells: Any, size: int) -> bool:
    return isinstance(cells, Sized) and not isinstance(cells, str) and len(cells) == size


def is_named(layout: str) -> bool:
    return SEPARATOR in layout


def pack(columns: Mapping[str, Tensor], requests: Requests) -> tuple[str, list[bytes]]:
    """The layout of these (B, ...) columns, and each round's record. (B, K) ones lose padding."""
    shape = columns["probs"].shape
    wide = {name: column for name, column in columns.items() if column.shape[:2] == shape}
    of_round, rounds = to_table({name: c for name, c in columns.items() if name not in wide})
    of_action, actions = to_table(wide, axes=2)
    offers = {id(offer): offer for offer in requests.actions}
    texts = {key: to_json(offer) for key, offer in offers.items()}
    numbers, more = (table.reshape(len(requests), -1).view(np.uint8) for table in (rounds, actions))
    records = []
    for index, (row, offer) in enumerate(zip(requests.rows, requests.actions, strict=True)):
        row_text, offer_text = to_json(row), texts[id(offer)]
        head = HEAD.pack(len(offer), len(row_text), len(offer_text))
        own = more[index, : len(offer) * actions.itemsize].data
        records.append(b"".join((head, numbers[index].data, own, row_text, offer_text)))
    return of_round + SEPARATOR + of_action, records


def unpack(layout: str, records: bytes) -> tuple[dict[str, Tensor], Requests]:
    """What `pack` was given, from joined records. (B, K) columns are padded with zeros."""
    of_round, of_action = map(record_type, layout.split(SEPARATOR))
    counts, numbers, more, rows, texts = zip(*fields(layout, records), strict=True)
    offers = list(map(cache(from_json), texts))  # equal ones share a list
    actions = np.zeros((len(counts), max(counts)), of_action)
    actions[np.arange(max(counts)) < np.array(counts)[:, None]] = np.frombuffer(
        b"".join(more), of_action
    )
    columns = from_table(np.frombuffer(b"".join(numbers), of_round)) | from_table(actions)
    return columns, Requests(from_json(b"[" + b",".join(rows) + b"]"), offers)


def fields(layout: str, records: bytes) -> Iterator[tuple[int, bytes, bytes, bytes, bytes]]:
    """Of each joined record: K, its round's and its actions' numbers, and the two JSON texts."""
    of_round, of_action = (record_type(part).itemsize for part in layout.split(SEPARATOR))
    start = 0
    while start < len(records):
        count, row_size, offer_size = HEAD.unpack_from(records, start)
        start += HEAD.size
        yield (
            count,
            records[start : (start := start + of_round)],
            records[start : (start := start + count * of_action)],
            records[start : (start := start + row_size)],
            records[start : (start := start + offer_size)],
        )


def spans(records: Sequence[bytes]) -> Iterator[slice]:
    """Consecutive parts that can each be encoded at once."""

    def shape(record: bytes) -> Shape:
        count, *sizes = HEAD.unpack_from(record)
        return Shape(1, count, max(sizes))

    start = 0
    for run in fitting(records, shape):
        yield slice(start, start := start + len(run))
