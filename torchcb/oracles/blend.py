"""The default oracle."""

from torch import Tensor

from torchcb.core import Context, Spec
from torchcb.core.checks import check_count, check_seed
from torchcb.oracles.base import Oracle, require_scorable
from torchcb.oracles.kernel import Kernel
from torchcb.oracles.mixture import Mixture
from torchcb.oracles.mlp import MLP
from torchcb.oracles.scaled_ridge import ScaledRidge
from torchcb.oracles.tally import Tally, neglect

#: The linear model's cost is cubic in its weights, so it is left out above this many.
MAX_LINEAR = 256
#: A column gets up to 4 cosines, and the network at most this many in all.
MAX_COSINES = 128
MARGIN, ERRORS, DOUBT, NOISE, SPAN = 0.05, 3.0, 0.6, 0.8, 0.5


class Blend(Mixture):
    """A `Mixture` of `ScaledRidge`, `Kernel` and `MLP`, with a width made for optimism.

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

    def __init__(
        self,
        spec: Spec,
        capacity: int = 400,
        hidden: tuple[int, ...] = (64, 64),
        lr: float = 0.01,
        replays: int = 24,
        seed: int = 0,
        half_life: float | None = None,
    ) -> None:
        require_scorable("Blend", spec)
        oracles: list[Oracle] = []
        if (spec.size + 1) * (spec.action_features + 1) <= MAX_LINEAR:
            oracles.append(ScaledRidge(spec, half_life=half_life))
        if columns := spec.size + spec.action_features:
            options: dict = {"frequencies": min(4, MAX_COSINES // columns), "seed": seed}
            options["half_life"] = half_life
            if half_life is None:
                oracles.append(Kernel(spec, capacity=capacity))
            oracles.append(
                MLP(spec, hidden, "log", "adamw", lr, replays, 256, averaging=0.05, **options)
            )
        super().__init__(spec, oracles)
        self.capacity, self.hidden = check_count("capacity", capacity), tuple(hidden)
        self.lr, self.replays, self.seed = lr, replays, check_seed(seed)
        self.half_life = half_life
        self.tally = Tally(spec.actions)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        means, width = super().estimate(context)
        if not (span := self.rewards.span):
            return means, width
        noise = self.stacking.error or self.rewards.deviation
        allowed = means if context.mask is None else means.where(context.mask, self.rewards.low)
        headroom = self.rewards.high + MARGIN * span - allowed.amax(1, keepdim=True)
        stake = DOUBT * headroom.clamp(0, ERRORS * noise)
        actions = means.shape[1] if context.mask is None else context.mask.sum(1, keepdim=True)
        offered, played = self.tally(context)
        idle = neglect(offered, played, actions, NOISE * noise, SPAN * span)
        return means, stake * width / span + idle

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        super().update(context, action, reward)
        self.tally.add(context, action)
