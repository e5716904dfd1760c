"""A Gaussian process on a network's features, mixed with the network's own predictions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcb.core import Stateful
from torchcb.core.memory import joined
from torchcb.oracles.mixture import Stacking
from torchcb.oracles.neural.calling import Parts, of_actions
from torchcb.oracles.neural.processes import Description, Processes
from torchcb.oracles.neural.runner import Runner
from torchcb.oracles.neural.weights import Weights
from torchcb.oracles.scales import RewardScale

#: It is first fitted to this many rows, and again whenever they have grown by this share.
FIRST, GROWTH = 8, 0.25
#: It is fitted to at most this many of the latest rows, from this many half-lives of rounds.
WINDOW, HALF_LIVES = 8192, 2
#: It looks at no more of a row's inputs than this.
MAX_INPUTS = 3072
#: Floats whose places mean nothing.
BAGS = ("token_values", "action_token_values")
#: The log likelihood that the network needs to make up, to count for as much as the process.
HEAD_START = 8.0


class Head(Stateful):
    """Mixes a network's predictions with those of a process on its features and its inputs.

    The features come from `weights` that stand still between refits, so that the process's points
    stay true while the network trains.
    """

    due: float
    shape: list[float]  # the processes, the features and the inputs
    reach: float | None  # it leaves out rows from this many rounds before the latest, or more

    def __init__(self, module: nn.Module, half_life: float | None) -> None:
        super().__init__()
        self.reach = half_life and max(FIRST, HALF_LIVES * half_life)
        self.weights = Weights(module)
        self.stacking = Stacking(2, HEAD_START, 4 * (half_life or torch.inf))
        self.processes: Processes | None = None
        self.register_number("due", float(FIRST))
        self.register_number("shape", [0.0, 0.0, 0.0])

    @property
    def fitted(self) -> bool:
        return self.processes is not None

    def describe(self, runner: Runner, parts: Parts, ragged: bool) -> Description:
        with self.weights.applied():
            features = runner.features(parts).double()
        return features.flatten(0, -2), _plain_inputs(parts, features, ragged).flatten(0, -2)

    def mixed(
        self, own: Tensor, described: Description, rewards: RewardScale, variance: bool
    ) -> tuple[Tensor, Tensor]:
        """The (B, K) mix with the network's `own` means, and the variances if asked for."""
        assert self.processes is not None
        answers = self.processes.posterior(described, variance).mT.reshape(-1, *own.shape)
        return _stacked(answers[0], own, rewards) @ self.stacking.weights, answers[-1]

    def add(
        self, tiles: list[tuple[Description, Tensor, Tensor, Tensor]], rewards: RewardScale
    ) -> None:
        """Learn from rows' descriptions, actions and rewards, and the network's means for them."""
        assert self.processes is not None
        described, *columns = (list(column) for column in zip(*tiles, strict=True))
        action, reward, own = map(joined, columns)
        means = self.processes.add(_joined(described), action, reward)
        if rewards.span:  # until then, errors only show where each happened to start
            self.stacking.add(_stacked(means, own, rewards) - reward.unsqueeze(1))

    def rows_to_refit(self, count: int) -> int:
        """How many of the latest rows it is to be fitted to now, after `count` in all."""
        return min(count, WINDOW) if count >= self.due else 0

    def refit(
        self, tiles: list[tuple[Description, Tensor, Tensor]], processes: int, count: int
    ) -> None:
        """Start afresh from these rows' descriptions, actions and rewards."""
        described, actions, rewards = (list(column) for column in zip(*tiles, strict=True))
        features, inputs = _joined(described)
        if (shape := [processes, features.shape[1], inputs.shape[1]]) != self.shape:
            self._make(shape, features.device)
        assert self.processes is not None
        self.processes.fit((features, inputs), joined(actions), joined(rewards))
        self.due = count + GROWTH * len(features)

    def _make(self, shape: list[Any], device: torch.device) -> None:
        self.shape = [*map(float, shape)]
        with torch.device(device):
            self.processes = Processes(*map(int, shape)) if shape[0] else None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "shape" in state:
            self._make(state[prefix + "shape"].tolist(), self._device)
        super()._load_from_state_dict(state, prefix, *rest)


def _plain_inputs(parts: Parts, features: Tensor, ragged: bool) -> Tensor:
    """The inputs that are floats, side by side, with the features' leading axes.

    Where rows differ in shape, only vectors count, since sequences would not line up.
    """
    columns, room = [features[..., :0]], MAX_INPUTS
    for name, part in sorted(parts.items()):
        axes = 1 + of_actions(name)
        size, sequence = part.shape[axes:].numel(), ragged and part.ndim > axes + 1
        if part.is_floating_point() and 0 < size <= room and not sequence and name not in BAGS:
            room -= size
            part = part.reshape(*part.shape[:axes], *[1] * (features.ndim - 1 - axes), size)
            columns.append(part.double().expand(*features.shape[:-1], size))
    return torch.cat(columns, -1)


def _stacked(means: Tensor, own: Tensor, rewards: RewardScale) -> Tensor:
    """(..., 2), at most a span outside the rewards' range, so that no outlier swamps a mix."""
    middle, reach = rewards.middle, 1.5 * rewards.span
    return torch.stack([means, own], -1).clamp(middle - reach, middle + reach)


def _joined(tiles: list[Description]) -> Description:
    if len(tiles) == 1:
        return tiles[0]
    width = max(inputs.shape[1] for _, inputs in tiles)
    inputs = [pad(inputs, (0, width - inputs.shape[1])) for _, inputs in tiles]
    return torch.cat([features for features, _ in tiles]), torch.cat(inputs)
