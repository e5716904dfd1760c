"""The oracle of neural-linear UCB and Thompson sampling."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, pick
from torchcb.core.checks import check_finite, check_shape
from torchcb.core.memory import in_tiles, slices
from torchcb.oracles.base import BuiltInOracle, require_scorable
from torchcb.oracles.linear.ridge import Ridge
from torchcb.oracles.neural.mlp import MLP
from torchcb.oracles.neural.neural import Neural
from torchcb.oracles.replay import Replay

#: The network moves once the rows that it has yet to see are this share of those remembered.
FRESH = 0.1


class NeuralLinear(BuiltInOracle):
    """Ridge regression on a network's last hidden layer, which gives it a mean and a width.

    The regression learns from each row at once. The network stands still until a tenth of the
    rows are new. Then it trains on them, and the regression is refitted to the new features, so
    the two always agree.

    Args:
        spec: The problem's shape.
        module: As for `Neural`, and the `nn.Linear` that it defines last gives the scores.
            By default, an `MLP`.
        hidden: For the default, the width of each hidden layer.
        penalty: The ridge penalty.
        lr: The network's learning rate.
        capacity: The number of recent rows remembered.
        seed: Fixes the network's initial weights and its training.
    """

    spec: Spec
    trained: int

    def __init__(
        self,
        spec: Spec,
        module: nn.Module | None = None,
        hidden: tuple[int, ...] = (128, 64),
        penalty: float = 1.0,
        lr: float = 1e-3,
        capacity: int = 100_000,
        seed: int = 0,
    ) -> None:
        require_scorable("NeuralLinear", spec)
        super().__init__(spec)
        self.hidden, self.penalty, self.lr, self.capacity = hidden, penalty, lr, capacity
        self.seed = seed
        vars(self)["module"] = module  # the network holds its state
        # A remembered row has the played action's features alone.
        spec = replace(spec, actions=None) if spec.action_features else spec
        self.network = (
            MLP(spec, hidden, lr=lr, capacity=capacity, seed=seed)
            if module is None
            else Neural(module, spec, lr=lr, capacity=capacity, seed=seed)
        )
        self._linear = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)]
        if not self._linear:
            raise ValueError("module: expected one that ends in an nn.Linear, got one with none")
        self._size = size = self._linear[-1].in_features
        if spec.action_features:
            self.head = Ridge(replace(spec, features=0, action_features=size), penalty)
        else:
            self.head = Ridge(replace(spec, features=size), penalty)
        self.replay = Replay(capacity, "x", "played_features", "action", "reward")
        self.register_number("trained", 0)

    def forward(self, context: Context) -> Tensor:
        return torch.cat([self.head(hidden) for hidden in self._embedded(context)])

    def width(self, context: Context) -> Tensor:
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        tiles = [(self.head(hidden), self.head.width(hidden)) for hidden in self._embedded(context)]
        means, widths = zip(*tiles, strict=True)
        return torch.cat(means), torch.cat(widths)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        self.network.check_module(context, action)
        x = played = reward.new_empty(len(reward), 0)
        if context.x is not None:
            x = context.x
        if context.action_features is not None:
            played = pick(context.action_features, action).unsqueeze(1)
            action = torch.zeros_like(action)
        x, played = (
            # For a user's module, integers may be tokens.
            part.double() if part.is_floating_point() or self.module is None else part
            for part in (x, played)
        )
        hidden = self._embed(self._context(x, played))
        undo = self.replay.add(x, played, action, reward)
        try:
            if self.replay.count - self.trained >= FRESH * len(self.replay):
                self._move()
            else:
                self.head.update(hidden, action, reward)
        except BaseException:
            undo()
            raise

    def _move(self) -> None:
        """Train the network on the new rows, and refit the head to all that are remembered."""
        new = self.replay.latest(self.replay.count - self.trained)
        x, played, action, reward = self.replay[new]
        with torch.device(new.device):
            head = Ridge(self.head.spec, self.penalty)
        with self.network.updated(self._context(x, played), action, reward):
            # Each call refits every model that it touches, so there are few calls.
            for rows in slices(len(self.replay), (self._size + self.replay.width) // 8 + 1):
                x, played, action, reward = self.replay[rows]
                head.update(self._embed(self._context(x, played)), action, reward)
        self.head, self.trained = head, self.replay.count

    def _context(self, x: Tensor, played: Tensor) -> Context:
        return Context(x if self.spec.size else None, played if self.spec.action_features else None)

    def _embedded(self, context: Context) -> Iterator[Context]:
        return map(self._embed, in_tiles(context, self._size))

    def _embed(self, context: Context) -> Context:
        """The context, with what goes into the network's last layer in place of its features."""
        if isinstance(self.network, MLP):
            hidden = self.network.embed(context)
        else:
            hidden = self._last_input(context)
        return Context(None, hidden) if self.spec.action_features else Context(hidden)

    def _last_input(self, context: Context) -> Tensor:
        calls: list[tuple[nn.Module, Any]] = []
        with ExitStack() as hooks:
            for layer in self._linear:
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._note, calls)))
            outputs = self.network(context)
        shape: tuple[int, ...] = outputs.shape
        if context.action_features is None:
            check_shape("the module's output", outputs, (len(context), self.spec.actions or "K"))
            shape = shape[:1]
        inputs = [given.reshape(-1, self._size) for _, given in calls if given is not None]
        if not calls or calls[-1][1] is None or sum(map(len, inputs)) != math.prod(shape):
            raise ValueError(
                "module: expected the nn.Linear that it defines last to run last, and once, "
                f"got {calls[-1][0] if calls else 'none'} last"
            )
        hidden = torch.cat(inputs).view(*shape, self._size)
        check_finite("the module's last hidden layer", hidden)
        return hidden

    def _note(self, calls: list, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        calls.append((layer, arguments[0] if layer is self._linear[-1] else None))
