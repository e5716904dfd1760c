"""Decisions that wait for their rewards, each packed into a few bytes of its own."""

import io
import json
import struct
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Decision
from torchcb.core.memory import check_memory

EXTRA = "extras."
HEAD = struct.Struct("<dI")
#: About how many bytes Python adds to a row, with its id and its reward.
OVERHEAD = 300


def to_columns(decision: Decision) -> dict[str, Tensor]:
    """Every (B, ...) tensor of a decision, by name."""
    parts = {name: part for name, part in vars(decision.context).items() if part is not None}
    parts |= {name: getattr(decision, name) for name in ("action", "propensity", "probs")}
    return parts | {EXTRA + name: extra for name, extra in decision.extras.items()}


def from_columns(columns: Mapping[str, Tensor]) -> Decision:
    """The decision that `to_columns` took apart."""
    parts = dict(columns)
    extras = {n.removeprefix(EXTRA): parts.pop(n) for n in columns if n.startswith(EXTRA)}
    action, propensity, probs = parts.pop("action"), parts.pop("propensity"), parts.pop("probs")
    return Decision(Context(**parts), action, propensity, probs, extras)


class Pending:
    """Single decisions by id, oldest first. Their shapes may differ, as when K varies.

    A row is one `bytes`, and starts with its time and the index of its layout. So a million rows
    are saved by joining them, with no Python code run for each.
    """

    def __init__(self) -> None:
        self.rows: OrderedDict[str, bytes] = OrderedDict()
        #: The index of each text that lists a row's fields, and their record types in that order.
        self.layouts: dict[str, int] = {}
        self.types: list[np.dtype] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, id: str) -> bool:
        return id in self.rows

    def add(self, ids: Sequence[str], decision: Decision, time: float) -> None:
        arrays = {name: _as_array(column) for name, column in to_columns(decision).items()}
        kind = self._kind(json.dumps([(n, a.dtype.str, a.shape[1:]) for n, a in arrays.items()]))
        count = len(self) + len(ids)
        size = count * (self.types[kind].itemsize + OVERHEAD)
        check_memory("ledger", f"{count:,} pending decisions", size, "shorten the window")
        records = np.empty(len(ids), self.types[kind])
        for name, part in arrays.items():
            records[name] = part
        head, rows = HEAD.pack(time, kind), records.view(f"V{records.itemsize}").tolist()
        self.rows.update(zip(ids, map(head.__add__, rows), strict=True))

    def older(self, window: float, now: float, limit: int) -> list[str]:
        """The first `limit` ids that have waited for at least `window`."""
        due = takewhile(lambda id: self._head(id)[0] + window <= now, self.rows)
        return list(islice(due, limit))

    def batches(self, ids: Sequence[str]) -> Iterator[tuple[list[str], list[float], Decision]]:
        """The ids, times and decision of each run of one shape."""
        for kind, run in groupby(ids, lambda id: self._head(id)[1]):
            group, dtype = list(run), self.types[kind]
            records = np.frombuffer(b"".join(self.rows[id][HEAD.size :] for id in group), dtype)
            columns = {name: torch.from_numpy(records[name].copy()) for name in dtype.names or ()}
            yield group, [self._head(id)[0] for id in group], from_columns(columns)

    def remove(self, ids: Sequence[str]) -> None:
        for id in ids:
            del self.rows[id]

    def state_dict(self) -> dict[str, Any]:
        # A few texts and a tensor load far faster than a million small objects. Rows are never
        # reordered, so dict's own views give them in order, and faster than OrderedDict's.
        packed = np.frombuffer(bytearray().join(dict.values(self.rows)), np.uint8)
        ids = json.dumps(list(dict.keys(self.rows)))
        return {"ids": ids, "layouts": list(self.layouts), "rows": torch.from_numpy(packed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "index" in state:
            state = _with_heads(state)
        self.layouts = {text: kind for kind, text in enumerate(state["layouts"])}
        self.types = list(map(_record_type, self.layouts))
        sizes = [HEAD.size + dtype.itemsize for dtype in self.types]
        self.rows, packed, end = OrderedDict(), state["rows"].numpy().data, 0
        for id in json.loads(state["ids"]):
            start, end = end, end + sizes[HEAD.unpack_from(packed, end)[1]]
            self.rows[id] = packed[start:end].tobytes()

    def _head(self, id: str) -> tuple[float, int]:
        return HEAD.unpack_from(self.rows[id])

    def _kind(self, layout: str) -> int:
        if layout not in self.layouts:
            self.layouts[layout] = len(self.types)
            self.types.append(_record_type(layout))
        return self.layouts[layout]


def _record_type(layout: str) -> np.dtype:
    return np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(layout)])


def _with_heads(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert from format 1, whose rows are bare, with their times and layouts in a text."""
    ids, times, kinds, layouts = json.loads(state["index"])
    sizes = [_record_type(layout).itemsize for layout in layouts]
    bare, packed = io.BytesIO(state["rows"].numpy().data), bytearray()
    for time, kind in zip(times, kinds, strict=True):
        packed += HEAD.pack(time, kind) + bare.read(sizes[kind])
    rows = torch.from_numpy(np.frombuffer(packed, np.uint8))
    return {"ids": json.dumps(ids), "layouts": layouts, "rows": rows}


def _as_array(column: Tensor) -> np.ndarray:
    return (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
