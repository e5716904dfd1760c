"""Synthetic problems with Gaussian contexts and known means."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory
from torchcb.envs.base import Rounds, Simulation


class GaussianContexts(Simulation):
    """x is standard normal, and each action has two hidden unit directions to project it on."""

    directions: Tensor

    def __init__(
        self, features: int, actions: int, seed: int, reward_range: tuple[float, float] | None
    ) -> None:
        self.features = check_count("features", features)
        self.actions = check_count("actions", actions)
        super().__init__(Spec(features, actions, reward_range=reward_range), seed)
        request = f"the weights of {actions:,} actions on {features:,} features"
        check_memory("features", request, 16 * features * actions)
        directions = torch.randn(2, features, actions, generator=generator(seed, "directions"))
        self.register_buffer("directions", normalize(directions, dim=1), persistent=False)

    def project(self, count: int, stream: torch.Generator) -> tuple[Context, Tensor, Tensor]:
        """Contexts, and their two (B, K) projections, which are standard normal too."""
        x = torch.randn(count, self.features, generator=stream)
        u, v = x @ self.directions
        return Context(x), u, v


class Linear(GaussianContexts):
    """The mean of action a is <x, u_a> for a hidden unit vector u_a. The noise is Gaussian.

    Args:
        features: The size of x.
        actions: The number of actions.
        noise: The noise's standard deviation.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self, features: int = 16, actions: int = 10, noise: float = 0.5, seed: int = 0
    ) -> None:
        super().__init__(features, actions, seed, reward_range=None)
        self.noise = check_number("noise", noise)

    def mean(self, u: Tensor, v: Tensor) -> Tensor:
        return u

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        context, u, v = self.project(count, stream)
        means = self.mean(u, v)
        return Rounds(context, means + self.noise * torch.randn(u.shape, generator=stream), means)


class Nonlinear(Linear):
    """As `Linear`, with the mean cos(1.5 <x, u_a>) + |<x, v_a>| - 1, which has no linear part."""

    def mean(self, u: Tensor, v: Tensor) -> Tensor:
        return torch.cos(1.5 * u) + v.abs() - 1


class Clicks(GaussianContexts):
    """Rare clicks: action a pays 1 with probability 2 rate sigmoid(2 <x, u_a>), or else 0.

    Args:
        features: The size of x.
        actions: The number of actions.
        rate: The rate of clicks under uniform play.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self, features: int = 8, actions: int = 5, rate: float = 0.01, seed: int = 0
    ) -> None:
        super().__init__(features, actions, seed, reward_range=(0, 1))
        self.rate = check_number("rate", rate, high=0.5, above=True)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        context, u, _ = self.project(count, stream)
        means = 2 * self.rate * torch.sigmoid(2 * u)
        return Rounds(context, torch.bernoulli(means, generator=stream), means)
