"""A Gaussian process on a network's features, which learns from each row at once."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcb.core import Float64, Stateful, generator
from torchcb.core.memory import joined, slices
from torchcb.core.records import group_rows
from torchcb.functional.gaussian_process import slopes
from torchcb.oracles.kernel.batched_gp import BatchedGP
from torchcb.oracles.kernel.gaussian_process import GaussianProcess
from torchcb.oracles.kernel.ranks import Ranks
from torchcb.oracles.mixture import Stacking
from torchcb.oracles.neural.calling import Parts, of_actions
from torchcb.oracles.neural.runner import Runner
from torchcb.oracles.neural.weights import Weights
from torchcb.oracles.scales import RewardScale

#: A network's (N, H) features and its (N, d) plain inputs, for N rounds or pairs with an action.
Description = tuple[Tensor, Tensor]

#: It is first fitted to this many rows, and again whenever they have grown by this share.
FIRST, GROWTH = 8, 0.2
#: It is fitted to at most this many of the latest rows, or this many half-lives of them.
WINDOW, HALF_LIVES = 8192, 2
#: The rows that its scales and metrics come from.
SAMPLE = 400
#: It uses this many principal components of the features, and at most so many plain inputs.
COMPONENTS, MAX_INPUTS = 24, 1024
#: Against the inputs, the features weigh this much in a distance, and 1 more for so many inputs.
FEATURES_WEIGHT, MANY_INPUTS = 0.1, 512
#: An input's weight is its relative squared slope, plus a floor, to this power.
FLOOR, POWER = 0.04, 0.3
#: The noise's variance, as a fraction of the prior variance.
NOISE = 0.02
#: A process holds at most this many rows, and all their factors at most this many numbers.
CAPACITY, FACTORS = 400, 2**24
#: The log likelihood that the network needs to make up, to count for as much as the process.
HEAD_START = 8.0


class Head(Stateful):
    """Mixes a network's predictions with those of a process on its features and its inputs.

    The features come from `weights` that stand still between refits, so that the process's points
    stay true while the network trains.
    """

    due: float
    shape: list[float]  # the processes, the features and the inputs

    def __init__(self, module: nn.Module, half_life: float | None) -> None:
        super().__init__()
        self.window = WINDOW if half_life is None else min(WINDOW, int(HALF_LIVES * half_life))
        self.weights = Weights(module)
        self.stacking = Stacking(2, HEAD_START, 4 * (half_life or torch.inf))
        self.processes: Processes | None = None
        self.register_number("due", float(FIRST))
        self.register_number("shape", [0.0, 0.0, 0.0])

    @property
    def fitted(self) -> bool:
        return self.processes is not None

    def describe(self, runner: Runner, parts: Parts) -> Description:
        with self.weights.applied():
            features = runner.features(parts).double()
        return features.flatten(0, -2), _plain_inputs(parts, features).flatten(0, -2)

    def mixed(
        self, own: Tensor, described: Description, rewards: RewardScale, variance: bool
    ) -> tuple[Tensor, Tensor]:
        """The (B, K) mix with the network's `own` means, and the variances if asked for."""
        assert self.processes is not None
        answers = self.processes.posterior(described, variance).mT.reshape(-1, *own.shape)
        return _stacked(answers[0], own, rewards) @ self.stacking.weights, answers[-1]

    def add(
        self,
        tiles: list[Description],
        action: Tensor,
        reward: Tensor,
        own: Tensor,
        rewards: RewardScale,
    ) -> None:
        """Learn from B rows, for which the network had predicted its `own` (B,) means."""
        assert self.processes is not None
        means = self.processes.add(_joined(tiles), action, reward)
        if rewards.span:  # until then, errors only show where each happened to start
            self.stacking.add(_stacked(means, own, rewards) - reward.unsqueeze(1))

    def rows_to_refit(self, count: int) -> int:
        """How many of the latest rows it is to be fitted to now, after `count` in all."""
        return min(count, max(self.window, FIRST)) if count >= self.due else 0

    def refit(
        self, tiles: list[tuple[Description, Tensor, Tensor]], processes: int, count: int
    ) -> None:
        """Start afresh from these rows' descriptions, actions and rewards."""
        described, actions, rewards = (list(column) for column in zip(*tiles, strict=True))
        features, inputs = _joined(described)
        relevance = None
        if self.processes is not None and self.processes.inputs == inputs.shape[1] > 0:
            relevance = self.processes.relevance()
        self._make([processes, features.shape[1], inputs.shape[1]], features.device)
        assert self.processes is not None
        self.processes.fit((features, inputs), joined(actions), joined(rewards), relevance)
        self.due = count + GROWTH * len(features)

    def _make(self, shape: list[Any], device: torch.device) -> None:
        self.shape = [*map(float, shape)]
        with torch.device(device):
            self.processes = Processes(*map(int, shape)) if shape[0] else None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "shape" in state:
            self._make(state[prefix + "shape"].tolist(), self._device)
        super()._load_from_state_dict(state, prefix, *rest)


class Processes(Float64):
    """A Gaussian process for each action, or one for all.

    A point is the features' first principal components, beside the inputs' ranks.
    """

    prior: float
    centre: Tensor
    components: Tensor
    scale: Tensor

    def __init__(self, processes: int, features: int, inputs: int) -> None:
        super().__init__()
        kept, capacity = min(features, COMPONENTS), min(CAPACITY, int((FACTORS / processes) ** 0.5))
        self.ranks = Ranks(inputs) if inputs else None
        self.models = [GaussianProcess(kept + inputs, NOISE, capacity) for _ in range(processes)]
        self.members = nn.ModuleList(self.models)
        self.register_number("prior", 0.0)
        for name in ("centre", "components", "scale"):
            self.register_resizable(name, torch.zeros(0, dtype=torch.float64))
        self.inputs, self._batched = inputs, BatchedGP(self.models)

    def fit(
        self, described: Description, action: Tensor, reward: Tensor, relevance: Tensor | None
    ) -> None:
        features, inputs = (part[-SAMPLE:] for part in described)
        self.centre = features.mean(0)
        components = _principal_axes(features - self.centre)
        share = bool(self.inputs) / (1 + FEATURES_WEIGHT + self.inputs / MANY_INPUTS)
        self.components = components * _gain((features - self.centre) @ components, 1 - share)
        if self.ranks is not None:
            self.ranks.fit(inputs)
            ranks = self.ranks(inputs)
            relevance = torch.ones_like(inputs[0]) if relevance is None else relevance
            self.scale = relevance * _gain(ranks * relevance, share)
        self._add(self._points(described), action, reward)
        # The prior mean of greatest likelihood: sum of 1' K^-1 y, over sum of 1' K^-1 1.
        total, weight = torch.cat([model.solution for model in self.models]).sum(0)
        self.prior = (total / weight).clamp(*reward.aminmax()).item()

    def relevance(self) -> Tensor:
        """(d,) a weight for each input, which grows with the mean square of the means' slopes."""
        points = torch.cat([model.points for model in self.models])
        points = points[:: 1 + 2 * len(points) // SAMPLE]
        pulls = (slopes(points, model.points, model.solution, self.prior) for model in self.models)
        energy = sum(pull[:, -self.inputs :].square().mean(0) for pull in pulls) * self.scale**2
        return ((energy / energy.mean()).nan_to_num(1) + FLOOR) ** POWER

    def add(self, described: Description, action: Tensor, reward: Tensor) -> Tensor:
        """Learn from B rows. Returns the (B,) means that it gave them before."""
        return self._add(self._points(described), action, reward)

    def posterior(self, described: Description, variance: bool) -> Tensor:
        """The means, and the variances if asked for: (1 or 2, processes, N)."""
        with torch.inference_mode(False):  # its copies are later changed in place
            self._batched.refresh()
        points, tiles = self._points(described), []
        for rows in slices(len(points), self._batched.widest):
            each = points[rows].expand(len(self.models), -1, -1)
            tiles.append(self._batched.ask(each, self.prior, variance))
        return joined(tiles, 2)

    def _points(self, described: Description) -> Tensor:
        features, inputs = described
        points = (features - self.centre) @ self.components
        if self.ranks is None:
            return points
        inputs = pad(inputs, (0, self.inputs - inputs.shape[1]))  # a sequence's length may vary
        return torch.cat([points, self.ranks(inputs) * self.scale], 1)

    def _add(self, points: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        rows, means = torch.cat([points, reward.unsqueeze(1)], 1), torch.empty_like(reward)
        for index, own in group_rows(torch.arange(len(rows), device=rows.device), action).items():
            means[own] = self.models[index].add(rows[own], points[own], torch.clone, self.prior)
            self._batched.touch([index])
        return means

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        self._batched = BatchedGP(self.models)
        return super()._apply(*arguments, **options)


def _plain_inputs(parts: Parts, features: Tensor) -> Tensor:
    """The inputs that are vectors of floats, side by side, with the features' leading axes."""
    columns, room = [features[..., :0]], MAX_INPUTS
    for name, part in sorted(parts.items()):
        axes = 1 + of_actions(name)
        vector = part.is_floating_point() and part.ndim <= axes + 1 and part.numel()
        if vector and "token_values" not in name:
            part = part.reshape(*part.shape[:axes], *[1] * (features.ndim - 1 - axes), -1)
            if part.shape[-1] <= room:
                room -= part.shape[-1]
                columns.append(part.double().expand(*features.shape[:-1], -1))
    return torch.cat(columns, -1)


def _principal_axes(centred: Tensor) -> Tensor:
    """(H, at most COMPONENTS), by subspace iteration from a fixed start."""
    shape = centred.shape[1], min(centred.shape[1], COMPONENTS)
    axes = torch.randn(shape, generator=generator(0, "axes"), device="cpu").to(centred)
    for _ in range(3):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes


def _gain(points: Tensor, share: float) -> Tensor:
    """What puts two of these points at a mean squared distance of 4 / 3 times the share."""
    variance = points.var(0, correction=0).sum()
    return torch.where(variance > 1e-18, (share / (1.5 * variance)).sqrt(), 0)


def _stacked(means: Tensor, own: Tensor, rewards: RewardScale) -> Tensor:
    """(..., 2), at most a span outside the rewards' range, so that no outlier swamps a mix."""
    middle, reach = rewards.middle, 1.5 * rewards.span
    return torch.stack([means, own], -1).clamp(middle - reach, middle + reach)


def _joined(tiles: list[Description]) -> Description:
    width = max(inputs.shape[1] for _, inputs in tiles)
    inputs = [pad(inputs, (0, width - inputs.shape[1])) for _, inputs in tiles]
    return joined([features for features, _ in tiles]), joined(inputs)
