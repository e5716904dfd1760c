"""How much is held in memory at once: the limit on a request, and tiles of a large batch."""

from functools import cache

import psutil
import torch
from torch import Tensor

from torchcb.core.records import Context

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


def tile_rows(width: int) -> int:
    """How many rows of `width` numbers make a tile. At least one."""
    return max(1, TILE // width)


def slices(rows: int, width: int) -> list[slice]:
    """At least one slice, together covering these rows, for `width` numbers a row."""
    size = tile_rows(width)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def in_tiles(context: Context, width: int) -> list[Context]:
    """The context in parts, for `width` numbers a round, or for each action that has features."""
    actions = 1 if context.action_features is None else context.action_features.shape[1]
    return context.split(tile_rows(width * max(1, actions)))


def joined(tiles: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a single tile."""
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim)
