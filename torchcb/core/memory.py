"""How much is held in memory at once."""

from functools import cache

import psutil

#: The most numbers that a model holds at once for a tile of rows. Small tiles stay in the cache.
TILE = 2**20


@cache
def memory_limit() -> int:
    """Half of the machine's memory, in bytes. The rest is for the data and for working copies."""
    return psutil.virtual_memory().total // 2


def check_memory(name: str, request: str, size: float, advice: str = "") -> None:
    """Refuse `request`, which needs `size` bytes, before any of them is allocated."""
    if size > (limit := memory_limit()):
        raise ValueError(
            f"{name}: {request} would need {size / 2**30:,.1f} GiB, over the limit of "
            f"{limit / 2**30:,.1f} GiB (half of this machine's memory){advice and '; '}{advice}"
        )
