"""SquareCB: a regression oracle's scores, and inverse gap weighting."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from torchcb.agents.base import BYTES_AN_ACTION
from torchcb.agents.examination import Examination, as_if_examined
from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Decision, Spec, generator, pick, seeded
from torchcb.core.checks import check_choice, check_number, check_range
from torchcb.core.inputs import check_slots
from torchcb.core.memory import check_memory
from torchcb.core.randomness import uniform_draws
from torchcb.functional import (
    adaptive_gamma,
    inverse_gap_weighting,
    sample_slate,
    theorem_gamma,
    with_epsilon,
    with_floor,
)
from torchcb.functional.weighting import count_allowed
from torchcb.oracles import Oracle

Gamma = float | Literal["adaptive", "theorem"] | Callable[[int], float]


class SquareCB(OptimisticAgent):
    """Plays each action with a probability that falls with its predicted gap to the best.

    A decision's extras are the oracle's `predictions` (B, K), the `scores` (B, K) that were
    weighted, and `gamma` (B,). It also fills slates, and plays a spec's `interval`.

    Args:
        oracle: Predicts the mean rewards.
        gamma: How sharply play favours the best score. "adaptive" needs neither the horizon nor
            the reward's unit. "theorem" is the value that the regret bound is proved for, and
            needs `spec.horizon` and `spec.reward_range`. Or a constant, or a function of t,
            the number of rewards learned plus one.
        gamma_scale: The constant in front of the adaptive rule. By default, the oracle's
            `suggested_gamma_scale`, which is 30 for most.
        optimism: Adds this multiple of the exploration bonus to the predictions.
            By default 1 with the adaptive gamma, and 0 with any other.
        floor: The least probability that an allowed action gets.
        oracle_regret: For "theorem", the oracle's square-loss regret on rewards mapped to
            [0, 1]. By default, `oracle.regret_bound(horizon)`.
        delta: For "theorem", the probability that the bound may fail.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
        clip: Clip freak rewards before the oracle learns them. "theorem" never does.

    Attributes:
        examination: Its `rates` say how often each place of a slate is looked at.
    """

    takes_slates = takes_intervals = True

    def __init__(
        self,
        oracle: Oracle,
        gamma: Gamma = "adaptive",
        gamma_scale: float | None = None,
        optimism: float | None = None,
        floor: float = 0.0,
        oracle_regret: float | None = None,
        delta: float = 0.05,
        spec: Spec | None = None,
        seed: int = 0,
        clip: bool = True,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.gamma, self.oracle_regret = gamma, oracle_regret
        if oracle_regret is not None:
            self.oracle_regret = check_number("oracle_regret", oracle_regret)
        if gamma_scale is None:
            gamma_scale = oracle.suggested_gamma_scale
        self.gamma_scale = check_number("gamma_scale", gamma_scale, above=True)
        if optimism is None:
            optimism = float(gamma == "adaptive")
        self.optimism = check_number("optimism", optimism)
        self.delta = check_number("delta", delta, high=1, above=True)
        self.clip, self.examination = clip, Examination()
        if gamma == "theorem" or not clip:
            self.fences = None
        if isinstance(gamma, str):
            check_choice("gamma", gamma, ["adaptive", "theorem"])
        elif not callable(gamma):
            self.gamma = check_number("gamma", gamma)
        if gamma == "theorem":
            self.needs_horizon = True
            self._theorem_terms()

    def decide(self, context: Context) -> Decision:
        self.check_horizon(context)
        return super().decide(context)

    def decide_slates(self, context: Context, slots: int) -> Decision:
        self.check_slates()
        first, extras = self.weigh(context)
        self.floored(context, first)  # which refuses a floor that is too high
        allowed = first.new_ones(first.shape).bool() if context.mask is None else context.mask
        slots = check_slots(slots, allowed)
        request = f"{len(context):,} slates of {slots:,} among {first.shape[1]:,} actions"
        check_memory("slots", request, BYTES_AN_ACTION * slots * first.numel())
        uniform = self._draws.take(len(context) * slots).view(-1, slots)
        return self.fill(context, extras, uniform)

    def fill(
        self, context: Context, extras: dict[str, Tensor], uniform: Tensor, epsilon: float = 0.0
    ) -> Decision:
        """Slates from `weigh`'s extras and (B, m) draws, with a share `epsilon` of uniform play."""

        def weighting(scores: Tensor, left: Tensor) -> Tensor:
            probs = self.place_probs(scores, left)
            return with_epsilon(probs, epsilon, left) if epsilon else probs

        scores = extras["scores"]
        allowed = torch.ones_like(scores).bool() if context.mask is None else context.mask
        action, probs = sample_slate(partial(weighting, scores), allowed, uniform)
        pairs = partial(weighting, scores.unsqueeze(1))
        extras = extras | self.examination.overlaps(pairs, action, probs, scores)
        return Decision(context, action, probs.gather(2, action[..., None])[..., 0], probs, extras)

    def place_probs(self, scores: Tensor, left: Tensor) -> Tensor:
        """The (..., K) probabilities of a slate's next place, given the actions that are `left`."""
        probs = inverse_gap_weighting(scores, self._gamma(count_allowed(scores, left)), left)
        return with_floor(probs, self.floor, left) if self.floor else probs

    def check_slates(self) -> None:
        """Refuse slates if its settings rule them out."""
        if self.spec and self.spec.interval:
            raise ValueError("slots: expected none, since the action is a number in an interval")
        if self.gamma == "theorem":
            raise ValueError("slots: SquareCB's gamma='theorem' holds for one action a round")

    def update(self, decision: Decision, reward: Tensor) -> None:
        if (place := decision.extras.get("place")) is None:
            return self._update(decision, reward)
        predictions = decision.extras.get("predictions")  # a log has none
        if predictions is None:
            with torch.no_grad():
                predictions = self.predictions(decision.context)
        rows = place, reward, pick(predictions, decision.action)
        counted = self.examination.counted(*rows, decision.extras)
        stream = generator(self.seed, "examined", self.learned)
        kept, reward = as_if_examined(
            counted, *rows, uniform_draws(len(place), stream, self.device)
        )
        if kept.any():
            self._update(decision if kept.all() else decision[kept], reward[kept])
        self.examination.commit(counted)

    def _update(self, decision: Decision, reward: Tensor) -> None:
        if self.gamma == "theorem":
            horizon, (low, high), _ = self._theorem_terms()
            check_range("reward", reward, low, high, f"{low:g} to {high:g} (reward_range)")
            doubles = (self.learned + len(reward)).bit_length() > self.learned.bit_length()
            if doubles and self.oracle_regret is None:
                self.oracle.check_regret_bound(horizon)
        super().update(decision, reward)

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        extras = self.score(context)
        scores, mask = extras["scores"], context.mask
        gamma = self._gamma(count_allowed(scores, mask))
        gamma = gamma if isinstance(gamma, Tensor) else scores.new_full((), gamma)
        extras["gamma"] = gamma = gamma.squeeze(1) if gamma.ndim else gamma.expand(len(context))
        return inverse_gap_weighting(scores, gamma, mask), extras

    def _gamma(self, actions: int | Tensor) -> float | Tensor:
        if self.gamma == "adaptive":
            return adaptive_gamma(self.gamma_scale, actions, self.learned, self.rewards.gain)
        if self.gamma == "theorem":
            horizon, (low, high), regret = self._theorem_terms()
            return theorem_gamma(actions, horizon, regret, self.delta) / (high - low)
        if callable(self.gamma):
            with seeded(self.seed, "gamma", self.learned):
                return check_number("gamma(t)", float(self.gamma(self.learned + 1)))
        return self.gamma

    def _theorem_terms(self) -> tuple[int, tuple[float, float], float]:
        """The horizon, the reward's range and the oracle's regret."""
        spec, regret = self.spec, self.oracle_regret
        if spec is None or spec.horizon is None or spec.reward_range is None:
            raise ValueError(f"gamma: 'theorem' needs a horizon and a reward_range, got {spec}")
        if regret is None and self.oracle.offers("regret_bound"):
            regret = self.oracle.regret_bound(spec.horizon)
        return spec.horizon, spec.reward_range, check_number("oracle_regret", regret)
