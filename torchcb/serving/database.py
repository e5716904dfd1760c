"""A SQLite database whose commits survive a power cut, and whose errors name their cause."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PRAGMAS = (
    # Set first, this keeps the write-ahead log's index in memory, and other programs out.
    "locking_mode = EXCLUSIVE",
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # on macOS, a plain fsync stops at the drive's cache
    "secure_delete = OFF",
    f"journal_size_limit = {2**24}",
    f"cache_size = -{2**16}",  # in KiB
)
DISK_ERRORS = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_CANTOPEN: errno.EIO,
    sqlite3.SQLITE_READONLY: errno.EROFS,
}


def connect(path: Path | None) -> sqlite3.Connection:
    """A connection to the file, or to memory, for any one thread at a time."""
    if path is not None:
        with suppress(FileExistsError):  # SQLite gives the write-ahead log the same permissions
            path.touch(0o600, exist_ok=False)
    with explaining(path):
        name = ":memory:" if path is None else path.absolute()
        connection = sqlite3.connect(name, 0, isolation_level=None, check_same_thread=False)
        try:
            for pragma in PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
    return connection


@contextmanager
def explaining(path: Path | None) -> Iterator[None]:
    """Raise a disk's fault as an OSError, and a damaged or busy file as a ValueError."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in DISK_ERRORS:
            raise OSError(DISK_ERRORS[code], str(error), str(path)) from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise ValueError(f"folder: {path} is damaged, or torchcb did not write it") from error
        if code == sqlite3.SQLITE_BUSY:
            raise ValueError(
                f"folder: {path} is open in another program, or was when this process was forked"
            ) from error
        raise
