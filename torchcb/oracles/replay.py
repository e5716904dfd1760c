"""A bounded memory of recent rows."""

import torch
from torch import Tensor

from torchcb.core import Stateful
from torchcb.core.checks import check_count

MAX_BYTES = 2**30


class Replay(Stateful):
    """The latest rows of some named columns, in a ring that grows as it fills.

    It holds `capacity` rows, or as many as fit in 1 GiB if that is fewer.
    """

    count: int

    def __init__(self, capacity: int, *columns: str) -> None:
        super().__init__()
        self.capacity, self.columns = check_count("capacity", capacity), columns
        self.register_number("count", 0)
        for name in columns:
            self.register_resizable(name, torch.empty(0))

    def __len__(self) -> int:
        return min(self.count, len(self._buffers[self.columns[0]]))  # type: ignore[arg-type]

    def __getitem__(self, rows: Tensor | slice) -> list[Tensor]:
        return [getattr(self, name)[: len(self)][rows] for name in self.columns]

    def add(self, *batch: Tensor) -> None:
        """Store one (B, ...) tensor for each column, over the oldest rows once full."""
        stores = [getattr(self, name) for name in self.columns]
        for name, store, rows in zip(self.columns, stores, batch, strict=True):
            if self.count and _kind(store) != _kind(rows):
                raise ValueError(f"{name}: expected {_kind(store)} as before, got {_kind(rows)}")
        row_bytes = sum(rows[0].nbytes for rows in batch)
        limit = max(1, min(self.capacity, MAX_BYTES // row_bytes))
        total = self.count + len(batch[0])
        kept = min(len(batch[0]), limit)
        places = torch.arange(total - kept, total, device=batch[0].device) % limit
        for name, store, rows in zip(self.columns, stores, batch, strict=True):
            if len(store) < min(total, limit):
                grown = rows.new_zeros(min(2 * total, limit), *rows.shape[1:])
                if self.count:
                    grown[: len(store)] = store
                setattr(self, name, store := grown)
            store[places] = rows[-kept:].to(store.dtype)
        self.count = total


def _kind(rows: Tensor) -> str:
    numbers = "floats" if rows.is_floating_point() else rows.dtype
    return f"rows of {numbers} with shape {tuple(rows.shape[1:])}"
