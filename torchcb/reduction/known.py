"""The reduction for a known distribution of contexts."""

from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from torchcb.core import Spec
from torchcb.core.checks import (
    as_tensor,
    check_finite,
    check_shape,
)
from torchcb.reduction.base import LearnerName, LearnerOptions, build_learner, check_norms
from torchcb.reduction.g import expected_best_action
from torchcb.reduction.learner import Learner
from torchcb.reduction.set_reduction import SetReduction, Thetas


class KnownReduction(SetReduction):
    """The reduction for a known distribution of contexts: the paper's Theorem 1.

    g is exact if the distribution has finite support. For any other, pass a large sample.

    Args:
        spec: The problem's shape.
        support: (n, K, d) the possible action sets, or the path of a .npy file of them. Where
            contexts have an x, they are `action_vectors(contexts, spec)`.
        weights: (n,) their probabilities. By default they are equal.
        mask: (n, K) True where an action is allowed.
        learner: As for `Reduction`.
        net: As for `Reduction`.
        radius: The radius of a "sphere" or "sparse" net.
        net_size: The number of "directions".
        sparsity: The most non-zeros that theta may have.
        learner_options: Arguments for a learner that is given by name.
        theory: Use the paper's net and worst-case widths.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.
    """

    estimates_g = False

    def __init__(
        self,
        spec: Spec,
        support: list[list[list[float]]] | str | Tensor,
        weights: list[float] | Tensor | None = None,
        mask: list[list[bool]] | Tensor | None = None,
        learner: LearnerName | Learner | None = None,
        net: Thetas | None = None,
        radius: float | None = None,
        net_size: int = 1024,
        sparsity: int | None = None,
        learner_options: LearnerOptions | None = None,
        theory: bool = False,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        learner = build_learner(learner, learner_options, theory)
        super().__init__(spec, learner, net, radius, net_size, sparsity, theory, floor, seed)
        sets = self.support = as_tensor("support", _loaded(support), "cpu", copy=True)
        check_shape("support", sets, ("n", "K", self.features))
        check_finite("support", sets)
        self.weights = as_tensor(
            "weights", np.ones(len(sets)) if weights is None else weights, "cpu", copy=True
        )
        self.mask = as_tensor(
            "mask", np.ones(sets.shape[:2], bool) if mask is None else mask, "cpu", copy=True
        )
        # This checks the three against each other.
        expected_best_action(sets.new_zeros(1, self.features), sets, self.mask, self.weights)
        if theory:
            check_norms("support", sets.double().norm(dim=2) * self.mask)
        arm_set = self.build_arm_set(capacity=None, epochs=0)
        arm_set.add(sets, self.mask, self.weights * self.unforced(self.mask))
        arm_set.refresh()
        self.begin(arm_set)


def _loaded(support: Any) -> Any:
    if not isinstance(support, str | PathLike):
        return support
    try:
        return np.load(support)
    except (OSError, EOFError, ValueError) as error:
        raise ValueError(f"support: expected a .npy file of numbers, got {support}") from error
