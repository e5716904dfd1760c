"""How much is held in memory at once: the limit on a request, and tiles of a large batch."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

from torchcb.core.records import Context

#: The most numbers that a model holds at once for a tile of rows. Small tiles stay in the cache.
TILE = 2**20
#: Where a control group keeps its limit, by its controllers: none in version 2.
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@cache
def memory_limit() -> int:
    """Half of the memory that this process may use, in bytes. The rest is for working copies."""
    return min([psutil.virtual_memory().total, *cgroup_limits(), *resource_limits()]) // 2


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """On Linux, the memory limits of this process's control groups: a container's, or a job's."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if name := LIMIT_FILES.get(controllers):
                own = Path(group.lstrip("/"))
                for place in (own, *own.parents):
                    with suppress(OSError, ValueError):  # no such group here, or "max"
                        yield int((root / "sys/fs/cgroup" / controllers / place / name).read_text())


def resource_limits() -> Iterator[int]:
    """On Linux, what is left under `ulimit -v` and `ulimit -d`."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size


def check_memory(name: str, request: str, size: float, advice: str = "") -> None:
    """Refuse `request`, which needs `size` bytes, before any of them is allocated."""
    if size > (limit := memory_limit()):
        raise ValueError(
            f"{name}: {request} would need {size / 2**30:,.1f} GiB, over the limit of "
            f"{limit / 2**30:,.1f} GiB (half of this process's memory){advice and '; '}{advice}"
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
