"""The log that a ledger writes: one line of JSON for each settled decision."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Decision, Requests
from torchcb.core.files import naming
from torchcb.data import Column, Schema, find, parse
from torchcb.data.schema import as_numbers
from torchcb.serving.jsons import from_json, to_json
from torchcb.serving.pending import EXTRA, Batch, from_columns, pack, to_columns
from torchcb.serving.slates import slate_of

#: Every line has this key, whose value is the format's version: 1 for tensors, 2 for raw requests.
MARK, FORMAT, NAMED_FORMAT = "torchcb_log", 1, 2
#: Those of format 1 have this one too, the digest of the agent's schema, or "" if it has none.
DIGEST = "torchcb_schema"
#: When the agent learned the line, on the clock of its "time". Older lines do not say.
SETTLED = "settled"
NOT_COLUMNS = {"id", "time", SETTLED, "reward", MARK, DIGEST, "name", "context", "actions"}
NOT_COLUMNS |= {"slate", "interval", "seen"}
BINARY = getattr(os, "O_BINARY", 0)  # Windows alone has it


def lines(
    ids: Sequence[str],
    times: Mapping[str, Sequence[object]],
    decision: Decision,
    reward: Tensor,
    schema: Schema | None,
    interval: tuple[float, float] | None = None,
) -> bytes:
    tensors = {"reward": reward.nan_to_num(0)} | to_columns(decision)
    columns = {"id": ids, **times, MARK: [FORMAT] * len(ids)}
    columns[DIGEST] = [schema.digest if schema else ""] * len(ids)
    columns |= {name: part.tolist() for name, part in tensors.items() if not name.startswith(EXTRA)}
    columns |= {"interval": [interval] * len(ids)} if interval else {}
    return _as_lines(columns | _places(ids, decision, reward))


def named_lines(
    ids: Sequence[str],
    times: Mapping[str, Sequence[object]],
    decision: Decision,
    reward: Tensor,
    stored: Iterable[tuple[int, bytes, bytes, bytes, bytes]],
) -> bytes:
    """`stored` is what `named.fields` gives, which has each row and its actions as JSON already."""
    counts, _, _, rows, offers = zip(*stored, strict=True)
    columns: dict[str, Sequence[object]] = {
        "id": ids,
        **times,
        MARK: [NAMED_FORMAT] * len(ids),
        "reward": reward.nan_to_num(0).tolist(),
        "action": decision.action.tolist(),
        "name": decision.names,
        "propensity": decision.propensity.tolist(),
        "probs": [probs[:k] for probs, k in zip(decision.probs.tolist(), counts, strict=True)],
    }
    heads = _as_lines(columns | _places(ids, decision, reward)).splitlines()
    return b"".join(
        b'%s,"context":%s,"actions":%s}\n' % (head[:-1], row, offer)
        for head, row, offer in zip(heads, rows, offers, strict=True)
    )


def _places(ids: Sequence[str], decision: Decision, reward: Tensor) -> dict[str, Any]:
    if (place := decision.extras.get("place")) is None:
        return {}
    seen = (~reward.isnan()).int().tolist()
    return {"slate": list(map(slate_of, ids)), "position": place.tolist(), "seen": seen}


def _as_lines(columns: Mapping[str, Sequence[object]]) -> bytes:
    """The first column is "id", and none holds dicts."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    # One call is faster than one a row. Within a text, these quotation marks would be escaped.
    return to_json(rows)[1:-1].replace(b'},{"id":', b'}\n{"id":') + b"\n"


def parse_line(line: bytes, round: int) -> tuple[Batch, int | None]:
    """The decision on a line, and its round if the line has one. If not, it counts as `round`."""
    fields, requests = from_json(line), None
    if fields.get(MARK) == NAMED_FORMAT:
        requests = Requests.of(fields["context"], fields["actions"])
    values = {"round": round} | {n: value for n, value in fields.items() if n not in NOT_COLUMNS}
    if "position" in values:
        values[EXTRA + "place"] = values.pop("position")
    columns = {name: torch.from_numpy(np.array([value])) for name, value in values.items()}
    layout, records = pack(from_columns(columns, requests))
    reward = fields["reward"] if fields.get("seen", 1) else np.nan
    batch = Batch(layout, [fields["id"]], [fields["time"]], records, [reward])
    return batch, fields.get("round")


def read_digest(columns: Mapping[str, np.ndarray]) -> str | None:
    """The digest of the schema that encoded these lines. They must have one format and schema."""
    version = Column(MARK, as_numbers(MARK, columns[MARK]))
    version.refuse(version.values != FORMAT, f"format {FORMAT}", "; another torchcb wrote it")
    column = parse(DIGEST, columns[find(DIGEST, columns, "log")], categorical=True)
    digests = column.categories or [""]
    advice = "; the rows are encoded in different ways, so read each part alone"
    column.refuse(column.values != 0, f"the one schema {digests[0]!r}", advice)
    return digests[0] or None


def read_settled(columns: Mapping[str, np.ndarray], time: object) -> np.ndarray | None:
    """When each line was settled, if they go by their own `time`. By default, at that time."""
    if time != "time" or not {MARK, SETTLED} <= columns.keys():
        return None
    settled = as_numbers(SETTLED, columns[SETTLED], required=False)
    return np.fmax(settled, as_numbers("time", columns["time"]))


def write_at(path: Path, start: int, text: bytes = b"", sync: bool = False) -> int:
    """Put `text` at byte `start`, over any earlier try at it. Returns the byte where it ends."""
    with naming(path), open(os.open(path, os.O_RDWR | os.O_CREAT | BINARY, 0o600), "r+b") as file:
        if (size := file.seek(0, os.SEEK_END)) < start:
            raise ValueError(
                f"{path}: expected the {start:,} bytes that the ledger wrote, got "
                f"{size:,}; put the log back, or to go on without its lost lines, "
                "call Ledger.load(folder, short_log=True)"
            )
        file.seek(start)
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    return start + len(text)


def whole_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """The lines from byte `start` on, up to a torn one or a hole that a power cut left."""
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            yield from takewhile(lambda line: line.endswith(b"\n") and b"\0" not in line, file)
