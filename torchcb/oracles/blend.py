"""The default oracle."""

from dataclasses import replace

import torch
from torch import Tensor

from torchcb.core import Context, Spec
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.oracles.base import Oracle, count_models, require_scorable
from torchcb.oracles.hashed.hashed import Hashed
from torchcb.oracles.kernel.columns import TokenKernel
from torchcb.oracles.kernel.kernel import MAX_CAPACITY, Kernel, kernel_bytes
from torchcb.oracles.kernel.text import TextKernel
from torchcb.oracles.linear.scaled_ridge import ScaledRidge
from torchcb.oracles.mixture import Mixture
from torchcb.oracles.neural.mlp import MLP

#: The linear model's cost is cubic in its weights, so it is left out above this many.
MAX_LINEAR = 256
#: A member that could outgrow this many bytes is left out, on every machine alike.
MAX_BYTES = 2**32
#: A column gets up to 4 cosines, and the network at most this many in all.
MAX_COSINES = 128
#: That of the kernel model. With tokens, no member has one.
HEAD_START = 8.0


class Blend(Mixture):
    """A `Mixture` of `Kernel`, `MLP` and `ScaledRidge`, or of those that suit the problem.

    With tokens, `Hashed` takes the linear model's place, a kernel model of text joins, and those
    that have clearly lost rest.

    Args:
        spec: The problem's shape.
        capacity: The most rows that the kernel model keeps for an action.
        hidden: The width of each of the network's hidden layers.
        lr: The network's learning rate.
        replays: The number of rows that the network trains on for each new row.
        seed: Fixes the network's initial weights and replayed rows.
        half_life: As for `Ridge`. The kernel model cannot forget, and is then left out.
    """

    suggested_gamma_scale = 100.0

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
        require_scorable("Blend", spec, tokens=True)
        capacity = check_count("capacity", capacity)
        check_number("capacity", capacity, high=MAX_CAPACITY)
        oracles: list[Oracle] = []
        whole, spec = spec, replace(spec, tokens=False)
        columns = (spec.size + spec.action_features) * bool(spec.actions or spec.action_features)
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
        if whole.tokens:
            if not columns:  # these do not forget, but lose their weight once they are stale
                oracles = [TokenKernel(whole, shared, capacity) for shared in (False, True)]
            oracles = [Hashed(whole, half_life=half_life), *oracles, TextKernel(whole, half_life)]
            self.width_weight = Hashed.width_weight
            self.suggested_gamma_scale = Hashed.suggested_gamma_scale
        elif not columns or _suits_ridge(spec):
            oracles.append(ScaledRidge(spec, half_life=half_life))
        head_start = 0.0 if whole.tokens else HEAD_START
        super().__init__(whole, oracles, head_start, half_life, resting=whole.tokens)
        self.capacity, self.hidden = capacity, tuple(hidden)
        self.lr, self.replays, self.seed = lr, replays, check_seed(seed)
        if not self._with_width:  # the network is alone
            self.suggested_gamma_scale = Oracle.suggested_gamma_scale

    def count_weight(self) -> float:
        return self.oracles[0].count_weight()

    def offers(self, method: str) -> bool:
        return method == "width" or super().offers(method)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if self._with_width:
            return super().estimate(context)
        return (means := self(context)), torch.zeros_like(means)


def _suits_ridge(spec: Spec) -> bool:
    weights = (spec.size + 1) * (spec.action_features + 1)
    return weights <= MAX_LINEAR and 16 * count_models(spec) * weights**2 <= MAX_BYTES
