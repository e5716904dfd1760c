"""Keeping one freak reward from ruining what an agent has learned."""

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.functional.moments import fences, merge_extremes
from torchcb.oracles.scales import MAX_WAITING, is_due

#: How many of the highest and of the lowest rewards are kept.
EXTREMES = 128
#: A fence stands this many times the range of the usual rewards beyond that range.
REACH = 1.0
#: Plays are counted for this many actions. It is a power of 2, and others share the counts.
ACTIONS = 256

#: The extremes, the plays and the limits, were the latest rewards counted.
Renewal = tuple[Tensor, Tensor, Tensor, Tensor]


class Fences(Float64):
    """Clips a reward that lies far beyond the k-th highest or the k-th lowest so far.

    For an action that was played n times, k = sqrt(n) / 5, from 2 to 33. So k / n falls to 0, and
    a jackpot of any probability is in the end believed.
    """

    count: int
    waiting: int
    queue: Tensor  # (MAX_WAITING, 2) the rewards, and their actions, that are yet to be counted
    extremes: Tensor
    plays: Tensor
    low: Tensor
    high: Tensor

    def __init__(self) -> None:
        super().__init__()
        like = torch.empty(0, dtype=torch.float64)
        self.register_buffer("queue", like.new_zeros(MAX_WAITING, 2))
        self.register_buffer("extremes", like.new_full((2, EXTREMES), -torch.inf))
        for name, start in (("plays", 0), ("low", -torch.inf), ("high", torch.inf)):
            self.register_buffer(name, like.new_full((ACTIONS,), start))
        self.register_number("count", 0)
        self.register_number("waiting", 0)

    def clip(self, action: Tensor, reward: Tensor) -> tuple[Tensor, Tensor | Renewal]:
        """The (B,) rewards within their fences, and what to `commit` once they are learned."""
        action = action & ACTIONS - 1
        rows = torch.stack([reward, action], 1)
        if not is_due(self.count - self.waiting, self.waiting + rows.shape[0]):
            return reward.clamp(self.low.gather(0, action), self.high.gather(0, action)), rows
        rewards, actions = torch.cat([self.queue[: self.waiting], rows]).unbind(1)
        extremes = merge_extremes(self.extremes, rewards)
        plays = self.plays.index_add(0, actions.long(), torch.ones_like(rewards))
        low, high = fences(extremes, (plays.sqrt() / 5).long().clamp_min(2), REACH)
        clipped = reward.clamp(low.gather(0, action), high.gather(0, action))
        return clipped, (extremes, plays, low, high)

    def commit(self, size: int, change: Tensor | Renewal) -> None:
        """Count the `size` rewards that `clip` was given."""
        self.count += size
        if isinstance(change, Tensor):
            self.queue[self.waiting : self.waiting + size] = change
            self.waiting += size
        else:
            (self.extremes, self.plays, self.low, self.high), self.waiting = change, 0
