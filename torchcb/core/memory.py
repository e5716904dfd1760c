"""The one limit on what a single request may allocate."""

from functools import cache

import psutil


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
