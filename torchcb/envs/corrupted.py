"""An adversary that corrupts rewards, within a budget."""

import torch
from torch import Tensor

from torchcb.core import pick
from torchcb.core.checks import check_number
from torchcb.envs.action_sets import Sphere
from torchcb.envs.base import Outcome, Rounds

#: An agent counts as fooled while it trails uniform play by this much a round.
FOOLED = 0.1


class Corrupted(Sphere):
    """As `Sphere`, with an adversary that turns each mean into its negative.

    It sees the context and all earlier play, but not the round's action. It attacks unless the
    agent is already fooled, and pays for the largest change that any action would have met.
    Regret is counted on the true means.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        corruption: C, the adversary's budget.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.

    Attributes:
        spent: How much of the budget is gone.
    """

    spent: float
    lead: float

    def __init__(
        self,
        features: int = 5,
        actions: int = 10,
        corruption: float = 100.0,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, actions, noise, seed)
        self.corruption = check_number("corruption", corruption)
        self.register_number("spent", 0.0)
        self.register_number("lead", 0.0)

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        honest = super().play(rounds, action)
        assert rounds.means is not None
        means = rounds.means.double()
        played = pick(means, action.to(means.device))
        gain = played - means.mean(1) + FOOLED
        lead = self.lead + gain.cumsum(0)
        price = 2 * means.abs().amax(1)
        wanted = price * (lead - gain >= 0)
        spent = (self.spent + wanted.cumsum(0)).clamp_max(self.corruption)
        paid = spent.diff(prepend=spent.new_full((1,), self.spent))
        self.spent, self.lead = float(spent[-1]), float(lead[-1])
        share = torch.where(price > 0, paid / price, 0)
        return Outcome(honest.reward - 2 * share * played, honest.regret)
