"""A file's bytes as text. DuckDB checks no gzip checksum, and has no Windows-1252."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from torchcb.data.database import is_gzipped

UTF8 = "utf-8"
NAME_ENCODING = (
    "pass its encoding (--encoding), such as cp1252 for Excel's or utf-16; "
    "save a workbook or an archive as CSV"
)


def is_utf8(encoding: str) -> bool:
    """Whether this is a name of UTF-8. A name of no text encoding is refused."""
    try:
        "".encode(encoding)
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"encoding: expected one such as utf-8, cp1252 or utf-16, got {encoding!r}"
        ) from error
    return codecs.lookup(encoding).name in (UTF8, "utf-8-sig")


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text, with no byte-order mark and one kind of line end."""
    codec = UTF8 if is_utf8(encoding) else encoding
    try:
        with (
            _intact(path),
            (gzip.open if is_gzipped(path) else open)(path, "rt", encoding=codec) as file,
        ):
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise ValueError(f"{path}: it is not {encoding.upper()} text; {NAME_ENCODING}") from error


def check_gzip(path: Path) -> None:
    """Refuse a gzipped file that was cut short, or that does not match its checksum."""
    with _intact(path), gzip.open(path) as file:
        while file.read(2**20):
            pass


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: it is damaged, so copy it again ({error})") from error
