"""What all the reductions share: a learner names g(theta), and the agent plays for theta."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_choice, check_rows
from torchcb.core.inputs import check_spec
from torchcb.core.memory import check_memory
from torchcb.core.randomness import derive_seed
from torchcb.reduction.active_plan import ActivePlan
from torchcb.reduction.arm_sets import ArmSet
from torchcb.reduction.cobe import COBE
from torchcb.reduction.elimination import PhasedElimination
from torchcb.reduction.learner import Arms, Learner
from torchcb.reduction.posterior import ArmThompson, ArmUCB

LearnerName = Literal["thompson", "ucb", "elimination", "cobe"]
LearnerOptions = dict[str, Any]
PLANNED = ("theta", "row", "tag")
EXTRAS = (*PLANNED, "slot", "plan", "epoch")


def build_learner(
    learner: LearnerName | Learner | None, options: LearnerOptions | None, theory: bool
) -> Learner:
    """The learner of that name, with those arguments; with `theory`, and worst-case constants."""
    if isinstance(learner, Learner):
        if options:
            raise ValueError(f"learner_options: expected none with a Learner, got {options}")
        if learner.in_use:
            raise ValueError("learner: expected a new one, got one that another agent uses")
        return learner
    name = learner or ("elimination" if theory else "thompson")
    builders: dict[str, Callable[..., Learner]] = {"elimination": PhasedElimination, "cobe": COBE}
    if theory:
        cautious = partial(PhasedElimination, widths="worst_case")
        builders = {"elimination": cautious, "cobe": partial(COBE, base=cautious(), caution=1.0)}
    else:
        builders |= {"thompson": ArmThompson, "ucb": ArmUCB}
    check_choice("learner", name, list(builders))
    for option in options or ():
        check_choice("learner_options", option, list(signature(builders[name]).parameters))
    return builders[name](**options or {})


def check_norms(name: str, norms: Tensor, limit: float = 1) -> None:
    """Refuse actions whose norms are over the limit by more than rounding. The paper's is 1."""
    check_rows(name, norms, norms <= 1.001 * limit, f"norms of at most {limit:g}")


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """One place of each distinct key, and for every key, which of those places has it."""
    values, inverse = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    return torch.empty_like(values).scatter_(0, inverse, places), inverse


class BaseReduction(Agent):
    """Plays the best action for the theta behind the learner's arm, and passes on the reward.

    Subclasses say how a theta becomes an action, and when the learner may plan. A decision's
    extras hold each round's `theta`, and the numbers of its `plan` and `epoch`.

    Attributes:
        unused: The number of rewards that the learner could not use.
    """

    spec: Spec
    unused: int
    epoch: int
    plans: int
    floored_rounds: int  # those played with a floor

    def __init__(self, spec: Spec, learner: Learner, floor: float, seed: int) -> None:
        check_spec(spec)
        super().__init__(spec, seed, floor)
        self.learner, self.mixture = learner, ActivePlan()
        if learner.needs_horizon or (learner.uses_horizon and spec.horizon):
            self.require_horizon(type(learner).__name__)
        for counter in ("unused", "epoch", "plans", "floored_rounds"):
            self.register_number(counter, 0)

    def require_horizon(self, who: str) -> int:
        if self.spec.horizon is None:
            raise ValueError(
                f"spec: {who} needs a horizon, got None; "
                "use dataclasses.replace(spec, horizon=rounds)"
            )
        self.needs_horizon = True
        return self.spec.horizon

    def begin(self, arm_set: ArmSet, batch: int | None = None) -> None:
        """Start an epoch: a fresh learner makes its first plan on these arms."""
        self.arm_set, self.epoch = arm_set, self.epoch + 1
        horizon = self.spec.horizon if self.needs_horizon else None
        with self._fork("start", self.epoch):
            with torch.device(self.device):
                self.learner.start(arm_set.features, horizon, derive_seed(self.seed, self.epoch))
            if not self.replan(batch):
                raise ValueError(f"{type(self.learner).__name__}.plan: expected a first plan")
        self.learner.in_use = True

    def replan(self, batch: int | None = None) -> bool:
        """Ask the learner for a plan. Returns whether there is a new one."""
        if (plan := self.learner.plan(self.arms(), batch)) is not None:
            self.mixture.adopt(plan, self.arm_set, self.learner.built_in)
            self.plans += 1
        return plan is not None

    def update(self, decision: Decision, reward: Tensor) -> bool:
        self.report(decision, reward)
        return self.replan()

    def report(self, decision: Decision, reward: Tensor, frozen: bool = False) -> None:
        """Credit each reward to g(theta). Neither the context nor the action is read.

        Unless it is `frozen`, g first takes in the latest contexts.
        """
        if missing := [name for name in EXTRAS if name not in decision.extras]:
            raise ValueError(f"decision: expected one that a reduction made, got no {missing[0]}")
        if not frozen:
            self.arm_set.refresh()
        extras, given = decision.extras, len(reward)
        if self.epoch > 1 or self.floored_rounds:
            usable = extras["epoch"] == self.epoch
            extras, reward = {name: extras[name][usable] for name in EXTRAS}, reward[usable]
        if len(reward):
            self.unused += self.learner.observe(self._pulled(extras), reward, extras["tag"]) or 0
        self.unused += given - len(reward)

    def _pulled(self, extras: dict[str, Tensor]) -> Tensor:
        """Each round's arm. Many rounds share a theta, and g is the costly step."""
        theta, row = extras["theta"], extras["row"]
        if len(row) == 1:
            return self.arm_set.g(theta, row)
        first, inverse = distinct(extras["plan"] * 2**24 + extras["slot"])
        return self.arm_set.g(theta[first], row[first])[inverse]

    def arms(self) -> Arms:
        """The linear bandit that the learner plays, with g as it is now estimated."""
        return self.arm_set.arms()

    def diagnostics(self) -> dict[str, float]:
        """The learner's figures, and the counts of policy switches and of unused rewards."""
        arms, listed = self.arms(), {}
        if arms.vectors is not None:
            listed = {"active_arms": len(arms.vectors), "misspecification": arms.error}
        counts = {"switches": self.updates, "unused_rewards": self.unused}
        return listed | self.learner.diagnostics() | counts

    def check_batch(self, context: Context) -> None:
        """Refuse a batch too large to hold each planned theta's choice in each round."""
        rounds, thetas = len(context), len(self.mixture.theta)
        request = f"{rounds:,} rounds under a plan of {thetas:,} thetas"
        check_memory("context", request, 16 * rounds * thetas, "act on fewer rounds at a time")

    def draw_slots(self, context: Context) -> dict[str, Tensor]:
        """Each round's entry of the plan, as a decision's extras."""
        slot, mixture = self.mixture.draw(len(context), self.stream), self.mixture
        extras = {name: getattr(mixture, name).index_select(0, slot) for name in PLANNED}
        numbers = {"plan": self.plans, "epoch": self.epoch}
        return extras | {"slot": slot} | {k: torch.full_like(slot, v) for k, v in numbers.items()}
