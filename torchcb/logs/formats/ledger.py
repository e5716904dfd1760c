"""A ledger's log of raw rows and named actions."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcb.core import Requests
from torchcb.core.memory import check_memory
from torchcb.data import Column, Schema
from torchcb.data.schema import as_numbers
from torchcb.data.text import UTF8, opened
from torchcb.logs.fields import stack
from torchcb.logs.formats.lines import Lines
from torchcb.logs.formats.tables import Roles, Source, outcomes
from torchcb.logs.raw import RawRows, objects
from torchcb.logs.times import as_times
from torchcb.serving.journal import DIGEST, FORMAT, MARK, NAMED_FORMAT
from torchcb.storage import saving

IS_RAW = re.compile(rf'"{MARK}": ?{NAMED_FORMAT}\b')
#: Parsed lines take up to about this many times their text.
GROWTH = 8


def is_raw(path: Path) -> bool:
    """Whether it is a ledger's log, and has any line with a raw row."""
    if not path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return False
    with opened(path, UTF8) as file:
        first = file.readline()
        return f'"{MARK}"' in first and (
            bool(IS_RAW.search(first)) or any(map(IS_RAW.search, file))
        )


def has_requests(columns: Mapping[str, np.ndarray]) -> bool:
    return {MARK, "context", "actions"} <= columns.keys()


def read_columns(lines: Lines, schema: Schema | None) -> dict[str, np.ndarray]:
    """A column for each key. A table library would give every row the columns of all the others."""
    check_memory(str(lines.path), "its lines", GROWTH * len(lines.text), "use a part of the file")
    records: list[dict[str, Any]] = []
    for first, stop in lines.blocks():
        for number, line in enumerate(lines.span(first, stop).split(b"\n"), first):
            if line.strip():
                try:
                    records.append(dict(json.loads(line)))
                except (ValueError, TypeError, RecursionError):
                    raise lines.error(number, "expected one whole JSON object") from None
    if any(record.get(MARK) == FORMAT for record in records):
        _encode_like_the_rest(records, lines.path, schema)
    names = dict.fromkeys(name for record in records for name in record)
    return {name: objects([record.get(name) for record in records]) for name in names}


def read(columns: dict[str, np.ndarray], roles: Roles, options: dict[str, Any]) -> Source:
    """`features`, `drop` and `cluster` name the columns of the raw rows."""
    version = Column(MARK, as_numbers(MARK, columns[MARK]))
    version.refuse(
        version.values != NAMED_FORMAT,
        f"format {NAMED_FORMAT}",
        "; read the file with Log.from_file",
    )
    rows = RawRows.of(_requests(columns["context"].tolist(), columns["actions"].tolist()))
    named = replace(roles, features=None, drop=(), cluster=None).among(list(columns))
    parts = outcomes(columns, named) | {"cluster": roles.cluster}
    parts["features"] = rows.chosen(roles.features, roles.drop)
    parts["action"] = as_numbers(named.action, columns[named.action])
    for role in ("target", "model", "probs", "mask"):
        given = getattr(named, role)
        parts[role] = (
            stack(given, columns[given], ragged=True)[0] if isinstance(given, str) else given
        )
    parts["time"] = as_times(named.time or False, columns)._replace(columns=())
    return Source(options | parts, {})


def _requests(rows: list[Any], offers: list[Any]) -> Requests:
    """Checked. A run of rounds with the same actions shares one list, which is encoded once."""
    requests = Requests([], [])
    for number, (row, offer) in enumerate(zip(rows, offers, strict=True)):
        same = number > 0 and offer == offers[number - 1]
        try:
            request = Requests.of([row], ["same"] if same else [offer])
        except ValueError as error:
            raise ValueError(f"log: in its row {number + 1}, {error}") from None
        requests.rows += request.rows
        requests.actions += requests.actions[-1:] if same else request.actions
    return requests


def _encode_like_the_rest(records: list[dict[str, Any]], path: Path, schema: Schema | None) -> None:
    """Where some lines hold only x, the raw ones become such lines, by the agent's schema."""
    if schema is None and (checkpoint := path.with_name("checkpoint.pt")).is_file():
        schema = Schema.from_plain(saving.read(checkpoint).get("schema", {}))
    if not (schema and schema.actions) or schema.tokens:
        raise ValueError(
            f"{path}: some of its lines hold raw rows and some encoded ones; pass the schema of "
            "the ledger's agent, or read each kind from a file of its own"
        )
    raw = [record for record in records if record.get(MARK) == NAMED_FORMAT]
    requests = _requests(
        [r.pop("context", None) for r in raw], [r.pop("actions", None) for r in raw]
    )
    names, places = RawRows.of(requests).catalogue(schema.actions)
    offers = np.split(places, np.cumsum(list(map(len, requests.actions)))[:-1])
    for record, x, offer in zip(raw, schema.encode(requests.rows).tolist(), offers, strict=True):
        probs, mask = np.zeros(len(names)), np.zeros(len(names), bool)
        probs[offer], mask[offer] = record["probs"], True
        record |= {"x": x, "action": int(offer[record["action"]]), "probs": probs, "mask": mask}
        record |= {MARK: FORMAT, DIGEST: schema.digest}
    # Its schema may have taken new actions since the other lines were written.
    counts = {len(record.get("probs") or ()) for record in records if "name" not in record}
    earlier = {replace(schema, actions=schema.actions[:count]).digest for count in counts}
    for record in records:
        record[DIGEST] = schema.digest if record.get(DIGEST) in earlier else record.get(DIGEST)
