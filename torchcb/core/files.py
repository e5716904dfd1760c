"""Files that are replaced whole or not at all, and short digests of data."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on disk."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(*arrays: Any) -> str:
    """A checksum that tells one data set from another."""
    total = 0
    for array in arrays:
        array = array.numpy(force=True) if isinstance(array, Tensor) else array
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return f"checksum {total:08x}"
