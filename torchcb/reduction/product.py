"""The reduction for product contexts."""

import torch
from torch import Tensor

from torchcb.agents.fences import Fences
from torchcb.core import Context, Decision, Spec
from torchcb.reduction.arm_sets import Corners
from torchcb.reduction.base import (
    BaseReduction,
    LearnerName,
    LearnerOptions,
    build_learner,
    check_norms,
)
from torchcb.reduction.learner import Learner

MAX_LISTED = 16


class ProductReduction(BaseReduction):
    """Algorithm 2 of "Contexts can be Cheap", for a context that offers choices (B, d, m).

    The learner picks, for each coordinate, whether to play its largest or its smallest choice.
    That is a linear bandit in 2d dimensions, with no g to estimate. A decision's `probs` are each
    coordinate's own, and its `propensity` is that of the whole action.

    Args:
        spec: The problem's shape, with `coordinates`.
        learner: As for `Reduction`. One that eliminates lists all 2^d arms, so needs d <= 16.
        learner_options: Arguments for a learner that is given by name.
        theory: Use elimination with worst-case widths. It needs `spec.horizon`, and every
            action's norm to be at most 1.
        floor: Must be 0: there are m^d actions, and at most 2^d of them are ever played.
        seed: Fixes every draw.
    """

    takes_products = True

    def __init__(
        self,
        spec: Spec,
        learner: LearnerName | Learner | None = None,
        learner_options: LearnerOptions | None = None,
        theory: bool = False,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        if floor:
            raise ValueError(f"floor: ProductReduction expected 0, got {floor!r}")
        super().__init__(spec, build_learner(learner, learner_options, theory), 0.0, seed)
        self.fences = None if theory else Fences()
        self.theory, listed = theory, self.learner.needs_finite_arms
        if not spec.coordinates or spec.size or spec.action_features:
            raise ValueError(f"spec: ProductReduction needs coordinates alone, got {spec}")
        if listed and spec.coordinates > MAX_LISTED:
            raise ValueError(
                f"learner: {type(self.learner).__name__} would list 2^{spec.coordinates} arms, "
                f"over the limit of 2^{MAX_LISTED}; use 'thompson'"
            )
        self.begin(Corners(spec.coordinates, listed))

    def policy(self, context: Context) -> Tensor:
        return self._probs(context, *self._extremes(context))

    def decide(self, context: Context) -> Decision:
        self.check_horizon(context)
        self.check_batch(context)
        high, low = self._extremes(context)
        extras, planned = self.draw_slots(context), self.mixture.theta
        # Another theta plays the same action if it agrees wherever the two ends differ.
        signs = extras["theta"] * (high != low)
        agrees = signs @ planned.T == signs.abs().sum(1, keepdim=True)
        propensity = self.mixture.probability((agrees * self.mixture.mass).sum(1))
        action = high.where(extras["theta"] >= 0, low)
        return Decision(context, action, propensity, self._probs(context, high, low), extras)

    def _probs(self, context: Context, high: Tensor, low: Tensor) -> Tensor:
        assert context.choices is not None
        upward = ((self.mixture.theta >= 0) * self.mixture.mass[:, None]).sum(0)
        shares = torch.stack([upward, self.mixture.mass.sum() - upward], 1)
        mass = high.new_zeros(context.choices.shape)
        mass.scatter_add_(2, torch.stack([high, low], 2), shares.expand(len(high), -1, -1))
        return self.mixture.probability(mass)

    def _extremes(self, context: Context) -> tuple[Tensor, Tensor]:
        """(B, d) the first largest and first smallest choice of each coordinate."""
        assert context.choices is not None
        if context.mask is not None:
            raise ValueError("mask: ProductReduction expected none, got one")
        choices = context.choices.double()
        if self.theory:  # the longest action takes each coordinate's choice of largest size
            check_norms("choices", choices.abs().amax(2).norm(dim=1))
        return choices.argmax(2), choices.argmin(2)
