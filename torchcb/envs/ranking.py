"""A list of results, of which the lower places are looked at less."""

import torch
from torch import Tensor

from torchcb.core.checks import check_count, check_number
from torchcb.envs.base import Outcome, Rounds, slate_values
from torchcb.envs.synthetic import GaussianContexts


class Ranking(GaussianContexts):
    """Slates under the position-based model: a click needs a look, and an action that attracts.

    Action a attracts with probability sigmoid(<x, u_a> + b_a), where the b_a run from -3 to 0.
    `Rounds.means` has those, and `Rounds.rewards` the draws that decide the clicks.

    Args:
        features: The size of x.
        actions: The number of actions.
        slots: The number of places.
        decay: Each place is looked at this many times as often as the one before it.
        seed: Fixes the problem and its rounds.
    """

    slots: int

    def __init__(
        self,
        features: int = 4,
        actions: int = 10,
        slots: int = 3,
        decay: float = 0.5,
        seed: int = 0,
    ) -> None:
        self.slots = check_count("slots", slots)
        super().__init__(features, check_count("actions", actions, slots), seed, (0, 1))
        self.decay = check_number("decay", decay, high=1, above=True)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        context, u, _ = self.project(count, stream)
        means = torch.sigmoid(u + torch.linspace(-3, 0, self.actions))
        return Rounds(context, torch.rand(means.shape, generator=stream), means)

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        """Pay the (B, m) slates."""
        assert rounds.means is not None
        action = action.to(rounds.means.device)
        played, best = slate_values(rounds.means, None, action, self.slots)
        rates = self.decay ** torch.arange(self.slots).to(played)
        clicks = rounds.rewards.gather(1, action) < rates * played
        return Outcome(clicks.double(), ((best - played) @ rates).clamp_min(0))
