"""A file's bytes as text. DuckDB checks no gzip checksum, and has no Windows-1252."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from torchcb.data.database import is_gzipped

UTF8 = "utf-8"
NAME_ENCODING = (
    "pass its encoding (--encoding), such as cp1252 for Excel's or utf-16; "
    "save a workbook or an archive as CSV"
)
#: In JSON, an escaped backslash or a pair of surrogates; or else, as the group, half of a pair.
SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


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
    """The text, with no byte-order mark and one kind of line end. UTF-8's mark beats `encoding`."""
    with _intact(path), _open(path, "rb") as start:
        encoding = UTF8 if is_utf8(encoding) or start.read(3) == codecs.BOM_UTF8 else encoding
    try:
        with _intact(path), _open(path, "rt", encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise ValueError(f"{path}: it is not {encoding.upper()} text; {NAME_ENCODING}") from error


@contextmanager
def without_lone_surrogates(path: Path) -> Iterator[Path]:
    """A copy of JSON Lines that spells out half an emoji, which JSON allows and DuckDB does not."""
    with TemporaryDirectory() as folder:
        copy = Path(folder, "copy.jsonl")
        with _intact(path), _open(path, "rb") as lines, copy.open("wb") as file:
            for line in lines:
                file.write(SURROGATE.sub(lambda m: b"\\" + m[1] if m[1] else m[0], line))
        yield copy


def check_gzip(path: Path) -> None:
    """Refuse a gzipped file that was cut short, or that does not match its checksum."""
    with _intact(path), gzip.open(path) as file:
        while file.read(2**20):
            pass


def _open(path: Path, mode: str, encoding: str | None = None) -> Any:
    return (gzip.open if is_gzipped(path) else open)(path, mode, encoding=encoding)


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: it is damaged, so copy it again ({error})") from error
