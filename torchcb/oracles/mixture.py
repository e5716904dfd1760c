"""Several oracles as one, mixed online by how well they have predicted."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from torchcb.core import Context, Float64, Spec, pick
from torchcb.core.checks import check_number
from torchcb.functional.moments import recent_mean
from torchcb.functional.stacking import stacking_weights
from torchcb.oracles.adapter import can_fail, estimate, predict, undone_on_error, update_oracle
from torchcb.oracles.base import BuiltInOracle, Oracle
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.kernel.kernel import Kernel
from torchcb.oracles.scales import RewardScale

MAX_ORACLES = 8
#: The candidate mixes have weights that are multiples of 1 / PARTS.
PARTS = 6


class Stacking(Float64):
    """The `stacking_weights` of M predictors, from the errors so far.

    Row t counts in proportion to t^2, since learners improve. With a `memory`, t stops there, and
    old rows fade at a steady rate. A mix's log prior is `head_start` times its first weight.
    """

    count: int
    candidates: Tensor
    products: Tensor
    weights: Tensor

    def __init__(self, predictors: int, head_start: float = 0.0, memory: float = math.inf) -> None:
        super().__init__()
        self.head_start, self.memory = head_start, memory
        picks = torch.tensor(list(combinations_with_replacement(range(predictors), PARTS)))
        self.register_buffer("candidates", one_hot(picks).double().mean(1), persistent=False)
        self.register_buffer("products", torch.zeros(predictors, predictors, dtype=torch.float64))
        self.register_number("count", 0)
        self.register_buffer("weights", self._posterior())

    def add(self, errors: Tensor) -> None:
        """Learn from the (B, M) errors of predictions made before the rewards were seen."""
        before = min(self.count, self.memory)
        self.count, products = int(before) + len(errors), errors.T @ errors / len(errors)
        self.products = recent_mean(self.products, before, products, self.count)
        self.weights = self._posterior()

    def _posterior(self) -> Tensor:
        # The rows weigh as much as count / 3 new ones. Each counts half, for caution.
        log_prior = self.head_start * self.candidates[:, 0]
        return stacking_weights(self.candidates, self.products, self.count / 6, log_prior)


class Mixture(BuiltInOracle):
    """A weighted mean of oracles. Each learns from every row, and `Stacking` weighs them.

    Args:
        spec: The problem's shape.
        oracles: From 1 to 8 oracles.
        head_start: Favours the first one until this much log likelihood speaks against it.
        half_life: About how many rows it takes the mix to forget half of what it has seen.
    """

    spec: Spec

    def __init__(
        self,
        spec: Spec,
        oracles: Sequence[Oracle],
        head_start: float = 0.0,
        half_life: float | None = None,
    ) -> None:
        super().__init__(spec)
        self.half_life = check_half_life(half_life)
        given = tuple(oracles) if isinstance(oracles, Sequence) else ()
        distinct = {id(oracle) for oracle in given if isinstance(oracle, Oracle)}
        if not 0 < len(given) == len(distinct) <= MAX_ORACLES:
            raise ValueError(
                f"oracles: expected 1 to {MAX_ORACLES} different oracles, got {oracles!r:.60}"
            )
        self.head_start = check_number("head_start", head_start)
        self.oracles, self.members = given, nn.ModuleList(given)
        self.stacking = Stacking(len(given), head_start, 4 * (half_life or math.inf))
        self.rewards = RewardScale(spec.reward_range, half_life)
        self._with_width = [index for index, oracle in enumerate(given) if oracle.offers("width")]

    def forward(self, context: Context) -> Tensor:
        means = [predict(oracle, context, self.spec) for oracle in self.oracles]
        return self._stacked(means) @ self.stacking.weights

    def width(self, context: Context) -> Tensor:
        """The weighted mean of the widths of those that have one, each at most the span."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if not self._with_width:
            raise NotImplementedError("Mixture has no width, since none of its oracles has")
        means, widths = [], []
        for index, oracle in enumerate(self.oracles):
            if index in self._with_width:
                mean, width = estimate(oracle, context, self.spec)
                means.append(mean)
                widths.append(width)
            else:
                means.append(predict(oracle, context, self.spec))
        weights = self.stacking.weights[self._with_width] + 1e-9
        capped = torch.stack(widths, 2).minimum(self.rewards.span)
        return self._stacked(means) @ self.stacking.weights, capped @ (weights / weights.sum())

    def offers(self, method: str) -> bool:
        return bool(self._with_width) if method == "width" else super().offers(method)

    def can_fail(self) -> bool:
        return any(map(can_fail, self.oracles))

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        """Every member learns, or none does: those that can fail go first, and can be put back."""
        means = {}
        with ExitStack() as attempt:
            for oracle in sorted(self.oracles, key=self._is_safe):
                if not self._is_safe(oracle):
                    attempt.enter_context(undone_on_error(oracle))
                means[id(oracle)] = self._teach(oracle, context, action, reward)
        # Until two rewards differ, errors only show where each oracle happened to start.
        if self.rewards.span:
            stacked = self._stacked([means[id(oracle)] for oracle in self.oracles])
            self.stacking.add(stacked - reward.unsqueeze(1))
        self.rewards.add(reward, context.round)

    def _is_safe(self, oracle: Oracle) -> bool:
        return oracle.spec == self.spec and not can_fail(oracle)

    def _teach(self, oracle: Oracle, context: Context, action: Tensor, reward: Tensor) -> Tensor:
        """Update a member. Returns the (B,) predictions that it made before."""
        if not self._is_safe(oracle):
            with torch.no_grad():
                means = pick(predict(oracle, context, self.spec), action)
        elif isinstance(oracle, Kernel):  # it needs them anyway
            return oracle.absorb(context, action, reward)
        else:
            means = oracle.played(context, action)
        update_oracle(oracle, context, action, reward, self.spec)
        return means

    def _stacked(self, means: list[Tensor]) -> Tensor:
        """(..., M), at most a span outside the rewards' range, so that no outlier swamps a mix."""
        middle, reach = self.rewards.middle, 1.5 * self.rewards.span
        stacked = torch.stack([mean.double() for mean in means], -1)
        return stacked.clamp(middle - reach, middle + reach)
