"""What the 64 bits of a token mean. Saved agents depend on it, so it never changes.

The low 15 bits are a hash of the token's field, which is a column or a part of one. The next is
set if the token stands for a number. The high 48 are a hash of the field and the value.
"""

from functools import lru_cache
from hashlib import blake2b

from torch import Tensor

FIELDS = NUMBER = 2**15


def token(field: str, value: str) -> int:
    """The token of one value of a field. It is never 0."""
    return _hash(f"{field}\0{value}") >> 16 << 16 | _field(field)


@lru_cache(2**14)
def number_token(field: str) -> int:
    """The token whose weight is the field's number."""
    return token(field, "") | NUMBER


def field_of(tokens: Tensor) -> Tensor:
    """Below 2 `FIELDS`. A column's numbers are another field than its values."""
    return tokens & 2 * FIELDS - 1


def is_number(tokens: Tensor) -> Tensor:
    return (tokens & NUMBER).bool()


def mixed(keys: Tensor) -> Tensor:
    """A one-to-one map of int64 that spreads each bit over the high half. Products wrap around."""
    return (keys ^ keys >> 32 & 2**32 - 1) * 0x2545F4914F6CDD1D


@lru_cache(2**14)
def _field(name: str) -> int:
    return _hash(name) % (FIELDS - 1) + 1


def _hash(text: str) -> int:
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
