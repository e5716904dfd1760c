"""Decisions that wait for their rewards, each packed into a few bytes of its own."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Decision

EXTRA = "extras."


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
    """Single decisions by id, oldest first. Their shapes may differ, as when K varies."""

    def __init__(self) -> None:
        #: Each id's time, layout and packed row.
        self.rows: OrderedDict[str, tuple[float, str, bytes]] = OrderedDict()

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, id: str) -> bool:
        return id in self.rows

    def add(self, ids: Sequence[str], decision: Decision, time: float) -> None:
        arrays = {name: _as_array(column) for name, column in to_columns(decision).items()}
        layout, dtype = _layout(
            json.dumps([(name, part.dtype.str, part.shape[1:]) for name, part in arrays.items()])
        )
        records = np.empty(len(ids), dtype)
        for name, part in arrays.items():
            records[name] = part
        for id, row in zip(ids, records.view(f"V{dtype.itemsize}").tolist(), strict=True):
            self.rows[id] = time, layout, row

    def older(self, window: float, now: float, limit: int) -> list[str]:
        """The first `limit` ids that have waited for at least `window`."""
        due = takewhile(lambda entry: entry[1][0] + window <= now, self.rows.items())
        return [id for id, _ in islice(due, limit)]

    def batches(self, ids: Sequence[str]) -> Iterator[tuple[list[str], list[float], Decision]]:
        """The ids, times and decision of each run of one shape."""
        for layout, run in groupby(ids, lambda id: self.rows[id][1]):
            group, dtype = list(run), _layout(layout)[1]
            times, _, rows = zip(*(self.rows[id] for id in group), strict=True)
            records = np.frombuffer(b"".join(rows), dtype)
            columns = {name: torch.from_numpy(records[name].copy()) for name in dtype.names or ()}
            yield group, list(times), from_columns(columns)

    def remove(self, ids: Sequence[str]) -> None:
        for id in ids:
            del self.rows[id]

    def state_dict(self) -> dict[str, Any]:
        # One text and one tensor load far faster than a million small objects.
        layouts: dict[str, int] = {}
        entries = self.rows.values()
        kinds = [layouts.setdefault(layout, len(layouts)) for _, layout, _ in entries]
        index = list(self.rows), [entry[0] for entry in entries], kinds, list(layouts)
        packed = np.frombuffer(bytearray().join(entry[2] for entry in entries), np.uint8)
        return {"index": json.dumps(index), "rows": torch.from_numpy(packed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ids, times, kinds, layouts = json.loads(state["index"])
        layouts, packed = list(map(_layout, layouts)), state["rows"].numpy().data
        self.rows, end = OrderedDict(), 0
        for id, time, kind in zip(ids, times, kinds, strict=True):
            layout, dtype = layouts[kind]
            start, end = end, end + dtype.itemsize
            self.rows[id] = time, layout, bytes(packed[start:end])


@lru_cache(maxsize=1024)
def _layout(text: str) -> tuple[str, np.dtype]:
    """One shared copy of the text that lists a row's fields, and their record type."""
    return text, np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(text)])


def _as_array(column: Tensor) -> np.ndarray:
    return (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
