"""The oracle of neural-linear UCB and Thompson sampling."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, pick
from torchcb.core.checks import check_shape
from torchcb.oracles.base import Oracle, require_scorable
from torchcb.oracles.mlp import MLP
from torchcb.oracles.neural import Neural
from torchcb.oracles.replay import Replay
from torchcb.oracles.ridge import Ridge

#: The network moves once the rows that it has yet to see are this share of those remembered.
FRESH = 0.1
ROWS_AT_ONCE = 4096


class NeuralLinear(Oracle):
    """Ridge regression on a network's last hidden layer, which gives it a mean and a width.

    The regression learns from each row at once. The network stands still until a tenth of the
    rows are new. Then it trains on them, and the regression is refitted to the new features, so
    the two always agree.

    Args:
        spec: The problem's shape.
        module: As for `Neural`, and its last `nn.Linear` gives the scores. By default, an `MLP`.
        hidden: For the default, the width of each hidden layer.
        penalty: The ridge penalty.
        lr: The network's learning rate.
        capacity: The number of recent rows remembered.
        seed: Fixes the network's initial weights and its training.
    """

    spec: Spec
    self_contained = True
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
        size = self._last_layer().in_features
        if spec.action_features:
            self.head = Ridge(replace(spec, features=0, action_features=size), penalty)
        else:
            self.head = Ridge(replace(spec, features=size), penalty)
        self.replay = Replay(capacity, "x", "played_features", "action", "reward")
        self.register_number("trained", 0)

    def forward(self, context: Context) -> Tensor:
        return self.head(self._embed(context))

    def width(self, context: Context) -> Tensor:
        return self.head.width(self._embed(context))

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        if not len(context):
            return
        self.network.check_feedback(context, action, reward)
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
        self._fit(self.head, x, played, action, reward)
        self.replay.add(x, played, action, reward)
        if self.replay.count - self.trained >= FRESH * len(self.replay):
            self._move()

    def _move(self) -> None:
        """Train the network on the new rows, and refit the head to all that are remembered."""
        count, size = self.replay.count, len(self.replay)
        device = self.head.fit.gram.device
        new = torch.arange(max(self.trained, count - size), count, device=device) % size
        x, played, action, reward = self.replay[new]
        self.network.update(self._context(x, played), action, reward)
        with torch.device(device):
            head = Ridge(self.head.spec, self.penalty)
        for start in range(0, size, ROWS_AT_ONCE):
            self._fit(head, *self.replay[start : start + ROWS_AT_ONCE])
        self.head, self.trained = head, count

    def _fit(self, head: Ridge, x: Tensor, played: Tensor, action: Tensor, reward: Tensor) -> None:
        head.update(self._embed(self._context(x, played)), action, reward)

    def _context(self, x: Tensor, played: Tensor) -> Context:
        return Context(x if self.spec.size else None, played if self.spec.action_features else None)

    def _embed(self, context: Context) -> Context:
        """The context, with what goes into the network's last layer in place of its features."""
        inputs: list[Tensor] = []
        with self._last_layer().register_forward_pre_hook(lambda _, args: inputs.extend(args)):
            outputs = self.network(context)
        if context.action_features is None:
            check_shape("the module's output", outputs, (len(context), self.spec.actions or "K"))
            return Context(inputs[-1])
        return Context(action_features=inputs[-1].reshape(*outputs.shape, -1))

    def _last_layer(self) -> nn.Linear:
        layers = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)]
        if not layers:
            raise ValueError("module: expected one that ends in an nn.Linear, got one with none")
        return layers[-1]
