"""The log that a ledger writes: one line of JSON for each settled decision."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from torchcb.core import Decision
from torchcb.logs.pending import EXTRA, to_columns

#: Every line has this key, whose value is the format's version.
MARK, FORMAT = "torchcb_log", 1


def lines(ids: Sequence[str], times: Sequence[float], decision: Decision, reward: Tensor) -> bytes:
    tensors = {"reward": reward} | to_columns(decision)
    columns = {"id": ids, "time": times, MARK: [FORMAT] * len(ids)}
    columns |= {name: part.tolist() for name, part in tensors.items() if not name.startswith(EXTRA)}
    encode = json.JSONEncoder(separators=(",", ":")).encode
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return "".join(encode(row) + "\n" for row in rows).encode()


def write_at(path: Path, size: int, text: bytes = b"", sync: bool = False) -> int:
    """Keep the file's first `size` bytes, and put `text` after them. Returns its new size."""
    with path.open("ab") as file:
        if file.tell() < size:
            raise ValueError(
                f"{path}: expected the {size:,} bytes that the ledger wrote, got {file.tell():,}; "
                "put the log back"
            )
        if file.tell() > size:
            file.truncate(size)
        file.write(text)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    return size + len(text)
