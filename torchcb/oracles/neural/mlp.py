"""A multilayer perceptron that needs no scaling of its inputs."""

import math
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Context, Spec, seeded
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.core.memory import check_memory, in_tiles, joined, slices
from torchcb.oracles.base import require_scorable
from torchcb.oracles.neural.neural import COPIES, Loss, Neural
from torchcb.oracles.neural.optimizers import OptimizerChoice
from torchcb.oracles.neural.perceptron import Perceptron, layer_sizes
from torchcb.oracles.pairs import pair, parts

#: Up to this learning rate, an update with Adam keeps no copy of the weights to go back to.
SAFE_LR = 0.01


class MLP(Neural):
    """A ReLU network over columns standardised as they arrive. See `Neural` for the training.

    Args:
        spec: The problem's shape.
        hidden: The width of each hidden layer.
        loss: "log" or "square".
        optimizer: A name, or a function called as `optimizer(parameters, lr=lr)`.
        lr: The learning rate.
        replays: The number of rows trained on for each new row.
        minibatch: The number of rows in one step.
        capacity: The number of recent rows remembered.
        frequencies: The number of cosines, of learned frequency and phase, that each column
            adds to the inputs. They let the network draw sharp thresholds.
        averaging: Predict with the mean weights of about this fraction of the steps so far,
            which allows a higher `lr`.
        seed: Fixes the initial weights and the replayed rows.
        half_life: As for `Neural`. Weights are averaged over no longer than that.
    """

    module: Perceptron

    def __init__(
        self,
        spec: Spec,
        hidden: tuple[int, ...] = (128, 128),
        loss: Loss = "log",
        optimizer: OptimizerChoice = "adam",
        lr: float = 1e-3,
        replays: int = 64,
        minibatch: int = 64,
        capacity: int = 100_000,
        frequencies: int = 0,
        averaging: float = 0.0,
        seed: int = 0,
        half_life: float | None = None,
    ) -> None:
        require_scorable("MLP", spec)
        hidden = tuple(check_count("hidden", width) for width in hidden)
        frequencies = check_count("frequencies", frequencies, minimum=0)
        averaging = check_number("averaging", averaging, high=1)
        sizes = layer_sizes(spec, hidden, frequencies)
        weights = sum((before + 1) * after for before, after in pairwise(sizes))
        size = 4 * weights * (COPIES + 2 * (averaging > 0))
        check_memory("hidden", f"training a network of {weights:,} weights", size)
        with seeded(check_seed(seed), "weights"):
            module = Perceptron(spec, hidden, frequencies, averaged=averaging > 0)
        training = loss, optimizer, lr, replays, minibatch, capacity
        super().__init__(module, spec, *training, seed=seed, half_life=half_life)
        self.hidden, self.frequencies, self.averaging = hidden, frequencies, averaging
        # With action features, x is not copied for each action, unless no layer is hidden.
        inputs = spec.action_features * (1 + frequencies) if hidden else 0
        self._widest = max(inputs or sizes[0], *sizes[1:])

    @torch.no_grad()
    def played(self, context: Context, action: Tensor) -> Tensor:
        x, played = parts(context, action)
        outputs = [
            self.module.played(x[rows], None if played is None else played[rows], action[rows])
            for rows in slices(len(x), self._widest + x.shape[1])
        ]
        return self._means(joined(outputs))

    @torch.no_grad()
    def embed(self, context: Context) -> Tensor:
        """What goes into the last layer: (B, H), or (B, K, H) with action features."""
        tiles = in_tiles(context, self._widest)
        return joined([self.module.embed(*parts(tile)) for tile in tiles])

    def can_fail(self) -> bool:
        """Adam moves a weight by about `lr` a step, and the inputs and the targets are bounded."""
        gentle = self.optimizer in ("adam", "adamw") and self.lr <= SAFE_LR
        return not (gentle and self.module.dtype in (torch.float32, torch.float64))

    def _observe(self, x: Any, played: Tensor | None) -> None:
        self.module.standardize.add(pair(x.flatten(1), played).flatten(0, -2))

    def _training(self) -> AbstractContextManager:
        return nullcontext()

    def _fitted(self, x: Any, played: Tensor | None, action: Tensor) -> Tensor:
        return self.module.played(x, played, action, training=True)

    def _stepped(self) -> None:
        if self.averaging:
            rows = min(self.replay.count, self.half_life or math.inf)
            steps = rows * self.replays / self.minibatch
            self.module.average(1 / (1 + self.averaging * steps))

    def _changing(self) -> list[Tensor]:
        return [*self.module.parameters(), *self.module.standardize.buffers()]

    def _raw(self, *inputs: Any) -> tuple[Any, ...]:
        return ()

    def _width(self) -> int:
        return self._widest

    def _inputs(
        self, context: Context, action: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Columns stay in float64 until they are standardised: float32 would blur a timestamp."""
        x, features = parts(context, action)
        return x if context.x is None else x.reshape(context.x.shape), features

    def _stored(self, x: Tensor, played: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return x.flatten(1), played if played.numel() else None

    @torch.no_grad()
    def _evaluate(self, x: Any, features: Tensor | None) -> Tensor:
        return self.module(x.flatten(1), features)
