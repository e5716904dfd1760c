"""The reductions that estimate g from the contexts that they meet."""

from bisect import bisect_right
from typing import Literal

from torch import Tensor

from torchcb.core import Decision, Spec
from torchcb.core.checks import (
    check_choice,
    check_count,
    check_number,
)
from torchcb.reduction import schedules
from torchcb.reduction.base import LearnerName, LearnerOptions, build_learner
from torchcb.reduction.learner import Learner
from torchcb.reduction.set_reduction import SetReduction, Thetas

#: The length of a geometric grid's first batch, for each weight that is fitted.
ROUNDS_PER_WEIGHT = 10


class Reduction(SetReduction):
    """Solves a contextual bandit with a linear-bandit learner, on g estimated from the contexts.

    This is Algorithm 1 of "Contexts can be Cheap". Contexts must be independent draws from one
    distribution. By default Thompson sampling runs on all of g's image, with no net.

    Args:
        spec: The problem's shape.
        learner: A built-in learner's name, or any `Learner`. By default "thompson", or
            "elimination" with `theory`.
        net: The thetas to choose from: a true "sphere" net, quasi-random "directions", a
            "sparse" net, or your own (N, d). By default there is none, unless another
            setting calls for one.
        radius: The radius of a "sphere" or "sparse" net. By default 0.1, or 1 / sqrt(T) with
            `theory`.
        net_size: The number of "directions".
        sparsity: The most non-zeros that theta may have.
        max_contexts: Without a net, how many of the latest contexts g is averaged over.
        restart: Freeze g for epochs that double, and start a fresh learner in each. It needs a
            net. By default, as `theory`.
        learner_options: Arguments for a learner that is given by name.
        theory: Use the paper's net, epochs and worst-case widths. It needs `spec.horizon`, and
            actions of norm at most 1.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.
    """

    def __init__(
        self,
        spec: Spec,
        learner: LearnerName | Learner | None = None,
        net: Thetas | None = None,
        radius: float | None = None,
        net_size: int = 1024,
        sparsity: int | None = None,
        max_contexts: int = 4096,
        restart: bool | None = None,
        learner_options: LearnerOptions | None = None,
        theory: bool = False,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        learner = build_learner(learner, learner_options, theory)
        super().__init__(spec, learner, net, radius, net_size, sparsity, theory, floor, seed)
        self.max_contexts = check_count("max_contexts", max_contexts)
        self.restart = theory if restart is None else restart
        if self.restart and self.net is None:
            raise ValueError("net: expected one for restart=True, got None")
        epochs = schedules.count_doublings(spec.horizon if self.needs_horizon else None)
        self.begin(self.build_arm_set(max_contexts, epochs))

    def next_boundary(self, round: int) -> int | None:
        # A fresh learner must not play a long batch on its first plan.
        return schedules.next_phase(round, self.features) if self.restart else None

    def update(self, decision: Decision, reward: Tensor) -> bool:
        self.report(decision, reward, frozen=self.restart)
        if self.restart and self.learned + len(reward) >= schedules.next_epoch(self.learned):
            self.arm_set.refresh()
            self.begin(self.arm_set)
            return True
        return self.replan()


class BatchedReduction(SetReduction):
    """A reduction that changes its policy only O(log log T) times: the paper's Algorithm 3.

    It needs `spec.horizon`. A batch ends once as many rewards have come as its grid says.

    Args:
        spec: The problem's shape.
        learner: As for `Reduction`. Elimination has one phase in each batch.
        net: As for `Reduction`.
        radius: The radius of a "sphere" or "sparse" net.
        net_size: The number of "directions".
        sparsity: The most non-zeros that theta may have.
        max_contexts: Without a net, how many of the latest contexts g is averaged over.
        batches: The most batches. By default about 2 log2 log2 T, which is 8 at T = 100,000.
        grid: The paper's "paired" lengths, or "geometric" ones. By default "paired" for a
            learner that eliminates.
        learner_options: Arguments for a learner that is given by name.
        theory: Use the paper's net and worst-case widths.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.

    Attributes:
        ends: The rounds at which the batches end.
    """

    def __init__(
        self,
        spec: Spec,
        learner: LearnerName | Learner | None = None,
        net: Thetas | None = None,
        radius: float | None = None,
        net_size: int = 1024,
        sparsity: int | None = None,
        max_contexts: int = 4096,
        batches: int | None = None,
        grid: Literal["geometric", "paired"] | None = None,
        learner_options: LearnerOptions | None = None,
        theory: bool = False,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        learner = build_learner(learner, learner_options, theory)
        super().__init__(spec, learner, net, radius, net_size, sparsity, theory, floor, seed)
        horizon = self.require_horizon("BatchedReduction")
        self.max_contexts = check_count("max_contexts", max_contexts)
        batches = schedules.count_batches(horizon) if batches is None else batches
        self.batches = check_count("batches", batches)
        check_number("batches", batches, 1, 1000)
        self.grid = grid or ("paired" if self.learner.needs_finite_arms else "geometric")
        check_choice("grid", self.grid, ["geometric", "paired"])
        if self.grid == "paired":
            self.ends = schedules.paired_grid(horizon, batches)
        else:
            self.ends = schedules.geometric_grid(
                horizon, batches, ROUNDS_PER_WEIGHT * (self.features + 1)
            )
        self.begin(self.build_arm_set(max_contexts, batches), self.ends[0])

    def next_boundary(self, round: int) -> int | None:
        return self.ends[bisect_right(self.ends, round)] if round < self.ends[-1] else None

    def batch_after(self, rewards: int) -> int | None:
        return None if (end := self.next_boundary(rewards)) is None else end - rewards

    def update(self, decision: Decision, reward: Tensor) -> bool:
        self.report(decision, reward)
        rewards = self.learned + len(reward)
        if self.next_boundary(rewards) in (None, self.next_boundary(self.learned)):
            return False
        return self.replan(self.batch_after(rewards))
