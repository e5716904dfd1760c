"""The reductions for contexts that are sets of K actions."""

from bisect import bisect_right
from os import PathLike
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchcb.agents import uniform
from torchcb.core import Context, Decision, Spec, generator, pick, sample
from torchcb.core.checks import (
    as_tensor,
    check_choice,
    check_count,
    check_finite,
    check_number,
    check_rows,
    check_shape,
)
from torchcb.reduction import nets, schedules
from torchcb.reduction.arm_sets import ArmSet, Net, Sample
from torchcb.reduction.base import BaseReduction, LearnerName, LearnerOptions, build_learner
from torchcb.reduction.features import action_vectors, count_features
from torchcb.reduction.g import best_actions, expected_best_action
from torchcb.reduction.learner import Learner

Thetas = Literal["sphere", "directions", "sparse"] | list[list[float]] | Tensor
#: Numbers in memory at once, when a large batch is turned into action vectors.
TILE = 2**23
#: Larger features could overflow a sum of squares.
LARGEST = 1e100
#: The length of a geometric grid's first batch, for each weight that is fitted.
ROUNDS_PER_WEIGHT = 10


class SetReduction(BaseReduction):
    """Plays argmax <a, theta> over each round's K actions. The arguments are `Reduction`'s."""

    #: Whether it estimates g from the contexts that it acts on.
    estimates_g = True

    def __init__(
        self,
        spec: Spec,
        learner: Learner,
        net: Thetas | None,
        radius: float | None,
        net_size: int,
        sparsity: int | None,
        theory: bool,
        floor: float,
        seed: int,
    ) -> None:
        super().__init__(spec, learner, floor, seed)
        self.features = count_features(type(self).__name__, spec)
        self.theory, self.floor_stream = theory, generator(self.seed, "floor")
        self.default_radius = self.require_horizon("theory") ** -0.5 if theory else 0.1
        self.radius = None if radius is None else check_number("radius", radius, above=True)
        self.net_size = check_count("net_size", net_size)
        self.sparsity = None if sparsity is None else check_count("sparsity", sparsity)
        if net is None and (sparsity or theory or radius or self.learner.needs_finite_arms):
            net = "sparse" if sparsity else "sphere" if theory or radius else "directions"
        if isinstance(net, str):
            check_choice("net", net, ["sparse"] if sparsity else ["sphere", "directions"])
        elif net is not None:
            net = as_tensor("net", net, "cpu", copy=True).double()
            check_shape("net", net, (max(len(net), 1) if net.ndim else "N", self.features))
            check_finite("net", net)
        kind = net if isinstance(net, str) else "your own"
        if (radius and kind not in ("sphere", "sparse")) or (sparsity and kind != "sparse"):
            name, value = ("sparsity", sparsity) if sparsity else ("radius", radius)
            raise ValueError(f"{name}: expected None with a net of {kind}, got {value}")
        self.net = net

    def build_arm_set(self, capacity: int | None, epochs: int) -> ArmSet:
        if self.net is None:
            return Sample(self.features, capacity, self.seed)
        radius = self.radius or self.default_radius
        if isinstance(self.net, Tensor):
            thetas = self.net
        elif self.sparsity:
            thetas = nets.sparse_net(self.features, self.sparsity, radius)
        elif self.net == "sphere":
            thetas = nets.sphere_net(self.features, radius)
        else:
            thetas = nets.quasi_random_directions(self.features, self.net_size, self.seed)
        return Net(thetas, epochs)

    def policy(self, context: Context) -> Tensor:
        return self._best_actions(context)[1]

    def decide(self, context: Context) -> Decision:
        self.check_horizon(context)
        actions, probs = self._best_actions(context)
        probs, extras = self.floored(context, probs), self.draw_slots(context)
        action = pick(actions, extras["slot"])
        if self.floor:
            # A round that the floor plays says nothing about g(theta), so it is in no epoch.
            mask = self.allowed(context)
            chance = self.floor * mask.sum(1, dtype=torch.float64)
            forced = sample(torch.stack([1 - chance, chance], 1), self.floor_stream).bool()
            action = sample(uniform(mask), self.floor_stream).where(forced, action)
            extras["epoch"].masked_fill_(forced, 0)
        if self.estimates_g:
            self._store(context)
        return Decision(context, action, pick(probs, action), probs, extras)

    def warm_start(self, x: Any = None, action_features: Any = None, mask: Any = None) -> None:
        """Estimate g on contexts that have no rewards, before the first round."""
        if self.rounds or not self.estimates_g:
            raise ValueError("warm_start: expected an agent that estimates g and has not yet acted")
        context = self._context(x, action_features, mask, None)
        self._best_actions(context)
        self._store(context)
        self.arm_set.refresh()
        self.begin(self.arm_set, self.batch_after(0))

    def batch_after(self, rewards: int) -> int | None:
        """How long a plan made after that many rewards must last, if that is fixed."""
        return None

    def unforced(self, mask: Tensor) -> Tensor:
        """(B,) the probability that theta, not the floor, plays in each context."""
        return (1 - self.floor * mask.sum(1, dtype=torch.float64)).clamp_min(1e-12)

    def _best_actions(self, context: Context) -> tuple[Tensor, Tensor]:
        """(B, M) each planned theta's action, and (B, K) the probabilities that they add up to."""
        pieces = []
        for part in self._tiles(context):
            sets = action_vectors(part, self.spec)
            if self.theory or sets.dtype == torch.float64:
                limit, norms = 1 if self.theory else LARGEST, sets.norm(dim=2) * self.allowed(part)
                check_rows("context", norms, norms <= 1.001 * limit, f"norms of at most {limit:g}")
            pieces.append(best_actions(self.mixture.theta, sets, part.mask))
        actions = torch.cat(pieces)
        mass = actions.new_zeros(len(context), int(self.count_actions(context)))
        mass.scatter_add_(1, actions, self.mixture.mass.expand_as(actions))
        return actions, self.mixture.probability(mass)

    def _store(self, context: Context) -> None:
        for part in self._tiles(self.arm_set.select(context)):
            mask = self.allowed(part)
            weights = self.unforced(mask) if self.floor else None
            self.arm_set.add(action_vectors(part, self.spec), mask, weights)

    def _tiles(self, context: Context) -> list[Context]:
        return context.split(TILE // (int(self.count_actions(context)) * self.features))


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
