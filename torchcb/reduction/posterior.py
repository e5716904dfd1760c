"""Learners that keep one least-squares fit of all their rewards. Neither needs a list of arms."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import generator
from torchcb.core.checks import check_count, check_number
from torchcb.oracles import LeastSquares
from torchcb.oracles.scales import RewardScale
from torchcb.reduction.learner import Arms, Learner, Plan

#: The prior is worth this many rows, in each column's own unit.
PRIOR_ROWS = 0.1
#: The penalty on a column that has been 0 so far.
PENALTY = 1e-14


class Posterior(Learner):
    """Fits reward = <x, theta> + a constant, whatever the units and origins of both."""

    origin: Tensor
    width: float

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        self.features, self.horizon = features, horizon
        self.fit = LeastSquares(features + 1, PENALTY, targets=2)
        self.rewards = RewardScale()
        self.stream = generator(seed, "learner")
        self.register_buffer("origin", torch.zeros(features, dtype=torch.float64))
        self.register_number("width", 0.0)

    def observe(self, pulled: Tensor, reward: Tensor, tags: Tensor) -> None:
        if not self.rewards.count:
            self.origin = pulled.mean(0)
        rows, count = self.rows(pulled), self.rewards.count + len(reward)
        targets = pad(reward.unsqueeze(1), (0, 1), value=1.0)
        self.fit.add(rows, targets, jitter=max(PRIOR_ROWS / count, 1e-12))
        self.rewards.add(reward)
        self.width = self.rewards.deviation * float(self.fit.leverage(rows[-64:]).max().sqrt())

    def diagnostics(self) -> dict[str, float]:
        return {"width": self.width}

    def rows(self, arms: Tensor) -> Tensor:
        return pad(arms - self.origin, (0, 1), value=1.0)

    def estimate(self) -> Tensor:
        """(d + 1,) theta and the constant, in the rewards' deviations; 0 until they vary."""
        of_reward, of_one = self.fit.solution[0].unbind(1)
        centred, deviation = of_reward - self.rewards.mean * of_one, self.rewards.deviation
        return centred / deviation if deviation else torch.zeros_like(centred)

    def deviations(self, count: int) -> Tensor:
        """(count, d + 1) draws from N(0, V^-1), in opposite pairs."""
        shape = (1, self.features + 1, (count + 1) // 2)
        normal = torch.randn(shape, generator=self.stream, dtype=torch.float64, device="cpu")
        half = self.fit.spread(normal.to(self.origin.device))[0].T
        return torch.cat([half, -half])[:count]

    def count_draws(self, draws: int, batch: int | None) -> int:
        """A plan that must last a whole batch needs enough draws to span the space."""
        return draws if batch is None else max(draws, min(batch, 8 * self.features, 1024))


class ArmThompson(Posterior):
    """Thompson sampling: pulls the best arm for a draw from N(estimate, (scale sigma)^2 V^-1).

    Sigma is the rewards' standard deviation. In a plan that must last a batch, the scale is
    larger the more of the run remains after it, and 0 in the last.

    Args:
        scale: How widely it explores. 1 is the posterior itself.
        draws: The number of draws in a plan.
    """

    def __init__(self, scale: float = 0.6, draws: int = 32) -> None:
        super().__init__()
        self.scale = check_number("scale", scale, above=True)
        self.draws = check_count("draws", draws)

    def plan(self, arms: Arms, batch: int | None) -> Plan:
        scale = self.scale
        if batch is not None and self.horizon is not None and self.rewards.deviation:
            scale *= BOOST * max(0.0, 1 - (self.rewards.count + batch) / self.horizon) ** POWER
        thetas = self.estimate() + scale * self.deviations(self.count_draws(self.draws, batch))
        return Plan(thetas[:, :-1])


BOOST, POWER = 1.0, 1.0


class ArmUCB(Posterior):
    """Optimism: pulls the arm with the largest <x, estimate> + scale sigma |x|_(V^-1).

    Listed arms are all scored. Otherwise it climbs from random starts, which may end at several
    local maxima, and pulls them all.

    Args:
        scale: The radius of the confidence ellipsoid, in standard errors.
        draws: The number of starts.
        steps: The number of steps from each.
    """

    def __init__(self, scale: float = 2.0, draws: int = 8, steps: int = 2) -> None:
        super().__init__()
        self.scale = check_number("scale", scale, above=True)
        self.draws, self.steps = check_count("draws", draws), check_count("steps", steps)

    def plan(self, arms: Arms, batch: int | None) -> Plan:
        estimate = self.estimate()
        if arms.vectors is not None and batch is None:
            rows = self.rows(arms.vectors)
            bounds = rows @ estimate + self.scale * self.fit.leverage(rows)[:, 0].sqrt()
            return Plan(bounds.argmax(0, keepdim=True))
        thetas = estimate + self.deviations(self.count_draws(self.draws, batch))
        for _ in range(self.steps):
            # The theta in the ellipsoid that most favours x lies along V^-1 x.
            rows = self.rows(arms.best(thetas[:, :-1]))
            towards = torch.cholesky_solve(rows.T, self.fit.factor[0]).T
            thetas = estimate + self.scale * towards / self.fit.leverage(rows).sqrt()
        return Plan(thetas[:, :-1])
