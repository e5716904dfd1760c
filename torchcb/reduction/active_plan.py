"""A learner's plan, checked and translated into thetas."""

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.checks import as_tensor, check_finite, check_rows, check_shape
from torchcb.core.randomness import uniform_draws
from torchcb.reduction.arm_sets import ArmSet
from torchcb.reduction.learner import Plan


class ActivePlan(Float64):
    """The plan in force: M thetas, the learner's labels for them, and their probabilities."""

    #: Probabilities are whole multiples of 1 / `TOTAL`, so they add up exactly in any order.
    TOTAL = 2**52
    theta: Tensor
    row: Tensor
    tag: Tensor
    mass: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("theta", "row", "tag", "mass"):
            self.register_resizable(name, torch.empty(0))

    def adopt(self, plan: Plan, arm_set: ArmSet, built_in: bool) -> None:
        """Follow this plan. The values in that of a `built_in` learner are not checked."""
        choice = self._own("Plan.choice", plan.choice)
        if not (size := len(choice)):
            raise ValueError("Plan.choice: expected at least one arm, got none")
        if choice.is_floating_point():
            check_shape("Plan.choice", choice, (size, arm_set.features))
            if not built_in:
                check_finite("Plan.choice", choice)
        elif (vectors := arm_set.arms().vectors) is None:
            raise ValueError("Plan.choice: expected directions, since no arms are listed, got rows")
        else:
            valid = (choice >= 0) & (choice < len(vectors))
            check_shape("Plan.choice", choice, (size,))
            check_rows("Plan.choice", choice, valid, f"rows from 0 to {len(vectors) - 1}")
        theta, row = arm_set.resolve(choice)
        tag = torch.zeros_like(row) if plan.tags is None else self._own("Plan.tags", plan.tags)
        check_shape("Plan.tags", tag, (size,))
        if plan.weights is None:
            mass = torch.full_like(row, self.TOTAL // size)
        else:
            weights = self._own("Plan.weights", plan.weights)
            check_shape("Plan.weights", weights, (size,))
            shares = weights.double() / weights.abs().sum()
            check_rows("Plan.weights", weights, shares >= 0, "probabilities")
            mass = (shares * self.TOTAL).long()
        self.theta, self.row, self.tag, self.mass = theta, row, tag, mass

    def draw(self, rounds: int, stream: torch.Generator) -> Tensor:
        """(B,) slots, which depend on no context."""
        ends = self.mass.cumsum(0)
        points = uniform_draws(rounds, stream, ends.device) * ends[-1]
        return torch.searchsorted(ends, points.long(), right=True)

    def probability(self, mass: Tensor) -> Tensor:
        return mass.double() / self.mass.sum()

    def _own(self, name: str, value: Tensor) -> Tensor:
        """A float64 or int64 copy on this device, which the learner can no longer change."""
        value = as_tensor(name, value, self.mass.device, copy=True)
        return value.double() if value.is_floating_point() else value.long()
