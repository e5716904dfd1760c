"""What the reductions share when a context is a set of K actions."""

from typing import Any, Literal

import torch
from torch import Tensor

from torchcb.agents import uniform
from torchcb.agents.fences import Fences
from torchcb.core import Context, Decision, Spec, generator, pick
from torchcb.core.checks import (
    as_tensor,
    check_choice,
    check_count,
    check_finite,
    check_number,
    check_shape,
)
from torchcb.core.memory import check_memory
from torchcb.core.randomness import uniform_draws
from torchcb.functional import first_best, sample
from torchcb.reduction import nets
from torchcb.reduction.arm_sets import SMALL, ArmSet, Net, Sample
from torchcb.reduction.base import BaseReduction, check_norms, distinct
from torchcb.reduction.features import action_vectors, count_features
from torchcb.reduction.g import best_actions
from torchcb.reduction.learner import Learner

Thetas = Literal["sphere", "directions", "sparse"] | list[list[float]] | Tensor
#: Numbers in memory at once, when a large batch is turned into action vectors.
TILE = 2**23
#: A plan of more thetas is searched for repeats before it is played.
FEW_THETAS = 256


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
        self.fences = None if theory else Fences()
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
        return Net(thetas, epochs, self.learner.failure_probability())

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
            draws = uniform_draws(2 * len(context), self.floor_stream, self.device).view(2, -1)
            forced = draws[0] >= 1 - chance
            action = sample(uniform(mask), draws[1]).where(forced, action)
            extras["epoch"].masked_fill_(forced, 0)
            self.floored_rounds += len(context)
        if self.estimates_g:
            self._store(context)
        return Decision(context, action, pick(probs, action), probs, extras)

    def warm_start(self, x: Any = None, action_features: Any = None, mask: Any = None) -> None:
        """Estimate g on contexts that have no rewards, before the first round."""
        if self.rounds or not self.estimates_g:
            raise ValueError("warm_start: expected an agent that estimates g and has not yet acted")
        with self._turn(), self._modes("act"):
            context = self.as_context(x, action_features, mask)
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
        self.check_batch(context)
        repeats: slice | Tensor = slice(None)
        thetas, pieces = self.mixture.theta, []
        if self.net is not None and len(thetas) > FEW_THETAS:  # COBE's learners share most arms
            first, repeats = distinct(self.mixture.row)
            thetas = thetas[first]
        for part in self._tiles(context):
            sets = action_vectors(part, self.spec)
            if self.theory:
                check_norms("context", sets.norm(dim=2) * self.allowed(part))
            if len(sets) == 1 and len(thetas) * sets.numel() <= SMALL:
                pieces.append(first_best(thetas, sets, part.mask)[0])
            else:
                pieces.append(best_actions(thetas, sets, part.mask))
        actions = torch.cat(pieces)[:, repeats]
        mass = actions.new_zeros(len(context), int(self.count_actions(context)))
        mass.scatter_add_(1, actions, self.mixture.mass.expand_as(actions))
        return actions, self.mixture.probability(mass)

    def _store(self, context: Context) -> None:
        for part in self._tiles(self.arm_set.select(context)):
            weights = self.unforced(self.allowed(part)) if self.floor else None
            self.arm_set.add(action_vectors(part, self.spec), part.mask, weights)

    def _tiles(self, context: Context) -> list[Context]:
        actions = int(self.count_actions(context))
        request = f"{actions:,} actions of {self.features:,} features each"
        check_memory("context", request, 16 * actions * self.features)
        return context.split(TILE // (actions * self.features))
