"""Phased elimination (Lattimore, Szepesvari and Weisz, 2020), with robust widths."""

import math
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core.checks import check_choice, check_number
from torchcb.oracles import LeastSquares
from torchcb.oracles.scales import RewardScale
from torchcb.reduction.design import Design, g_optimal_design
from torchcb.reduction.learner import VACUOUS, Arms, Learner, Plan
from torchcb.reduction.schedules import count_doublings, first_phase

#: So small that V^-1 acts as the pseudo-inverse on the pulled arms' span, and is vast off it.
PENALTY = 1e-10


def confidence_width(
    leverage: Tensor, largest: Tensor, pulls: int, noise: float, error: float, corruption: float
) -> Tensor:
    """How far least squares may be from the truth along x, where `leverage` is x' V^-1 x.

        noise sqrt(leverage) + error (1 + sqrt(leverage pulls)) + corruption sqrt(leverage largest)

    The estimate weighs the rewards by x' V^-1 x_t. The three roots bound the 2-norm, the 1-norm
    and the largest of those weights, if no pulled arm's leverage is above `largest`.
    """
    return error + leverage.sqrt() * (noise + error * pulls**0.5 + corruption * largest.sqrt())


_last_design: WeakKeyDictionary[Arms, tuple[Tensor, Design]] = WeakKeyDictionary()


def _design(points: Tensor, arms: Arms) -> Design:
    """COBE's many learners all start on the same points of one `arms`, and share one search."""
    if arms not in _last_design or not torch.equal(_last_design[arms][0], points):
        _last_design[arms] = points, g_optimal_design(points)
    return _last_design[arms][1]


class PhasedElimination(Learner):
    """Pulls the active arms by their G-optimal design, then drops those that are clearly worse.

    Each phase is twice as long as the last, or is one batch, and is fitted on its own rewards.
    Widths come from the pulls that were made, so late and lost rewards leave them valid.

    Args:
        widths: "worst_case" keeps the best arm with probability 1 - delta, if means lie in
            [-1, 1]. "pairwise" is a heuristic that drops arms far sooner and needs no unit: it
            tests each against the leader, at level delta, with the noise estimated.
        width_scale: Multiplies the widths. Below 1 it voids the guarantee.
        misspecification: A known bound on how far a mean is from linear. Leave 0 if unknown.
        corruption: A known bound on the total corruption of the rewards.
        noise: For "worst_case", the sub-Gaussian constant of the rewards' noise.
        delta: The probability that a width may fail.

    Attributes:
        active: The rows of the arms that are left.
        gap: A bound on how much any of them loses a round.
    """

    needs_finite_arms = True
    active: Tensor
    points: Tensor
    phase: int
    listed: int
    budget: float
    error: float
    width: float
    gap: float
    max_leverage: float

    def __init__(
        self,
        widths: Literal["pairwise", "worst_case"] = "pairwise",
        width_scale: float = 1.0,
        misspecification: float = 0.0,
        corruption: float = 0.0,
        noise: float = 1.0,
        delta: float = 0.05,
    ) -> None:
        super().__init__()
        check_choice("widths", widths, ["pairwise", "worst_case"])
        self.widths, self.needs_horizon = widths, widths == "worst_case"
        self.width_scale = check_number("width_scale", width_scale, above=True)
        self.misspecification = check_number("misspecification", misspecification)
        self.corruption = check_number("corruption", corruption)
        self.noise = check_number("noise", noise)
        self.delta = check_number("delta", delta, high=1, above=True)

    def failure_probability(self) -> float:
        return self.delta

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        self.features, self.horizon = features, horizon
        self.register_resizable("active", torch.empty(0, dtype=torch.int64))
        self.register_resizable("points", torch.empty(0, dtype=torch.float64))
        numbers = {"phase": 0, "listed": 0, "budget": self.corruption, "gap": math.inf}
        for name, value in (numbers | {"error": 0.0, "width": 0.0, "max_leverage": 0.0}).items():
            self.register_number(name, value)
        self._forget_rewards()

    def plan(self, arms: Arms, batch: int | None) -> Plan | None:
        assert arms.vectors is not None
        length = first_phase(self.features) * 2 ** (self.phase - 1)
        if not self.phase:
            self.listed = len(arms.vectors)
            self.active = torch.arange(self.listed, device=arms.vectors.device)
        elif len(self.active) == 1 or (batch is None and self.rewards.count < length):
            return None
        elif self.error < VACUOUS and (self.rewards.deviation or self.widths == "worst_case"):
            self._eliminate()
        self.phase, self.error = self.phase + 1, arms.error
        self._forget_rewards()
        # The last column lets "pairwise" fit a constant.
        self.points = pad(arms.vectors[self.active], (0, 1), value=float(self.widths == "pairwise"))
        design = _design(self.points.float(), arms)
        self.max_leverage = design.max_leverage
        support = design.weights.nonzero()[:, 0]
        tags = self.phase * self.listed + support
        return Plan(self.active[support], design.weights[support], tags)

    def observe(self, pulled: Tensor, reward: Tensor, tags: Tensor) -> int:
        # A phase is fitted on the arms as they stood at its start, which its tags point to.
        rows = tags - self.phase * self.listed
        current = (rows >= 0) & (rows < len(self.points))
        rows, reward = rows[current], reward[current]
        if len(reward):
            self.fit.add(self.points[rows], reward.unsqueeze(1))
            self.rewards.add(reward)
        return len(tags) - len(reward)

    def diagnostics(self) -> dict[str, float]:
        return {
            "active_arms": len(self.active),
            "width": self.width,
            "misspecification": self.error + self.misspecification,
            "max_leverage": self.max_leverage,
        }

    def _forget_rewards(self) -> None:
        with torch.device(self.points.device):
            self.fit, self.rewards = LeastSquares(self.features + 1, PENALTY), RewardScale()

    def _eliminate(self) -> None:
        means = self.points @ self.fit.solution[0, :, 0]
        gaps, margins = means.max() - means, self.width_scale * self._margins(means.argmax())
        kept = gaps <= margins
        self.active, self.width = self.active[kept], float(margins.max()) / 2
        self.gap = float((gaps + margins)[kept].max() + margins[kept].max())

    def _margins(self, leader: Tensor) -> Tensor:
        """For each active arm, how far the leader's estimated lead over it may be wrong."""
        largest, pulls = self.fit.leverage(self.points).max(), self.rewards.count
        error = self.misspecification
        if self.widths == "pairwise":
            leverage = self.fit.leverage(self.points - self.points[leader])[:, 0]
            noise = float(self.rewards.deviation) * math.sqrt(2 * math.log(1 / self.delta))
            return error + confidence_width(leverage, largest, pulls, noise, error, self.budget)
        # The context adds noise of its own, and each epoch has its own phases.
        tests = 2 * self.listed * count_doublings(self.horizon) ** 2
        noise = math.hypot(self.noise, 1 + error) * math.sqrt(2 * math.log(tests / self.delta))
        width = confidence_width(largest, largest, pulls, noise, error + self.error, self.budget)
        return 2 * width.expand(len(self.points))
