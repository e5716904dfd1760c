"""Learners that keep one least-squares fit of all their rewards. Neither needs a list of arms."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import generator
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory
from torchcb.oracles import LeastSquares
from torchcb.oracles.linear.least_squares import WIDE
from torchcb.oracles.scales import RewardScale
from torchcb.reduction.learner import Arms, Learner, Plan

#: The prior is worth this many rows, in each column's own unit.
PRIOR_ROWS = 0.1
#: The penalty on a column that has been 0 so far.
PENALTY = 1e-14
#: A prior that shrinks is worth this many times d^2 rows. Each of d weights explains about
#: 1 / d^2 of a reward's variance: theta spreads over d columns, and so does an action's length.
SHRINKAGE = 2.0
#: The multiple of its scale at which Thompson sampling explores, if it is not paced.
STEADY = 0.8


def _stage(count: int) -> int:
    """A number that rises whenever the count has grown by a quarter."""
    return int(math.log(count + 1, 1.25))


class Posterior(Learner):
    """Fits reward = <x, theta> + a constant, whatever the units and origins of both."""

    #: Whether it shrinks theta by a strong prior, in units of the pulled arms' deviations.
    shrinks = False
    origin: Tensor
    width: Tensor

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        self.features, self.horizon = features, horizon
        self.fit = LeastSquares(features + 1, PENALTY, targets=2)
        self.rewards = RewardScale()
        self.stream = generator(seed, "learner")
        self.register_buffer("origin", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("width", torch.zeros((), dtype=torch.float64))

    def observe(self, pulled: Tensor, reward: Tensor, tags: Tensor) -> None:
        count, prior = self.rewards.count + len(reward), PRIOR_ROWS
        if not self.rewards.count:
            self.origin = pulled.mean(0)
        # A new origin and prior need a refit, so a wide fit renews them only as its rows grow.
        renew = self.features < WIDE or _stage(count) > _stage(self.rewards.count)
        if self.shrinks:
            prior = SHRINKAGE * self.features**2
            if renew:
                earlier = self.fit.sums[0, self.features, : self.features]
                self._move_origin((earlier + (pulled - self.origin).sum(0)) / count)
        rows = self.rows(pulled)
        targets = pad(reward.unsqueeze(1), (0, 1), value=1.0)
        jitter, fit = max(prior / count, 1e-12), self.fit
        if renew:
            fit.reset(fit.sums + rows.T @ torch.cat([rows, targets], 1), fit.penalties, jitter)
        else:
            fit.add(rows, targets, jitter=jitter)
        self.rewards.add(reward)
        self.width = self.rewards.deviation * self.fit.leverage(rows[-64:]).max().sqrt()

    def diagnostics(self) -> dict[str, float]:
        return {"width": float(self.width)}

    def rows(self, arms: Tensor) -> Tensor:
        return pad(arms - self.origin, (0, 1), value=1.0)

    def estimate(self) -> Tensor:
        """(d + 1,) theta and the constant, in the rewards' deviations; 0 until they vary."""
        of_reward, of_one = self.fit.solution[0].unbind(1)
        return (of_reward - self.rewards.mean * of_one) * self.rewards.gain

    def deviations(self, draws: int, batch: int | None) -> Tensor:
        """(M, d + 1) points with covariance V^-1, in opposite pairs.

        They are about `draws` normal draws. A plan that must last a batch has no later draws to
        even out its own, so it gets the 2 (d + 1) ends of random orthogonal axes.
        """
        size = self.features + 1
        check_memory("draws", f"{draws:,} draws of {size:,} weights", 32 * draws * size)
        shape = size, (draws + 1) // 2 if batch is None else size
        normal = torch.randn(shape, generator=self.stream, dtype=torch.float64, device="cpu")
        if batch is not None:
            normal = size**0.5 * torch.linalg.qr(normal).Q
        half = self.fit.spread(normal.to(self.origin.device)[None])[0].T
        return torch.cat([half, -half])

    def _move_origin(self, step: Tensor) -> None:
        """Take `step` off every row so far, in the sums alone: a refit from them follows."""
        sums, one = self.fit.sums[0], self.features
        sums[:one] -= step.outer(sums[one])
        sums[:, :one] -= sums[:, one].outer(step)
        self.origin = self.origin + step


class ArmThompson(Posterior):
    """Thompson sampling: pulls the best arm for a draw from N(estimate, (scale sigma)^2 V^-1).

    Sigma is the standard deviation of the rewards.

    Args:
        scale: How widely it explores.
        draws: The number of draws in a plan.
        paced: Where the horizon T is known, explore while there is time to profit from it:
            multiply the scale by 2 (1 - t / T)^4. Such a run cannot be extended. Any other
            run multiplies it by 0.8, and shrinks the estimate by a prior worth 2 d^2 rounds.
    """

    def __init__(self, scale: float = 1.0, draws: int = 32, paced: bool = True) -> None:
        super().__init__()
        self.scale = check_number("scale", scale, above=True)
        self.draws = check_count("draws", draws)
        if not isinstance(paced, bool):
            raise ValueError(f"paced: expected True or False, got {paced!r}")
        self.paced = self.uses_horizon = paced

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        super().start(features, horizon if self.paced else None, seed)
        self.shrinks = self.horizon is None

    def plan(self, arms: Arms, batch: int | None) -> Plan:
        pace = STEADY
        if self.horizon is not None:
            pace = 2 * max(0.0, 1 - (self.rewards.count + (batch or 0)) / self.horizon) ** 4
        # Until two rewards differ the estimate is 0, and the draws must still give directions.
        scale = self.scale * (pace + (1 - pace) * (1 - self.rewards.deviation.sign()))
        return Plan((self.estimate() + scale * self.deviations(self.draws, batch))[:, :-1])


class ArmUCB(Posterior):
    """Optimism: pulls the arm with the largest <x, estimate> + scale sigma |x|_(V^-1).

    Listed arms are all scored. Otherwise it climbs from random starts, which may end at several
    local maxima, and pulls them all.

    Args:
        scale: The radius of the confidence ellipsoid, in standard errors.
        draws: The number of starts.
        steps: The number of steps from each.
    """

    def __init__(self, scale: float = 3.0, draws: int = 8, steps: int = 2) -> None:
        super().__init__()
        self.scale = check_number("scale", scale, above=True)
        self.draws, self.steps = check_count("draws", draws), check_count("steps", steps)

    def plan(self, arms: Arms, batch: int | None) -> Plan:
        estimate = self.estimate()
        if arms.vectors is not None and batch is None:
            rows = self.rows(arms.vectors)
            bounds = rows @ estimate + self.scale * self.fit.leverage(rows)[:, 0].sqrt()
            return Plan(bounds.argmax(0, keepdim=True))
        thetas = estimate + self.deviations(self.draws, batch)
        for _ in range(self.steps):
            # The theta in the ellipsoid that most favours x lies along V^-1 x.
            rows = self.rows(arms.best(thetas[:, :-1]))
            towards = rows @ self.fit.root[0] @ self.fit.root[0].T
            thetas = estimate + self.scale * towards / self.fit.leverage(rows).sqrt()
        return Plan(thetas[:, :-1])
