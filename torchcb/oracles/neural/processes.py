"""Gaussian processes over a network's features and its inputs."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcb.core import Float64, generator
from torchcb.core.memory import joined, slices
from torchcb.core.records import group_rows
from torchcb.functional.gaussian_process import slopes
from torchcb.oracles.kernel.batched_gp import BatchedGP
from torchcb.oracles.kernel.gaussian_process import GaussianProcess
from torchcb.oracles.kernel.ranks import Ranks

#: A network's (N, H) features and its (N, d) plain inputs, for N rounds or pairs with an action.
Description = tuple[Tensor, Tensor]

#: The rows that the coordinates are fitted to.
SAMPLE = 400
#: The principal components that are kept of the features, and of over `MAX_RANKED` inputs.
FEATURE_COMPONENTS, INPUT_COMPONENTS, MAX_RANKED = 24, 64, 128
#: The inputs' share of the squared distance between two rows, if they are ranked and if not.
RANKED_SHARE, WIDE_SHARE = 0.87, 0.6
#: A ranked input's weight is its relative squared slope, plus a floor, to this power.
FLOOR, POWER = 0.04, 0.3
#: The slopes are those of at most this many processes, which have the most rows.
MOST_SLOPES = 32
#: The noise's variance, as a fraction of the prior variance.
NOISE = 0.02
#: A process holds at most this many rows, and all their factors at most this many numbers.
CAPACITY, FACTORS = 320, 2**24
#: Even full processes are asked together, padded to these sizes.
BUCKETS = 208, CAPACITY


class Components(Float64):
    """Maps (N, d) rows to their first principal components."""

    centre: Tensor
    axes: Tensor

    def __init__(self, columns: int, kept: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("axes", self.centre.new_zeros(columns, min(columns, kept)))

    def fit(self, sample: Tensor) -> None:
        """By subspace iteration, from a fixed start."""
        self.centre = sample.mean(0)
        centred = sample - self.centre
        axes = torch.randn(self.axes.shape, generator=generator(0, "axes"), device="cpu").to(sample)
        for _ in range(3):
            axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
        self.axes = axes.contiguous()

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) @ self.axes


class Processes(Float64):
    """A Gaussian process for each action, or one for all.

    A point is the features' principal components, beside the inputs' ranks or components.
    """

    prior: float
    scale: Tensor

    def __init__(self, processes: int, features: int, inputs: int) -> None:
        super().__init__()
        self.inputs, self.ranked = inputs, 0 < inputs <= MAX_RANKED
        self.of_features = Components(features, FEATURE_COMPONENTS)
        self.of_inputs = Ranks(inputs) if self.ranked else Components(inputs, INPUT_COMPONENTS)
        self.split = min(features, FEATURE_COMPONENTS)
        columns = self.split + (inputs if self.ranked else min(inputs, INPUT_COMPONENTS))
        capacity = min(CAPACITY, int((FACTORS / processes) ** 0.5))
        self.models = [GaussianProcess(columns, NOISE, capacity) for _ in range(processes)]
        self.members, self._batched = nn.ModuleList(self.models), self._stacked()
        self.register_number("prior", 0.0)
        self.register_buffer("scale", torch.ones(columns, dtype=torch.float64))

    def fit(self, described: Description, action: Tensor, reward: Tensor) -> None:
        """Learn the coordinates afresh, and then these rows in place of those that it holds."""
        tried = [index for index, model in enumerate(self.models) if len(model.counts)]
        models = [self.models[index] for index in tried]
        relevance = self._relevance(models) if self.ranked and tried else 1
        for model in models:
            model.clear()
        self._batched.touch(tried)
        self.scale = torch.ones_like(self.scale)
        self.of_features.fit(described[0][-SAMPLE:])
        self.of_inputs.fit(described[1][-SAMPLE:])
        points, split = self._points(described), self.split
        self.scale[split:] = relevance
        share = RANKED_SHARE if self.ranked else WIDE_SHARE * bool(self.inputs)
        for columns, part in ((slice(split), 1 - share), (slice(split, None), share)):
            self.scale[columns] *= _gain((points[-SAMPLE:] * self.scale)[:, columns], part)
        self._add(points * self.scale, action, reward)
        # The prior mean of greatest likelihood: sum of 1' K^-1 y, over sum of 1' K^-1 1.
        total, weight = torch.cat([model.solution for model in self.models]).sum(0)
        self.prior = (total / weight).clamp(*reward.aminmax()).item()

    def add(self, described: Description, action: Tensor, reward: Tensor) -> Tensor:
        """Learn from B rows. Returns the (B,) means that it gave them before."""
        return self._add(self._points(described), action, reward)

    def posterior(self, described: Description, variance: bool) -> Tensor:
        """The means, and the variances if asked for: (1 or 2, processes, N)."""
        with torch.inference_mode(False):  # its copies are later changed in place
            self._batched.refresh()
        points = self._points(described).expand(len(self.models), -1, -1)
        tiles = slices(points.shape[1], self._batched.widest)
        return joined([self._batched.ask(points[:, t], self.prior, variance) for t in tiles], 2)

    def _relevance(self, models: list[GaussianProcess]) -> Tensor:
        """(d,) a weight for each ranked input, which grows with the means' slopes along it."""
        models = sorted(models, key=lambda model: -len(model.counts))[:MOST_SLOPES]
        points = torch.cat([model.points for model in models])
        points = points[:: 1 + 2 * len(points) // SAMPLE]
        pulls = (slopes(points, model.points, model.solution, self.prior) for model in models)
        energy = (sum(pull.square().mean(0) for pull in pulls) * self.scale**2)[self.split :]
        return ((energy / energy.mean()).nan_to_num(1) + FLOOR) ** POWER

    def _points(self, described: Description) -> Tensor:
        features, inputs = described
        if missing := self.inputs - inputs.shape[1]:  # a sequence's length may vary
            inputs = pad(inputs, (0, missing))
        return torch.cat([self.of_features(features), self.of_inputs(inputs)], 1) * self.scale

    def _add(self, points: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        rows, means = torch.cat([points, reward.unsqueeze(1)], 1), torch.empty_like(reward)
        for index, own in group_rows(torch.arange(len(rows), device=rows.device), action).items():
            means[own] = self.models[index].add(rows[own], points[own], torch.clone, self.prior)
            self._batched.touch([index])
        return means

    def _stacked(self) -> BatchedGP:
        capacity = self.models[0].capacity
        return BatchedGP(self.models, tuple(sorted({min(size, capacity) for size in BUCKETS})))

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        self._batched = self._stacked()
        return super()._apply(*arguments, **options)


def _gain(points: Tensor, share: float) -> Tensor:
    """What puts two of these points at a mean squared distance of 4 / 3 times the share."""
    variance = (points - points.mean(0)).square().mean(0).sum()
    return torch.where(variance > 1e-18, (share / (1.5 * variance)).sqrt(), 0)
