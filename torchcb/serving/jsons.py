"""Compact ASCII JSON that reads back exactly. msgspec is faster, and `json` does what it cannot."""

import json
from contextlib import suppress
from typing import Any

import msgspec


def to_json(value: Any) -> bytes:
    with suppress(UnicodeEncodeError):  # half an emoji
        # msgspec writes null for a number that is not finite.
        if (text := msgspec.json.encode(value)).isascii() and b"null" not in text:
            return text
    return json.dumps(value, separators=(",", ":")).encode()


def from_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)
