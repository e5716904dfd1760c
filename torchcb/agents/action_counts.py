"""How often each action was offered and played, in bounded memory."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Float64

#: Actions with features share this many slots. One more takes whatever has no slot.
SLOTS = 2**13
#: An action that has come back keeps its slot until it is missing for this many rounds.
PATIENCE = 4096
COUNTS = ("offered", "played", "weights", "surprises")


class ActionCounts(Float64):
    """Counts in a slot for each action: its index, or with features, one that their hash picks.

    Attributes:
        offered: The sum of 1 / (K N) over the rounds that allowed it among K, of N in circulation.
        played: The number of its rewards.
    """

    rounds: int
    offered: Tensor
    played: Tensor
    weights: Tensor
    surprises: Tensor
    keys: Tensor
    expiry: Tensor

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.register_number("rounds", 0)
        for name in COUNTS:
            self.register_resizable(name, torch.zeros(actions, dtype=torch.float64))
        for name in ("keys", "expiry"):
            self.register_resizable(name, torch.zeros(0, dtype=torch.int64))

    @property
    def surprise(self) -> Tensor:
        """Each action's mean of reward - prediction. Its play number n has the weight n^2."""
        return self.surprises / self.weights.clamp_min(1)

    def count_live(self) -> Tensor:
        """How many actions with features keep coming back."""
        return (self.expiry > self.rounds).sum().double()

    def slots(self, keys: Tensor) -> Tensor:
        """Each key's slot, or `SLOTS` if it has none."""
        slots = home(keys)
        return slots.where(self.keys.take(slots) == keys, SLOTS)

    def offer_indexed(self, offers: Tensor) -> None:
        """Count the (K,) offers of the first K actions, which have room."""
        self.offered[: len(offers)] += offers

    def offer_keyed(self, keys: Tensor, offers: Tensor) -> None:
        """Count the (n,) offers of (n,) keys. Newcomers take the slots that are not spoken for."""
        if not len(self.keys):
            self.make_room(SLOTS + 1)
            self.keys, self.expiry = (self.keys.new_zeros(SLOTS + 1) for _ in range(2))
        slots, offered = home(keys), offers > 0
        known = self.keys.take(slots) == keys
        self.expiry.index_fill_(0, slots.where(known & offered, SLOTS), self.rounds + PATIENCE)
        claimed = slots.where(offered & ~known & (self.expiry.take(slots) <= self.rounds), SLOTS)
        self.keys.scatter_reduce_(0, claimed, keys, "amax", include_self=False)
        for name in COUNTS:
            getattr(self, name).index_fill_(0, claimed, 0)
        # On CUDA, index_put_ adds in a fixed order, and index_add_ does not.
        self.offered.index_put_((self.slots(keys),), offers, accumulate=True)

    def play(self, slots: Tensor, surprise: Tensor | None) -> None:
        """Count plays in (B,) slots, and by how much each reward beat its prediction."""
        self.rounds += len(slots)
        self.played.index_add_(0, slots, self.played.new_ones(len(slots)))
        if surprise is not None:
            weight = self.played[slots] ** 2
            self.weights.index_put_((slots,), weight, accumulate=True)
            self.surprises.index_put_((slots,), weight * surprise, accumulate=True)

    def make_room(self, slots: int) -> None:
        """Have at least so many slots."""
        if (more := slots - self.offered.shape[0]) > 0:
            for name in COUNTS:
                setattr(self, name, pad(getattr(self, name), (0, more)))


def home(keys: Tensor) -> Tensor:
    """The one slot that each key may have."""
    return keys >> 32 & SLOTS - 1


def action_keys(features: Tensor) -> Tensor:
    """A hash of the bits of each action's features: (..., d') -> (...)."""
    # Adding 0 turns -0.0 into 0.0. The products wrap around, and the shifts mix their high bits in.
    bits = (features.double() + 0.0).view(torch.int64)
    bits += torch.arange(bits.shape[-1], device=bits.device)
    for _ in range(2):
        bits ^= bits >> 32
        bits *= 0x2545F4914F6CDD1D
    return bits.sum(-1)
