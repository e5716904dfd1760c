"""A bounded memory of recent rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.checks import check_count

MAX_BYTES = 2**30


class Replay(Float64):
    """The latest rows of some named columns, in a ring that grows as it fills.

    It holds `capacity` rows, or as many as fit in 1 GiB if that is fewer. Each column keeps
    the dtype of its first rows.
    """

    count: int

    def __init__(self, capacity: int, *columns: str) -> None:
        super().__init__()
        self.capacity, self.columns = check_count("capacity", capacity), columns
        self.register_number("count", 0)
        for name in columns:
            self.register_resizable(name, torch.empty(0))

    def __len__(self) -> int:
        return min(self.count, self._stores()[0].shape[0])

    def __getitem__(self, rows: Tensor | slice) -> list[Tensor]:
        stores = self._stores()
        if isinstance(rows, slice):
            return [store[: len(self)][rows] for store in stores]
        return [store.index_select(0, rows) for store in stores]

    @property
    def width(self) -> int:
        """The numbers in one row."""
        return sum(store.shape[1:].numel() for store in self._stores())

    def latest(self, count: int) -> Tensor:
        """The places of the last `count` rows, or of all that remain of them, oldest first."""
        size, device = len(self), self._stores()[0].device
        return torch.arange(self.count - min(count, size), self.count, device=device) % max(size, 1)

    def add(self, *batch: Tensor) -> Callable[[], None]:
        """Store one (B, ...) tensor for each column, over the oldest rows once full.

        Returns a function that takes this call back.
        """
        count, before = self.count, self._stores()
        for name, store, rows in zip(self.columns, before, batch, strict=True):
            if count and _kind(store) != _kind(rows):
                raise changed(name, store, rows)
        size, total, device = before[0].shape[0], count + batch[0].shape[0], batch[0].device
        limit = size  # a ring that has wrapped keeps its length
        if count <= size < total:
            row_bytes = sum(rows[0].nbytes for rows in (before if count else batch))
            limit = max(1, size, min(self.capacity, MAX_BYTES // row_bytes))
        if total - count > limit:
            batch = tuple(rows[-limit:] for rows in batch)
        places = torch.arange(total - batch[0].shape[0], total, device=device) % limit
        replaced = []
        for name, store, rows in zip(self.columns, before, batch, strict=True):
            if size < min(total, limit):
                grown = (store if count else rows).new_zeros(min(2 * total, limit), *rows.shape[1:])
                if count:
                    grown[:size] = store
                setattr(self, name, store := grown)
            else:
                replaced.append((store, store.index_select(0, places)))
            store.index_copy_(0, places, rows if rows.dtype == store.dtype else rows.to(store))
        self.count = total

        def undo() -> None:
            for store, rows in replaced:
                store.index_copy_(0, places, rows)
            for name, store in zip(self.columns, before, strict=True):
                setattr(self, name, store)
            self.count = count

        return undo

    def _stores(self) -> list[Any]:
        return [*self._buffers.values()]


def changed(name: str, store: Tensor, rows: Tensor) -> ValueError:
    return ValueError(f"{name}: expected {_describe(store)} as before, got {_describe(rows)}")


def _kind(rows: Tensor) -> tuple[object, torch.Size]:
    return "floats" if rows.is_floating_point() else rows.dtype, rows.shape[1:]


def _describe(rows: Tensor) -> str:
    numbers, shape = _kind(rows)
    return f"rows of {numbers} with shape {tuple(shape)}"
