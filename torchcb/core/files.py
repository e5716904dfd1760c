"""Files that are replaced whole or not at all, locked folders, and short digests of data."""

import os
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil
from torch import Tensor


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on disk.

    It has the permissions of the file that it replaces, unless it is `private` to its owner.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        with naming(path), open(partial, "w+b", opener=_private if private else None) as file:
            if path.exists() and not private:
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def keep_previous(path: Path, previous: Path) -> None:
    """Give a file a second name before it is replaced, if it exists and the disk has hard links."""
    with suppress(OSError):
        previous.unlink(missing_ok=True)
        previous.hardlink_to(path)


def remove_abandoned(folder: Path, pattern: str, locked: bool = False) -> None:
    """Delete what processes have left that were killed while `replacing` files of this pattern.

    Unless the caller has `locked` the folder, that of a process which may still run is spared.
    """
    for partial in folder.glob(f".{pattern}.*.partial"):
        process = partial.name.split(".")[-2].partition("-")[0]
        if locked or (process.isdecimal() and not psutil.pid_exists(int(process))):
            partial.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file's name to an error that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def locking(folder: Path, busy: str) -> Iterator[None]:
    """Keep others out of a folder. If it is taken already, raise ValueError with the text `busy`.

    The lock ends with its process, however that ends, and any thread may release it. To hold it
    beyond one block, enter it on an ExitStack.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(busy) from None
    try:
        yield
    finally:
        lock.release()


def digest(*arrays: Any) -> str:
    """A checksum that tells one data set from another."""
    total = 0
    for array in arrays:
        array = array.numpy(force=True) if isinstance(array, Tensor) else array
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return f"checksum {total:08x}"
