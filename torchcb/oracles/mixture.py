"""Several oracles as one, mixed online by how well they have predicted."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from torchcb.core import Context, Float64, Part, Spec, pick
from torchcb.core.checks import check_finite, check_number
from torchcb.oracles.base import Oracle
from torchcb.oracles.calls import checked, estimate, predict, teach
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.kernel import Kernel
from torchcb.oracles.ridge import Ridge
from torchcb.oracles.scales import RewardScale, check_scalable

MAX_ORACLES = 8
#: The candidate mixes have weights that are multiples of 1 / PARTS.
PARTS = 6


class Stacking(Float64):
    """Exponential weights over the convex combinations of M predictors.

    With C the predictors' (M, M) mean products of errors, a combination w has the mean squared
    error w' C w. It is weighted by its Gaussian likelihood, with the least of those errors as
    the variance, so no unit matters. Row t counts in proportion to t^2: learners improve.
    With a `memory`, t stops there, and old rows fade at a steady rate.
    Its log prior is `head_start` times the first predictor's weight.

    Attributes:
        weights: (M,) the weighted mean of the combinations.
        error: The root mean squared error of the best one.
    """

    count: int
    error: float
    candidates, products, weights = Part(), Part(), Part()

    def __init__(self, predictors: int, head_start: float = 0.0, memory: float = math.inf) -> None:
        super().__init__()
        self.head_start, self.memory = head_start, memory
        picks = torch.tensor(list(combinations_with_replacement(range(predictors), PARTS)))
        self.register_buffer("candidates", one_hot(picks).double().mean(1), persistent=False)
        self.register_buffer("products", torch.zeros(predictors, predictors, dtype=torch.float64))
        self.register_buffer("weights", self._posterior(0))
        self.register_number("count", 0)
        self.register_number("error", 0.0)

    def add(self, errors: Tensor) -> None:
        """Learn from the (B, M) errors of predictions made before the rewards were seen."""
        before = min(self.count, self.memory)
        self.count = int(before) + len(errors)
        share = 1 - (before / self.count) ** 3
        self.products = self.products.lerp(errors.T @ errors / len(errors), share)
        losses = torch.linalg.vecdot(self.candidates @ self.products, self.candidates)
        least = max(losses.min().item(), 0.0)
        self.error = least**0.5
        # The rows weigh as much as count / 3 new ones. Each counts half, for caution.
        self.weights = self._posterior((losses / (least or 1e-300)).clamp(0, 1e6) * self.count / 12)

    def _posterior(self, surprise: Tensor | float) -> Tensor:
        return (self.head_start * self.candidates[:, 0] - surprise).softmax(0) @ self.candidates


class Mixture(Oracle):
    """A weighted mean of oracles. Each learns from every row, and `Stacking` weighs them.

    Args:
        spec: The problem's shape.
        oracles: From 1 to 8 oracles.
        head_start: Favours the first one until this much log likelihood speaks against it.
        half_life: About how many rows it takes the mix to forget half of what it has seen.
    """

    spec: Spec
    stacking, rewards = Part(), Part()
    suggested_optimism = 0.5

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
        self.self_contained = all(oracle.self_contained for oracle in given)
        self.stacking = Stacking(len(given), head_start, 4 * (half_life or math.inf))
        self.rewards = RewardScale(spec.reward_range, half_life)
        self._with_width = [index for index, oracle in enumerate(given) if oracle.offers("width")]
        if not self.offers("width"):
            self.suggested_optimism = 0.0

    def forward(self, context: Context) -> Tensor:
        means = [self._predictions(oracle, context) for oracle in self.oracles]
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
                mean, width = estimate(oracle, context)
                means.append(self._checked(oracle, "predictions", mean, context))
                widths.append(self._checked(oracle, "width", width, context).double())
            else:
                means.append(self._predictions(oracle, context))
        weights = self.stacking.weights[self._with_width] + 1e-9
        capped = torch.stack(widths, 2).clamp_max_(self.rewards.span)
        return self._stacked(means) @ self.stacking.weights, capped @ (weights / weights.sum())

    def offers(self, method: str) -> bool:
        return bool(self._with_width) if method == "width" else super().offers(method)

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        check_scalable(context)
        if len(context):
            self._absorb(context, action, reward)

    def _absorb(self, context: Context, action: Tensor, reward: Tensor) -> Tensor:
        """Learn from checked rows. Returns the (B, M) predictions that were made before."""
        means = {}
        # Those that may fail go first, so that the others have yet to learn if one does.
        for index, oracle in sorted(enumerate(self.oracles), key=lambda pair: _safety(pair[1])):
            if type(oracle) is Kernel:
                if oracle.spec != self.spec:
                    oracle.check_feedback(context, action, reward)
                means[index] = oracle.absorb(context, action, reward)
            else:
                means[index] = self._played(oracle, context, action)
                teach(oracle, context, action, reward)
        stacked = self._stacked([means[index] for index in sorted(means)])
        # Until two rewards differ, errors only show where each oracle happened to start.
        if self.rewards.span:
            self.stacking.add(stacked - reward.unsqueeze(1))
        self.rewards.add(reward, context.round)
        return stacked

    @torch.no_grad()
    def _played(self, oracle: Oracle, context: Context, action: Tensor) -> Tensor:
        """(B,) predictions, checked: one NaN would spoil the mix for good."""
        if oracle.self_contained and _safety(oracle):
            means = oracle.played(context, action)
        else:
            means = pick(self._predictions(oracle, context), action)
        check_finite(f"{type(oracle).__name__}'s predictions", means)
        return means

    def _predictions(self, oracle: Oracle, context: Context) -> Tensor:
        return self._checked(oracle, "predictions", predict(oracle, context), context)

    def _checked(self, oracle: Oracle, what: str, values: Tensor, context: Context) -> Tensor:
        """A member's (B, K) answer, before the mix hides whose fault it has."""
        if _safety(oracle) == 2:
            return values
        features = context.action_features
        actions = self.spec.actions or "K" if features is None else features.shape[1]
        return checked(oracle, what, values, context, actions)

    def _stacked(self, means: list[Tensor]) -> Tensor:
        """(..., M), at most a span outside the rewards' range, so that no outlier swamps a mix."""
        middle, reach = self.rewards.middle, 1.5 * self.rewards.span
        stacked = torch.stack([mean.double() for mean in means], -1)
        return stacked.clamp_(middle - reach, middle + reach)


def _safety(oracle: Oracle) -> int:
    """0 for a user's oracle, 1 for one that trains a network, and 2 for one in closed form."""
    if not oracle._built_in:
        return 0
    return 2 if isinstance(oracle, Kernel | Ridge) else 1
