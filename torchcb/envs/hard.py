"""Problems that punish too little exploration."""

import math

import torch

from torchcb.core import Context, Spec
from torchcb.core.checks import check_count, check_number
from torchcb.envs.base import Rounds, Simulation


class Wheel(Simulation):
    """The wheel bandit (Riquelme, Tucker and Snoek, 2018): x is uniform on the unit disc.

    Action 0 pays 1.2 and the other four pay 1. Outside `radius`, the one of those four that
    belongs to x's quadrant pays 50.

    Args:
        radius: The larger it is, the rarer the prize.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the rounds.
    """

    def __init__(self, radius: float = 0.7, noise: float = 0.01, seed: int = 0) -> None:
        super().__init__(Spec(features=2, actions=5), seed)
        self.radius = check_number("radius", radius, high=1)
        self.noise = check_number("noise", noise)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        area, turn = torch.rand(2, count, generator=stream)
        x = torch.view_as_real(torch.polar(area.sqrt(), 2 * math.pi * turn))
        quadrant = torch.arange(5) == 1 + (4 * turn).long().unsqueeze(1)
        prize = quadrant & (area > self.radius**2).unsqueeze(1)
        means = torch.where(prize, 50, torch.tensor([1.2, 1, 1, 1, 1]))
        noise = self.noise * torch.randn(means.shape, generator=stream)
        return Rounds(Context(x), means + noise, means)


class Trap(Simulation):
    """A problem on which greedy play often locks onto a worse action for ever.

    Action 0 always pays 0.5. Action 1 pays 1 with probability `chance`, or else 0, so a first
    unlucky try makes it look the worse of the two. x is standard normal and tells nothing.

    Args:
        features: The size of x.
        chance: The mean of action 1.
        seed: Fixes the rounds.
    """

    def __init__(self, features: int = 2, chance: float = 0.6, seed: int = 0) -> None:
        self.features = check_count("features", features)
        self.chance = check_number("chance", chance, low=0.5, high=1, above=True)
        super().__init__(Spec(features, 2, reward_range=(0, 1)), seed)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        x = torch.randn(count, self.features, generator=stream)
        means = torch.tensor([0.5, self.chance]).repeat(count, 1)
        rewards = means.clone()
        rewards[:, 1] = torch.bernoulli(means[:, 1], generator=stream)
        return Rounds(Context(x), rewards, means)
