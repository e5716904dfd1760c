"""The oracle of neural-linear UCB and Thompson sampling."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, pick
from torchcb.core.checks import check_finite
from torchcb.core.inputs import check_spec
from torchcb.core.memory import in_tiles
from torchcb.oracles.base import BuiltInOracle, require_scorable
from torchcb.oracles.linear.ridge import Ridge
from torchcb.oracles.neural.losses import Loss
from torchcb.oracles.neural.mlp import MLP
from torchcb.oracles.neural.neural import Neural
from torchcb.oracles.neural.trainer import Groups, OptimizerChoice, Scheduler

#: The network moves once the rows that it has yet to see are this share of those remembered.
FRESH = 0.1


class NeuralLinear(BuiltInOracle):
    """Ridge regression on a network's last hidden layer, which gives it a mean and a width.

    The regression learns from each row at once. The network stands still until a tenth of the
    rows are new. Then it trains on them, and the regression is refitted to the new features, so
    the two always agree. The other options are `Neural`'s.

    Args:
        spec: The problem's shape.
        module: As for `Neural`, and the `nn.Linear` that it defines last gives the scores.
            By default, an `MLP`.
        hidden: For the default, the width of each hidden layer.
        penalty: The ridge penalty.
        lr: By default, `MLP`'s or `Neural`'s.
        seed: Fixes the network's initial weights and its training.
    """

    spec: Spec

    def __init__(
        self,
        spec: Spec,
        module: nn.Module | None = None,
        hidden: tuple[int, ...] = (128, 64),
        penalty: float = 1.0,
        lr: float | None = None,
        capacity: int = 100_000,
        seed: int = 0,
        loss: Loss = None,
        optimizer: OptimizerChoice = "adam",
        replays: int = 64,
        minibatch: int = 64,
        averaging: float = 0.0,
        scheduler: Scheduler | None = None,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        cache_frozen: bool = True,
    ) -> None:
        check_spec(spec)
        own = module is not None  # it may read dicts and tokens
        require_scorable("NeuralLinear", replace(spec, structured=False) if own else spec, own)
        super().__init__(spec)
        options: dict = {"loss": loss, "optimizer": optimizer, "replays": replays, "seed": seed}
        options |= {"minibatch": minibatch, "capacity": capacity, "averaging": averaging}
        options |= {"scheduler": scheduler, "clip_norm": clip_norm, "groups": groups}
        vars(self).update(options, module=module)  # the network holds their state
        self.hidden, self.penalty, self.lr, self.cache_frozen = hidden, penalty, lr, cache_frozen
        options |= {} if lr is None else {"lr": lr}
        # A remembered row has the played action's features alone.
        spec = replace(spec, actions=None) if spec.action_features else spec
        self.network = (
            MLP(spec, hidden, **options)
            if module is None
            else Neural(module, spec, head=False, cache_frozen=cache_frozen, **options)
        )
        linear = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)]
        if not linear:
            raise ValueError("module: expected one that ends in an nn.Linear, got one with none")
        self._size = size = linear[-1].in_features
        self._scored = bool(spec.action_features or not spec.actions)
        shape = (0, None, size) if self._scored else (size, spec.actions, 0)
        self.head = Ridge(Spec(*shape, spec.reward_range, spec.horizon), penalty)

    def forward(self, context: Context) -> Tensor:
        return torch.cat([self.head(hidden) for hidden in self._embedded(context)])

    def width(self, context: Context) -> Tensor:
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        tiles = [(self.head(hidden), self.head.width(hidden)) for hidden in self._embedded(context)]
        means, widths = zip(*tiles, strict=True)
        return torch.cat(means), torch.cat(widths)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        replay, rows = self.network.replay, len(reward)
        if self.network.waiting + rows < FRESH * min(len(replay) + rows, replay.capacity):
            hidden = self._features(context)
            if hidden.ndim == 3:
                hidden = pick(hidden, action).unsqueeze(1)
            with self.network.updated(context, action, reward, due=False):
                own = action if hidden.ndim == 2 else torch.zeros_like(action)
                self.head.update(self._context(hidden), own, reward)
            return
        self._features(context[:1])  # refuses a module that does not suit
        with torch.device(context.device):
            head = Ridge(self.head.spec, self.penalty)
        with self.network.updated(context, action, reward, due=True):
            for hidden, *feedback in self.network.remembered_features():
                head.update(self._context(hidden), *feedback)
        self.head = head

    def _embedded(self, context: Context) -> Iterator[Context]:
        return (self._context(self._features(tile)) for tile in in_tiles(context, self._size))

    def _context(self, hidden: Tensor) -> Context:
        return Context(None, hidden) if self._scored else Context(hidden)

    def _features(self, context: Context) -> Tensor:
        hidden = self.network.features(context)
        if hidden.shape[-1] != self._size:
            raise ValueError(
                "module: expected the nn.Linear that it defines last to run last, and once, on "
                f"{self._size} features; got {hidden.shape[-1]}"
            )
        if (outputs := self.network.runner.actions) and outputs != self.spec.actions:
            raise ValueError(f"the module's output: expected {self.spec.actions}, got {outputs}")
        check_finite("the module's last hidden layer", hidden)
        return hidden
