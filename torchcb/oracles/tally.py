"""How often each action was offered and played, and the width that follows from that alone."""

import torch
from torch import Tensor

from torchcb.core import Context, Float64, pick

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
    """Counts for 4,096 actions, offered often or just now. One with features is known by them."""

    keys: Tensor  # (n,), sorted
    records: Tensor  # (n, 3): times offered, times played, recent mean surprise

    def __init__(self, actions: int | None) -> None:
        super().__init__()
        self.actions = actions
        self.register_resizable("keys", torch.zeros(1, dtype=torch.int64))
        self.register_resizable("records", torch.zeros(1, 3, dtype=torch.float64))

    def forward(self, context: Context) -> tuple[Tensor, ...]:
        """The (B, K) numbers of times that each action was offered and played, and its surprise."""
        keys = _keys(context, self.actions or 0).contiguous()
        place = torch.searchsorted(self.keys, keys).clamp_max_(len(self.keys) - 1)
        return (self.records[place] * (self.keys[place] == keys).unsqueeze(2)).unbind(2)

    def add(self, context: Context, action: Tensor, surprise: Tensor) -> None:
        """Count B rounds. `surprise` (B,) is by how much each reward beat its prediction."""
        keys = _keys(context, self.actions or 0)
        offered = keys.flatten() if context.mask is None else keys[context.mask]
        sizes = len(self.keys), len(offered), len(action)
        keys, places = torch.cat([self.keys, offered, pick(keys, action)]).unique(
            return_inverse=True
        )
        old, shown, chosen = places.split(sizes)
        records = self.records.new_zeros(len(keys), 3).index_copy_(0, old, self.records)
        offers, plays = (part.bincount(minlength=len(keys)) for part in (shown, chosen))
        totals = records.new_zeros(len(keys)).index_put_((chosen,), surprise, accumulate=True)
        # An action's play number t counts in proportion to t^2, since the predictions improve.
        share = 1 - (records[:, 1] / (records[:, 1] + plays).clamp_min(1)) ** 3
        records[:, 2].lerp_(totals / plays.clamp_min(1), share)
        records[:, :2] += torch.stack([offers, plays], 1)
        if len(keys) > CAPACITY:
            # Half the places go to actions just offered, or a newcomer would never be counted.
            current = (records[:, 0] * (offers > 0)).argsort(descending=True, stable=True)
            merit = records[:, 0].index_fill(0, current[: CAPACITY // 2], torch.inf)
            kept = merit.argsort(descending=True, stable=True)[:CAPACITY].sort().values
            keys, records = keys[kept], records[kept]
        self.keys, self.records = keys, records


def _keys(context: Context, actions: int) -> Tensor:
    """(B, K) integers: each action's index, or a hash of the bits of its features."""
    if context.action_features is None:
        return torch.arange(actions, device=context.device).expand(len(context), -1)
    # Adding 0 turns -0.0 into 0.0. The products wrap around, and the shifts mix their high bits in.
    bits = (context.action_features.double() + 0.0).view(torch.int64)
    bits = bits + torch.arange(bits.shape[2], device=bits.device)
    for _ in range(2):
        bits = (bits ^ (bits >> 32)) * 0x2545F4914F6CDD1D
    return bits.sum(2)
