"""SquareCB: a regression oracle's scores, and inverse gap weighting."""

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor

from torchcb.agents.exploration import count_allowed, inverse_gap_weighting
from torchcb.agents.regression import RegressionAgent
from torchcb.agents.untried import with_untried
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_choice, check_number, check_range
from torchcb.oracles import Oracle
from torchcb.oracles.calls import estimate

Gamma = float | Literal["adaptive", "theorem"] | Callable[[int], float]


def adaptive_gamma(actions: int | Tensor, rewards: int, deviation: float) -> float | Tensor:
    """sqrt(K t) / (the rewards' standard deviation); 0, for uniform play, until they differ."""
    return (actions * rewards) ** 0.5 / deviation if deviation else 0.0


def theorem_gamma(
    actions: int | Tensor, horizon: int, regret: float, delta: float
) -> float | Tensor:
    """sqrt(K T / (the oracle's regret + log(2 / delta))), for rewards in [0, 1]."""
    return (actions * horizon / (regret + math.log(2 / delta))) ** 0.5


class SquareCB(RegressionAgent):
    """Plays each action with a probability that falls with its predicted gap to the best.

    A decision's extras are the oracle's `predictions` (B, K), the `scores` (B, K) that were
    weighted, and `gamma` (B,).

    Args:
        oracle: Predicts the mean rewards.
        gamma: How sharply play favours the best score. "adaptive" needs neither the horizon nor
            the reward's unit. "theorem" is the value that the regret bound is proved for, and
            needs `spec.horizon` and `spec.reward_range`. Or a constant, or a function of t,
            the number of rewards learned plus one.
        gamma_scale: The constant in front of the adaptive rule. By default, the oracle's
            `suggested_gamma_scale`, which is 10 for most.
        optimism: Adds this multiple of the oracle's width to the scores.
            By default, its `suggested_optimism` with the adaptive gamma, and 0 with any other.
        floor: The least probability that an allowed action gets.
        oracle_regret: For "theorem", the oracle's square-loss regret on rewards mapped to
            [0, 1]. By default, `oracle.regret_bound(horizon)`.
        delta: For "theorem", the probability that the bound may fail.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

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
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.needs_fork |= callable(gamma)
        self.gamma, self.oracle_regret = gamma, oracle_regret
        if oracle_regret is not None:
            self.oracle_regret = check_number("oracle_regret", oracle_regret)
        if gamma_scale is None:
            gamma_scale = oracle.suggested_gamma_scale
        self.gamma_scale = check_number("gamma_scale", gamma_scale, above=True)
        if optimism is None:
            optimism = oracle.suggested_optimism if gamma == "adaptive" else 0.0
        self.optimism = check_number("optimism", optimism)
        self.delta = check_number("delta", delta, high=1, above=True)
        if optimism and not oracle.offers("width"):
            raise ValueError(f"optimism: needs a width, and {type(oracle).__name__} has none")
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

    def update(self, decision: Decision, reward: Tensor) -> None:
        if self.gamma == "theorem":
            horizon, (low, high), _ = self._theorem_terms()
            check_range("reward", reward, low, high, f"{low:g} to {high:g} (reward_range)")
            doubles = (self.learned + len(reward)).bit_length() > self.learned.bit_length()
            if doubles and self.oracle_regret is None:
                self.oracle.check_regret_bound(horizon)
        super().update(decision, reward)

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        if self.optimism:
            means, width = estimate(self.oracle, context)
            predictions = self._checked("predictions", means, context)
            width = self._checked("width", width, context)
            scores = predictions.add(width, alpha=self.optimism)
        else:
            scores = predictions = self.predictions(context)
        gamma = self._gamma(count_allowed(scores, context.mask))
        if isinstance(gamma, Tensor):  # under a mask, each row has its own K
            gamma = each = gamma.view(-1)
        else:
            each = scores.new_full((len(context),), gamma)
        extras = {"predictions": predictions, "scores": scores, "gamma": each}
        probs = inverse_gap_weighting(scores, gamma, context.mask)
        wide = self.oracle.untried_width if self.optimism and self.gamma == "adaptive" else None
        if wide and (span := self.rewards.span):
            probs = with_untried(probs, width / span, context.mask, wide)
        return probs, extras

    def _gamma(self, actions: int | Tensor) -> float | Tensor:
        if self.gamma == "adaptive":
            return self.gamma_scale * adaptive_gamma(actions, self.learned, self.rewards.deviation)
        if self.gamma == "theorem":
            horizon, (low, high), regret = self._theorem_terms()
            return theorem_gamma(actions, horizon, regret, self.delta) / (high - low)
        if callable(self.gamma):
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
