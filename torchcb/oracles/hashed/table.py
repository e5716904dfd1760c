"""What the data has said about each weight, in a table of fixed size."""

import math
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.memory import check_memory


class WeightTable(Float64):
    """The data's share of each weight's precision, and of its precision times its mean.

    A key's hash picks its one slot, which also holds 24 more bits of it, so a new key never reads
    another's weight. Of two that want a slot, the one with more evidence has it, and the other's
    evidence wears that down. Only the slots in use are saved.
    """

    slots: Tensor  # (2^bits, 4): the check, the precision, the shift, and the round of the two
    groups: Tensor  # (2^bits,): each slot's group plus 1 (as int16, wrapping), or 0 if it is free
    latest: float

    def __init__(self, bits: int, half_life: float | None) -> None:
        super().__init__()
        self.bits, self.half_life = bits, half_life
        check_memory("bits", f"a table of 2^{bits} weights", 18 * 2**bits)
        self.register_buffer("slots", torch.zeros(2**bits, 4), persistent=False)
        self.register_buffer("groups", torch.zeros(2**bits, dtype=torch.int16), persistent=False)
        self.register_number("latest", -math.inf)

    def read(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The precision and the shift of each key; 0 for one that has no slot."""
        rows = self.slots.index_select(0, self._places(keys).flatten()).view(*keys.shape, 4)
        share = self._faded(rows, rows[..., 0] == _check(keys))
        return rows[..., 1] * share, rows[..., 2] * share

    def write(self, keys: Tensor, groups: Tensor, precision: Tensor, shift: Tensor) -> None:
        """Store the (n,) evidence of different keys, which are in sorted order."""
        places, check = self._places(keys), _check(keys)
        held = self.slots.index_select(0, places)
        faded = self._faded(held, held[:, 0] != check)
        rival = held[:, 1] * faded
        wins, now = precision >= rival, torch.full_like(check, self.latest if self.half_life else 0)
        worn = faded * (1 - precision / rival)
        mine = torch.stack([check, precision, shift, now], 1)
        theirs = torch.stack([held[:, 0], held[:, 1] * worn, held[:, 2] * worn, now], 1)
        # Keys of one slot are neighbours, and the first of them has its turn.
        (turns,) = places.diff(prepend=places[:1] - 1).nonzero(as_tuple=True)
        rows = mine.where(wins.unsqueeze(1), theirs).float()
        groups = (groups + 1).short().where(wins, self.groups[places])
        self.slots[places[turns]], self.groups[places[turns]] = rows[turns], groups[turns]

    def contents(self) -> tuple[Tensor, Tensor, Tensor]:
        """The group, the precision and the shift of each weight."""
        (used,) = self.groups.nonzero(as_tuple=True)
        rows = self.slots.index_select(0, used).double()
        share = self._faded(rows, torch.ones_like(used))
        return (self.groups[used] - 1).long(), rows[:, 1] * share, rows[:, 2] * share

    def rescale(self, precision: float, shift: float) -> None:
        self.slots[:, 1:3] *= self.slots.new_tensor([precision, shift])

    def _places(self, keys: Tensor) -> Tensor:
        return (keys >> 64 - self.bits) + 2 ** (self.bits - 1)

    def _faded(self, rows: Tensor, share: Tensor) -> Tensor:
        if not self.half_life:
            return share
        return share * ((rows[..., 3] - self.latest) / self.half_life).clamp_max(0).exp2()

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        (used,) = self.groups.nonzero(as_tuple=True)
        parts = {"used": used.int(), "rows": self.slots[used], "in_groups": self.groups[used]}
        state.update({prefix + name: part for name, part in parts.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        used, rows, groups = (
            state.pop(prefix + name).to(self.slots.device) for name in ("used", "rows", "in_groups")
        )
        self.slots.zero_()[used], self.groups.zero_()[used] = rows, groups
        super()._load_from_state_dict(state, prefix, *rest)


def _check(keys: Tensor) -> Tensor:
    """24 bits that the slot does not depend on, which float32 holds exactly."""
    return (keys >> 10 & 2**24 - 1).float()
