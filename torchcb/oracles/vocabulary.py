"""Slots for keys that come and go."""

import torch
from torch import Tensor

from torchcb.core import Float64

#: A key keeps its slot until it has been missing for this many rounds.
PATIENCE = 20_000


class Vocabulary(Float64):
    """Numbers int64 keys from 0, as they arrive. Once full, it reuses the slots of idle ones."""

    keys: Tensor
    seen: Tensor  # when each key last came

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        for name in ("keys", "seen"):
            self.register_resizable(name, torch.zeros(0, dtype=torch.int64))

    def __len__(self) -> int:
        return self.keys.shape[0]

    def find(self, keys: Tensor) -> Tensor:
        """Each key's slot, or -1."""
        if not len(self):
            return torch.full_like(keys, -1)
        known, slots = self.keys.sort()
        places = torch.searchsorted(known, keys.contiguous()).clamp_max(len(self) - 1)
        return slots[places].where(known[places] == keys, -1)

    def admit(self, keys: Tensor, now: int) -> Tensor:
        """Take (n,) keys, as far as there is room. Returns the slots that have a new key."""
        slots = self.find(keys)
        self.seen[slots[slots >= 0]] = now
        if not len(new := keys[slots < 0].unique()):
            return new
        more = new.new_full((min(len(new), self.capacity - len(self)),), now - PATIENCE)
        self.keys, self.seen = torch.cat([self.keys, more]), torch.cat([self.seen, more])
        free = (self.seen <= now - PATIENCE).nonzero().flatten().flip(0)[: len(new)]
        self.keys[free], self.seen[free] = new[: len(free)], now
        return free
