"""A problem that changes while it is played."""

import torch

from torchcb.core.checks import check_count
from torchcb.envs.base import Rounds
from torchcb.envs.synthetic import Linear


class Drifting(Linear):
    """As `Linear`, but every `period` rounds each action takes over the mean of the one before it.

    So the best action changes at once in every context, and the contexts give no sign of it.

    Args:
        features: The size of x.
        actions: The number of actions.
        period: The number of rounds between changes.
        noise: The noise's standard deviation.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self,
        features: int = 8,
        actions: int = 5,
        period: int = 5000,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, check_count("actions", actions, minimum=2), noise, seed)
        self.period = check_count("period", period)

    def draw(self, start: int, stop: int) -> Rounds:
        rounds = super().draw(start, stop)
        assert rounds.means is not None
        changes = rounds.context.round[:, None] // self.period
        source = (torch.arange(self.actions, device=changes.device) - changes) % self.actions
        return Rounds(
            rounds.context, rounds.rewards.gather(1, source), rounds.means.gather(1, source)
        )
