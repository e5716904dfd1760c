"""Decisions that wait for their rewards, each packed into a few bytes of its own."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Decision
from torchcb.core.tensor_dict import nested

EXTRA = "extras."


class Batch(NamedTuple):
    """Decisions of one shape. Batches may differ in shape, as when K varies.

    Attributes:
        layout: JSON that lists the name, type and shape of each of a record's fields.
        rewards: None for a decision that has none yet.
    """

    layout: str
    ids: Sequence[str]
    times: Sequence[float]
    records: Sequence[bytes]
    rewards: Sequence[float | None]


def to_columns(decision: Decision) -> dict[str, Tensor]:
    """Every (B, ...) tensor of a decision, by name."""
    parts = decision.context.tensors()
    parts |= {name: getattr(decision, name) for name in ("action", "propensity", "probs")}
    return parts | {EXTRA + name: extra for name, extra in decision.extras.items()}


def from_columns(columns: Mapping[str, Tensor]) -> Decision:
    """The decision that `to_columns` took apart."""
    parts: dict[str, Any] = dict(columns)
    extras = {n.removeprefix(EXTRA): parts.pop(n) for n in columns if n.startswith(EXTRA)}
    action, propensity, probs = parts.pop("action"), parts.pop("propensity"), parts.pop("probs")
    return Decision(Context(**nested(parts)), action, propensity, probs, extras)


def joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Each run of batches with one layout, as one."""
    for layout, run in groupby(batches, lambda batch: batch.layout):
        _, *columns = zip(*run, strict=True)
        yield Batch(layout, *(list(chain.from_iterable(column)) for column in columns))


def pack(decision: Decision) -> tuple[str, list[bytes]]:
    """The layout of a decision's rounds, and the record of each."""
    arrays = {name: _as_array(column) for name, column in to_columns(decision).items()}
    layout = json.dumps([(name, a.dtype.str, a.shape[1:]) for name, a in arrays.items()])
    records = np.empty(len(decision), record_type(layout))
    for name, part in arrays.items():
        records[name] = part
    return layout, records.view(f"V{records.itemsize}").tolist()


def unpack(layout: str, records: Iterable[bytes]) -> Decision:
    """The decision whose rounds are in these records, which may be joined."""
    table = np.frombuffer(b"".join(records), dtype := record_type(layout))
    return from_columns({name: torch.from_numpy(table[name].copy()) for name in dtype.names or ()})


@lru_cache(maxsize=1024)
def record_type(layout: str) -> np.dtype:
    return np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(layout)])


def _as_array(column: Tensor) -> np.ndarray:
    return (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
