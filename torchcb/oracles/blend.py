"""The default oracle."""

import torch
from torch import Tensor

from torchcb.core import Context, Spec
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.oracles.base import Oracle, count_models, require_scorable
from torchcb.oracles.kernel import MAX_CAPACITY, Kernel, kernel_bytes
from torchcb.oracles.mixture import Mixture
from torchcb.oracles.mlp import MLP
from torchcb.oracles.scaled_ridge import ScaledRidge
from torchcb.oracles.tally import Tally, neglect

#: The linear model's cost is cubic in its weights, so it is left out above this many.
MAX_LINEAR = 256
#: A member that could outgrow this many bytes is left out, on every machine alike.
MAX_BYTES = 2**32
#: A column gets up to 4 cosines, and the network at most this many in all.
MAX_COSINES = 128


def stake(best: Tensor, high: float, span: float, error: float) -> Tensor:
    """What there is to gain by exploring in each round, given its `best` predicted mean.

    That is the way up to just past the highest reward, and at most three typical errors.
    """
    return (high + 0.05 * span - best).clamp(0, 3 * error)


class Blend(Mixture):
    """A `Mixture` of `Kernel`, `MLP` and `ScaledRidge`, with a width made for optimism.

    The width is the mixture's, scaled by what there is to gain in that round, plus a term for
    actions that are often offered and seldom played.

    Args:
        spec: The problem's shape.
        capacity: The most rows that the kernel model keeps for an action.
        hidden: The width of each of the network's hidden layers.
        lr: The network's learning rate.
        replays: The number of rows that the network trains on for each new row.
        seed: Fixes the network's initial weights and replayed rows.
        half_life: As for `Ridge`. The kernel model cannot forget, and is then left out.
    """

    suggested_optimism = 1.0
    suggested_gamma_scale = 100.0
    highest: int  # how often the highest reward so far has been paid

    def __init__(
        self,
        spec: Spec,
        capacity: int = 400,
        hidden: tuple[int, ...] = (128, 128),
        lr: float = 0.007,
        replays: int = 24,
        seed: int = 0,
        half_life: float | None = None,
    ) -> None:
        require_scorable("Blend", spec)
        columns = spec.size + spec.action_features
        oracles: list[Oracle] = []
        capacity = check_count("capacity", capacity)
        check_number("capacity", capacity, high=MAX_CAPACITY)
        if columns and not half_life and kernel_bytes(spec, capacity) <= MAX_BYTES:
            oracles.append(Kernel(spec, capacity=capacity))
        if columns:
            network = MLP(
                spec,
                hidden,
                optimizer="adamw",
                lr=lr,
                replays=replays,
                minibatch=256,
                frequencies=min(4, MAX_COSINES // columns),
                averaging=0.05,
                seed=seed,
                half_life=half_life,
            )
            oracles.append(network)
        weights = (spec.size + 1) * (spec.action_features + 1)
        models = count_models(spec)
        if not columns or (weights <= MAX_LINEAR and 16 * models * weights**2 <= MAX_BYTES):
            oracles.append(ScaledRidge(spec, half_life=half_life))
        super().__init__(spec, oracles, head_start=8.0, half_life=half_life)
        self.capacity, self.hidden = capacity, tuple(hidden)
        self.lr, self.replays, self.seed = lr, replays, check_seed(seed)
        self.tally = Tally(spec.actions)
        self.register_number("highest", 0)
        if not self._with_width:  # the network is alone
            self.suggested_gamma_scale = Oracle.suggested_gamma_scale

    def offers(self, method: str) -> bool:
        return method == "width" or super().offers(method)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if self._with_width:
            means, width = super().estimate(context)
        else:
            width = torch.zeros_like(means := self(context))
        if not (span := self.rewards.span):
            return means, width
        low, high, mask = self.rewards.low, self.rewards.high, context.mask
        error = self.stacking.error or self.rewards.deviation
        best = (means if mask is None else means.where(mask, -torch.inf)).amax(1, keepdim=True)
        offered, played, surprise = self.tally(context)
        actions = means.shape[1] if mask is None else mask.sum(1, keepdim=True).double()
        noise, reach = torch.full_like(best, error), span * ((played == 0).double() + 0.5)
        if self.spec.reward_range or self.highest > 1:
            # Rewards have a ceiling. An action as good as the best could be this noisy.
            noise = ((high - best) * (best - low)).clamp_min(error**2).sqrt()
        else:
            # Far more may be on offer, and the actions share a budget of tries to find it.
            reach = reach + 12 * span / actions
        doubt = 0.6 * width / span * stake(best, high, span, error)
        # A model that all the actions share can go on underrating one. Chance is discounted.
        doubt += (surprise - 2 * error / played.clamp_min(1).sqrt()).clamp_min(0)
        return means, doubt + neglect(offered, played, actions, 1.3 * noise, reach)

    def _absorb(self, context: Context, action: Tensor, reward: Tensor) -> Tensor:
        before, weights = self.rewards.high, self.stacking.weights
        shared = context.action_features is not None and self.rewards.span
        means = super()._absorb(context, action, reward)
        surprise = reward - means @ weights if shared else torch.zeros_like(reward)
        self.tally.add(context, action, surprise)
        earlier = self.highest if self.rewards.high == before else 0
        self.highest = earlier + int((reward == self.rewards.high).sum())
        return means
