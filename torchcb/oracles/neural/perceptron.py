"""The network inside `MLP`."""

import math
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from torchcb.core import Spec, pick
from torchcb.oracles.base import count_models
from torchcb.oracles.pairs import pair
from torchcb.oracles.scales import Standardize

#: Up to this many outputs, computing them all costs less than picking out each row's weights.
FEW = 128


def layer_sizes(spec: Spec, hidden: tuple[int, ...], frequencies: int) -> tuple[int, ...]:
    if not (inputs := spec.size + spec.action_features):
        raise ValueError("spec: MLP needs features or action_features; Ridge needs neither")
    return inputs * (1 + frequencies), *hidden, count_models(spec)


class Perceptron(nn.Module):
    """(B, d) -> (B, K) with an output for each action, or one pass for each action's features."""

    def __init__(self, spec: Spec, hidden: tuple[int, ...], frequencies: int = 0) -> None:
        super().__init__()
        inputs, sizes = spec.size + spec.action_features, layer_sizes(spec, hidden, frequencies)
        layers = [part for ends in pairwise(sizes) for part in (nn.Linear(*ends), nn.ReLU(True))]
        self.standardize = Standardize(inputs)
        self.layers = nn.Sequential(*layers[:-1])
        if frequencies:
            self.layers.insert(0, Periodic(inputs, frequencies))
        # Equal first predictions favour no action.
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    @property
    def dtype(self) -> torch.dtype:
        return self._stack()[-1].weight.dtype

    def forward(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        with _own_precision(x):
            return self._stack()[-1](self.embed(x, features)).flatten(1)

    def played(self, x: Tensor, features: Tensor | None, action: Tensor) -> Tensor:
        """(B,) outputs for one action a row, whose features, if it has any, are (B, 1, d')."""
        with _own_precision(x):
            hidden, last = self.embed(x, features), self._stack()[-1]
            if features is not None:
                return last(hidden).flatten()
            if last.out_features <= FEW:
                return pick(last(hidden), action)
            # Unlike indexing, an embedding adds up its gradients in a fixed order on any device.
            weights, bias = embedding(action, last.weight), embedding(action, last.bias[:, None])
            return torch.linalg.vecdot(hidden, weights) + bias[:, 0]

    def embed(self, x: Tensor, features: Tensor | None) -> Tensor:
        """What goes into the last layer."""
        *layers, last = self._stack()
        start = 2 if layers and isinstance(layers[0], Periodic) else 1
        with _own_precision(x):
            if features is None or features.shape[1] == 1 or len(layers) < start:
                hidden, start = self.standardize(pair(x, features)).to(last.weight.dtype), 0
            else:
                # The first layer is a sum over columns, so x's part is computed once a row.
                first, size = layers[:start], x.shape[1]
                of_x = self._part(first, x, slice(size)).add_(first[-1].bias)
                hidden = self._part(first, features, slice(size, None)).add_(of_x.unsqueeze(1))
            for layer in layers[start:]:
                hidden = layer(hidden)
        return hidden

    def _stack(self) -> list[Any]:
        return [*self.layers]

    def _part(self, first: list[Any], rows: Tensor, columns: slice) -> Tensor:
        """What these columns add to the first linear layer, which follows any cosines."""
        weights = first[-1].weight.unflatten(1, (-1, len(self.standardize.mean)))[..., columns]
        z = self.standardize(rows, columns).to(weights.dtype)
        return (first[0](z, columns) if len(first) > 1 else z) @ weights.flatten(1).T


class Periodic(nn.Module):
    """(..., d) -> (..., (1 + F) d): z, then cos(frequency z + phase) for F pairs a column."""

    def __init__(self, columns: int, frequencies: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(3 * torch.randn(frequencies, columns))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(frequencies, columns))

    def forward(self, z: Tensor, columns: slice | None = None) -> Tensor:
        phase: Tensor = self.phase if columns is None else self.phase[:, columns]
        frequency: Tensor = self.frequency if columns is None else self.frequency[:, columns]
        waves = torch.addcmul(phase, z.unsqueeze(-2), frequency).cos()
        return torch.cat([z, waves.flatten(-2)], -1)


def _own_precision(x: Tensor) -> AbstractContextManager:
    """Leave the caller's autocast, whose cached casts of the weights would outlive each step."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
