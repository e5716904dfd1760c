"""Ledgers of formats 1 and 2, which kept their pending decisions in the checkpoint.

One transaction copies those into the database, and changes no old file. The old checkpoint then
serves as the one before the first event, so a kill at any moment leaves a folder that opens.
"""

import io
import json
import struct
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torchcb.logs.clock import Clock
from torchcb.logs.pending import Batch, joined, record_type
from torchcb.logs.store import State, Store

#: In format 2, a row starts with its time and the index of its layout.
HEAD = struct.Struct("<dI")


def is_old(ledger: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's "ledger" is of format 1 or 2."""
    return "pending" in ledger


def place(ledger: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint of today would hold as its "ledger"."""
    rows = len(ledger["pending"]["rows"])
    identity = json.dumps([ledger["clock"], ledger["logged"], ledger["counts"], rows])
    return {"identity": identity, "applied": 0, "refused": ledger["counts"]["refused"]}


def migrate(ledger: Mapping[str, Any], store: Store, saved_at: float) -> None:
    """Make the store's tables from a checkpoint, which was `saved_at` that wall-clock time."""
    clock = Clock(ledger["clock"], saved_at - ledger["clock"])
    counts = {name: ledger["counts"][name] for name in ("rewarded", "defaulted", "ignored")}
    state = State(place(ledger)["identity"], clock, log_size=ledger["logged"], **counts)
    state.decisions = state.rewarded + state.defaulted
    with store.creating(state):
        rows = _rows(ledger)
        while part := list(islice(rows, 10_000)):
            for batch in joined(part):
                store.add(batch)
                for id, reward in zip(batch.ids, batch.rewards, strict=True):
                    if reward is not None:
                        store.reward(id, reward)


def _rows(ledger: Mapping[str, Any]) -> Iterator[Batch]:
    pending, held = ledger["pending"], json.loads(ledger["held"])
    packed = io.BytesIO(pending["rows"].numpy().data)
    if "index" in pending:  # format 1 has the heads in a text, and the rewards beside their ids
        ids, times, kinds, layouts = json.loads(pending["index"])
        heads: Iterator[tuple[Any, ...]] = zip(times, kinds, strict=True)
    else:
        ids, layouts = json.loads(pending["ids"]), pending["layouts"]
        held = dict(zip(held, ledger["rewards"].tolist(), strict=True))
        heads = (HEAD.unpack(packed.read(HEAD.size)) for _ in ids)
    for id, (time, kind) in zip(ids, heads, strict=True):
        record = packed.read(record_type(layouts[kind]).itemsize)
        yield Batch(layouts[kind], [id], [time], [record], [held.get(id)])
