"""A multilayer perceptron that needs no scaling of its inputs."""

import copy
import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, seeded
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.oracles.base import require_scorable
from torchcb.oracles.calls import in_tiles
from torchcb.oracles.neural import Loss, Neural, OptimizerChoice
from torchcb.oracles.scales import Standardize, check_scalable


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

    module: "Perceptron"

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
        with seeded(check_seed(seed), "weights"):
            module = Perceptron(spec, hidden, frequencies, averaged=averaging > 0)
        training = loss, optimizer, lr, replays, minibatch, capacity
        super().__init__(module, spec, *training, seed=seed, half_life=half_life)
        self.hidden, self.frequencies, self.averaging = hidden, frequencies, averaging

    def forward(self, context: Context) -> Tensor:
        return torch.cat([*map(super().forward, in_tiles(context))])

    def check_feedback(self, context: Context, action: Tensor, reward: Any) -> Tensor:
        reward = super().check_feedback(context, action, reward)
        check_scalable(context)
        return reward

    def observe(self, x: Tensor | None, played: Tensor | None) -> None:
        assert x is not None
        self.module.standardize.add(_columns(x, played).flatten(0, -2))

    def _step(self, device: torch.device, has_x: bool, has_features: bool) -> None:
        super()._step(device, has_x, has_features)
        if self.averaging:
            rows = min(self.replay.count, self.half_life or math.inf)
            steps = rows * self.replays / self.minibatch
            self.module.average(1 / (1 + self.averaging * steps))

    def _inputs(self, context: Context) -> tuple[Tensor | None, Tensor | None]:
        """Columns stay in float64 until they are standardised: float32 would blur a timestamp."""
        features = context.action_features
        x = context.x if context.x is not None else context.round.new_empty(len(context), 0)
        return x.double(), None if features is None else features.double()


class Perceptron(nn.Module):
    """(B, ...) -> (B, K) with an output for each action, or one pass for each action's features."""

    def __init__(
        self, spec: Spec, hidden: tuple[int, ...], frequencies: int = 0, averaged: bool = False
    ) -> None:
        super().__init__()
        inputs = spec.size + spec.action_features
        if not inputs:
            raise ValueError("spec: MLP needs features or action_features; Ridge needs neither")
        outputs = 1 if spec.action_features else spec.actions or 1
        sizes = (inputs * (1 + frequencies), *hidden, outputs)
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.standardize = Standardize(inputs)
        self.layers = nn.Sequential(*layers[:-1])
        if frequencies:
            self.layers.insert(0, Periodic(inputs, frequencies))
        # Equal first predictions favour no action.
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
        self.averaged = copy.deepcopy(self.layers).requires_grad_(False) if averaged else None

    def forward(self, x: Tensor, action_features: Tensor | None = None) -> Tensor:
        columns = self.standardize(_columns(x, action_features))
        layers = self.layers if self.training or self.averaged is None else self.averaged
        return layers(columns.to(next(layers.parameters()).dtype)).flatten(1)

    @torch.no_grad()
    def average(self, share: float) -> None:
        """Move the weights that act this share of the way to the weights that train."""
        assert self.averaged is not None
        torch._foreach_lerp_([*self.averaged.parameters()], [*self.layers.parameters()], share)


class Periodic(nn.Module):
    """(..., d) -> (..., (1 + F) d): z, then cos(frequency z + phase) for F pairs a column."""

    def __init__(self, columns: int, frequencies: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(3 * torch.randn(frequencies, columns))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(frequencies, columns))

    def forward(self, z: Tensor) -> Tensor:
        waves = torch.addcmul(self.phase, z.unsqueeze(-2), self.frequency).cos()
        return torch.cat([z, waves.flatten(-2)], -1)


def _columns(x: Tensor, action_features: Tensor | None) -> Tensor:
    """(B, d), or (B, K, d + d') with x beside each action's features."""
    x = x.flatten(1)
    if action_features is None:
        return x
    return torch.cat([x.unsqueeze(1).expand(-1, action_features.shape[1], -1), action_features], 2)
