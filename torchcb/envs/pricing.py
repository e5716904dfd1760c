"""Setting a price, which is a continuous action."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_range, check_shape
from torchcb.envs.base import Outcome, Rounds, Simulation

HIGHEST_PRICE, SHAPE = 100.0, 4.0


class Pricing(Simulation):
    """Name a price from 0 to 100. A customer who values the product at that or more pays it.

    Values have a Weibull distribution with the scale s = 50 + 30 tanh(<x, u>), so the price p earns
    p exp(-(p / s)^4) on average, and the best is s / 4^(1/4). `Rounds.rewards` has the (B, 1)
    values, and `Rounds.means` their scales.

    Args:
        features: The size of x.
        seed: Fixes the problem and its rounds.
    """

    def __init__(self, features: int = 4, seed: int = 0) -> None:
        self.features, prices = check_count("features", features), (0, HIGHEST_PRICE)
        super().__init__(Spec(features, None, reward_range=prices, interval=prices), seed)
        direction = torch.randn(features, 1, generator=generator(seed, "direction"), device="cpu")
        self.direction = normalize(direction, dim=0)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        x = torch.randn(count, self.features, generator=stream)
        scale = 50 + 30 * (x @ self.direction).double().tanh()
        value = scale * torch.empty_like(scale).exponential_(generator=stream) ** (1 / SHAPE)
        return Rounds(Context(x), value, scale)

    def revenue(self, rounds: Rounds, price: Tensor) -> Tensor:
        """The true mean rewards of (B, n) prices, or of (n,) that are the same in each round."""
        assert rounds.means is not None
        return price * (-((price / rounds.means) ** SHAPE)).exp()

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        """Pay the (B,) prices."""
        assert rounds.means is not None
        check_shape("action", action, (len(rounds),))
        check_range("action", action, 0, HIGHEST_PRICE, f"prices from 0 to {HIGHEST_PRICE:g}")
        price, best = action.to(rounds.means).unsqueeze(1), rounds.means / SHAPE ** (1 / SHAPE)
        regret = self.revenue(rounds, best) - self.revenue(rounds, price)
        return Outcome((price * (price <= rounds.rewards))[:, 0], regret[:, 0].clamp_min(0))
