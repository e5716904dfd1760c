"""The ids under which decisions wait for their rewards."""

import secrets
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torchcb.serving.store import Store


def new_ids(first: int, count: int) -> list[str]:
    """Random, so that no twin server repeats them, and in order, which keeps their index cheap."""
    token = f"{first:010x}{secrets.token_hex(8)}"
    return [f"{token}-{row}" for row in range(count)]


def as_ids(ids: Any) -> list[str]:
    return [_as_text("ids", id) for id in _listed(ids)]


def check_unused(ids: list[str], store: Store) -> None:
    """Refuse the caller's own ids if one is pending, has a remembered answer, or is given twice."""
    seen: set[str] = set()
    for id in ids:
        if id in seen or store.is_open(id) or store.answer(id):
            raise ValueError(f"ids: expected new ones, got {id!r:.80} again")
        seen.add(id)


def one_each(name: str, given: Any, size: int) -> list[str | None]:
    """A text or None for each of `size` rounds. Whole numbers become texts."""
    if given is None:
        return [None] * size
    if len(listed := _listed(given)) != size:
        raise ValueError(f"{name}: expected one for each of {size} rounds, got {len(listed)}")
    return [None if each is None else _as_text(name, each) for each in listed]


def _listed(given: Any) -> Sequence[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return given if isinstance(given, list | tuple | range) else [given]


def _as_text(name: str, value: Any) -> str:
    if not isinstance(value, str | Integral):
        raise ValueError(f"{name}: expected texts or whole numbers, got {value!r:.60}")
    return str(value)
