"""How often each action was offered and played, and the width that follows from that alone."""

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Part, pick

CAPACITY = 4096


def neglect(
    offered: Tensor, played: Tensor, actions: int | Tensor, noise: Tensor, span: Tensor
) -> Tensor:
    """sqrt(L) (noise / sqrt(n) + span / n), with n = played + 1 and L = log(1 + offered / K^2).

    It has the form of a Bernstein bound. An action that is passed over grows wider until it is
    tried; one that never comes back, and so is not worth learning about, stays at 0.
    """
    inverse = 1 / (played + 1)
    return (offered / actions**2).log1p().sqrt() * (noise * inverse.sqrt() + span * inverse)


class Tally(Float64):
    """Counts for the actions offered often or just now. One with features is known by them.

    It has room for 4,096 actions, or for twice `actions` if that is more.
    """

    keys = Part()  # (n,), sorted
    records = Part()  # (n, 3): times offered, times played, recent mean surprise

    def __init__(self, actions: int | None) -> None:
        super().__init__()
        self.actions, self.capacity = actions, max(CAPACITY, 2 * (actions or 0))
        self.register_resizable("keys", torch.zeros(1, dtype=torch.int64))
        self.register_resizable("records", torch.zeros(1, 3, dtype=torch.float64))

    def forward(self, context: Context) -> tuple[Tensor, ...]:
        """The numbers of times that each action was offered and played, and its surprise.

        Each is (B, K), or (1, K) if every round has the same actions.
        """
        places, known = self._find(_keys(context, self.actions or 0))
        return (self.records[places] * known.unsqueeze(2)).unbind(2)

    def add(self, context: Context, action: Tensor, surprise: Tensor) -> None:
        """Count B rounds. `surprise` (B,) is by how much each reward beat its prediction."""
        keys = _keys(context, self.actions or 0)
        if context.mask is None:
            shown = torch.full_like(keys, len(context) // len(keys))
        else:
            shown = context.mask.long().sum_to_size(keys.shape)
        places, known = self._find(keys)
        if not known.all():
            merged, places = torch.cat([self.keys, keys.flatten()]).unique(return_inverse=True)
            old, places = places[: len(self.keys)], places[len(self.keys) :].view_as(keys)
            self.records = self.records.new_zeros(len(merged), 3).index_copy_(0, old, self.records)
            self.keys = merged
        chosen = pick(places.expand(len(context), -1), action)
        offers, plays, totals = self.records.new_zeros(3, len(self.keys))
        offers.index_add_(0, places.flatten(), shown.flatten().double())
        plays.index_add_(0, chosen, torch.ones_like(surprise))
        totals.index_put_((chosen,), surprise, accumulate=True)  # on CUDA, in a fixed order
        offered, played, recent = self.records.unbind(1)
        # An action's play number t counts in proportion to t^2, since the predictions improve.
        share = 1 - (played / (played + plays).clamp_min(1)) ** 3
        recent = recent.lerp(totals / plays.clamp_min(1), share)
        self.records = torch.stack([offered + offers, played + plays, recent], 1)
        if len(self.keys) > self.capacity:
            self._forget(offers > 0)

    def _find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's place, and whether it is there."""
        places = torch.searchsorted(self.keys, keys).clamp_max_(len(self.keys) - 1)
        return places, self.keys[places] == keys

    def _forget(self, current: Tensor) -> None:
        # Half the places go to actions just offered, or a newcomer would never be counted.
        offered = self.records[:, 0]
        newest = (offered * current).long().argsort(descending=True, stable=True)
        merit = offered.long().index_fill_(0, newest[: self.capacity // 2], 2**62)
        kept = merit.argsort(descending=True, stable=True)[: self.capacity].sort().values
        self.keys, self.records = self.keys[kept], self.records[kept]


def _keys(context: Context, actions: int) -> Tensor:
    """Each action's index, or a hash of the bits of its features: (B, K), or (1, K) for all."""
    if (features := context.action_features) is None:
        return torch.arange(actions, device=context.device).unsqueeze(0)
    if len(features) > 1 and torch.equal(features[1:], features[:-1]):
        features = features[:1]
    # Adding 0 turns -0.0 into 0.0. The products wrap around, and the shifts mix their high bits in.
    bits = (features.double() + 0.0).view(torch.int64)
    bits = bits + torch.arange(bits.shape[2], device=bits.device)
    for _ in range(2):
        bits = (bits ^ (bits >> 32)) * 0x2545F4914F6CDD1D
    return bits.sum(2)
