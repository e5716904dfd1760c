"""Ledgers of formats 1 and 2, which kept their pending decisions in the checkpoint.

One transaction copies those into the database, and changes no old file. The old checkpoint then
serves as the one before the first event, so a kill at any moment leaves a folder that opens.
"""

import io
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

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


def state(ledger: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the store's `State`, apart from its clock."""
    counts = {name: ledger["counts"][name] for name in ("rewarded", "defaulted", "ignored")}
    totals = {"decisions": counts["rewarded"] + counts["defaulted"], "log_size": ledger["logged"]}
    return {"identity": place(ledger)["identity"]} | counts | totals


def pending_rows(ledger: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Each pending decision, as the fields of a `Batch` of one."""
    pending, held = ledger["pending"], json.loads(ledger["held"])
    packed = io.BytesIO(pending["rows"].numpy().data)
    if "index" in pending:  # format 1 has the heads in a text, and the rewards beside their ids
        ids, times, kinds, layouts = json.loads(pending["index"])
        heads: Iterator[tuple[Any, ...]] = zip(times, kinds, strict=True)
    else:
        ids, layouts = json.loads(pending["ids"]), pending["layouts"]
        held = dict(zip(held, ledger["rewards"].tolist(), strict=True))
        heads = (HEAD.unpack(packed.read(HEAD.size)) for _ in ids)
    fields = [
        [(name, kind, tuple(shape)) for name, kind, shape in json.loads(each)] for each in layouts
    ]
    sizes = [np.dtype(each).itemsize for each in fields]
    for id, (time, kind) in zip(ids, heads, strict=True):
        record = packed.read(sizes[kind])
        yield layouts[kind], [id], [time], [record], [held.get(id)]
