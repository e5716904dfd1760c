"""The ids under which decisions wait for their rewards."""

import secrets
from numbers import Integral
from typing import Any

from torchcb.serving.store import Store


def new_ids(first: int, count: int) -> list[str]:
    """Random, so that no twin server repeats them, and in order, which keeps their index cheap."""
    token = f"{first:010x}{secrets.token_hex(8)}"
    return [f"{token}-{row}" for row in range(count)]


def as_ids(ids: Any) -> list[str]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids = ids if isinstance(ids, list | tuple | range) else [ids]
    for id in ids:
        if not isinstance(id, str | Integral):
            raise ValueError(f"ids: expected texts or whole numbers, got {id!r:.60}")
    return list(map(str, ids))


def unused(given: Any, size: int, pending: Store) -> list[str]:
    """The caller's own ids for `size` rounds, if none is pending or given twice."""
    if len(ids := as_ids(given)) != size:
        raise ValueError(f"ids: expected one for each of {size} rounds, got {len(ids)}")
    seen: set[str] = set()
    for id in ids:
        if id in seen or id in pending:
            raise ValueError(f"ids: expected new ones, got {id!r} again")
        seen.add(id)
    return ids
