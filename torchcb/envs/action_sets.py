"""Linear problems whose context is a random set of actions: a pays <a, theta> plus noise.

Actions and theta have norm at most 1, as "Contexts can be Cheap" assumes.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory
from torchcb.envs.base import Rounds, Simulation


class Sphere(Simulation):
    """Actions are uniform on the unit sphere, and so is the hidden theta.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self, features: int = 5, actions: int = 10, noise: float = 0.5, seed: int = 0
    ) -> None:
        self.features = check_count("features", features)
        self.actions = check_count("actions", actions)
        super().__init__(Spec(0, actions, action_features=features), seed)
        self.noise = check_number("noise", noise)
        self.theta = self.directions("theta")

    def directions(self, role: str, *shape: int) -> Tensor:
        """(*shape, d) random unit vectors that belong to the problem."""
        stream, size = generator(self.seed, role), (*shape, self.features)
        check_memory("features", f"the problem's {role}, of shape {size}", 8 * math.prod(size))
        return normalize(torch.randn(size, generator=stream, device="cpu"), dim=-1)

    def action_sets(self, count: int, stream: torch.Generator) -> Tensor:
        """(count, K, d) new action sets."""
        return normalize(torch.randn(count, self.actions, self.features, generator=stream), dim=2)

    def mean(self, sets: Tensor) -> Tensor:
        return sets @ self.theta

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        sets = self.action_sets(count, stream)
        means = self.mean(sets)
        rewards = means + self.noise * torch.randn(count, 1, generator=stream)
        return Rounds(Context(action_features=sets), rewards, means)


class Skewed(Sphere):
    """As `Sphere`, with actions that are lopsided, unequally spread and not centred on 0.

    So g(theta) is not parallel to theta.
    """

    @cached_property
    def axes(self) -> Tensor:
        return torch.linalg.qr(self.directions("axes", self.features)).Q

    def action_sets(self, count: int, stream: torch.Generator) -> Tensor:
        draws = torch.empty(count, self.actions, self.features).exponential_(generator=stream)
        spreads = normalize(torch.logspace(0, -1, self.features), dim=0)
        sets = 0.5 * self.directions("centre") + 0.6 * ((draws - 1) * spreads) @ self.axes
        return sets / sets.norm(dim=2, keepdim=True).clamp_min(1)


class FiniteContexts(Sphere):
    """Each round is one of a few fixed sets of unit vectors, which are not equally likely.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        contexts: n, the number of sets.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.

    Attributes:
        support: (n, K, d) the sets.
        weights: (n,) their probabilities.
    """

    def __init__(
        self,
        features: int = 5,
        actions: int = 10,
        contexts: int = 20,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, actions, noise, seed)
        self.contexts = check_count("contexts", contexts)
        self.support = self.directions("support", contexts, actions)
        ranks = torch.arange(1, contexts + 1, dtype=torch.float64, device="cpu")
        self.weights = normalize(1 / ranks, p=1, dim=0)

    def action_sets(self, count: int, stream: torch.Generator) -> Tensor:
        return self.support[self.weights.multinomial(count, replacement=True, generator=stream)]


class TwoSets(FiniteContexts):
    """After the paper's Example 1: the context is {+1, -1} or {+1}, with equal probability.

    g is 1 or 0, though 0 is in neither set. The second set lists its action twice.

    Args:
        slope: The hidden theta, from -1 to 1.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the rounds.
    """

    def __init__(self, slope: float = -0.5, noise: float = 0.5, seed: int = 0) -> None:
        super().__init__(features=1, actions=2, contexts=2, noise=noise, seed=seed)
        self.slope = check_number("slope", slope, -1, 1)
        self.theta = self.theta.new_tensor([self.slope])
        self.support = self.support.new_tensor([[[1], [-1]], [[1], [1]]])
        self.weights = self.weights.new_tensor([0.5, 0.5])


class Sparse(Sphere):
    """As `Sphere`, with few non-zeros in theta.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        sparsity: s, the number of non-zeros.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self,
        features: int = 10,
        actions: int = 10,
        sparsity: int = 2,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, actions, noise, seed)
        self.sparsity = check_count("sparsity", sparsity)
        check_number("sparsity", sparsity, 1, features)
        kept = self.directions("support").argsort() < sparsity
        self.theta = normalize(self.theta * kept, dim=0)


class Structured(Sphere):
    """As `Sphere`, with theta = embed(phi) for a hidden unit vector phi of few entries.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        latent_features: s, the size of phi.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self,
        features: int = 10,
        actions: int = 10,
        latent_features: int = 2,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, actions, noise, seed)
        self.latent_features = check_count("latent_features", latent_features)
        check_number("latent_features", latent_features, 1, features)
        self.basis = torch.linalg.qr(self.directions("basis", latent_features).T).Q
        self.theta = self.embed(normalize(self.theta[:latent_features], dim=0))

    def embed(self, latent: Tensor) -> Tensor:
        """The known map (..., s) -> (..., d). It is curved, and stretches no distance."""
        bend = self.features**0.5 / 2
        return torch.sin(bend * latent @ self.basis.T.to(latent)) / bend


class Misspecified(Sphere):
    """As `Sphere`, with every mean moved up or down by a stripe pattern that no line fits.

    Args:
        features: d, the number of features of an action.
        actions: K, the number of actions in a round.
        misspecification: Epsilon, the size of the move.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self,
        features: int = 5,
        actions: int = 10,
        misspecification: float = 0.1,
        noise: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(features, actions, noise, seed)
        self.misspecification = check_number("misspecification", misspecification)

    def mean(self, sets: Tensor) -> Tensor:
        stripes = torch.cos(20 * sets @ self.directions("stripes")).sign()
        return super().mean(sets) + self.misspecification * stripes
