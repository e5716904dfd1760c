"""A multilayer perceptron that needs no scaling of its inputs."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise

import torch
from torch import Tensor

from torchcb.core import Context, Spec, seeded
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.core.memory import check_memory, in_tiles, joined, slices
from torchcb.oracles.base import require_scorable
from torchcb.oracles.neural.calling import Parts, rows_of
from torchcb.oracles.neural.losses import Loss, choose_link
from torchcb.oracles.neural.neural import COPIES, Neural
from torchcb.oracles.neural.perceptron import Perceptron, layer_sizes
from torchcb.oracles.neural.runner import Runner
from torchcb.oracles.neural.trainer import Groups, OptimizerChoice, Scheduler
from torchcb.oracles.neural.undo import keep_entries
from torchcb.oracles.pairs import pair, parts

#: Up to this learning rate, an update with Adam keeps no copy of the weights to go back to.
SAFE_LR = 0.01


class MLP(Neural):
    """A ReLU network over columns standardised as they arrive. The other options are `Neural`'s.

    Args:
        spec: The problem's shape.
        hidden: The width of each hidden layer.
        frequencies: The number of cosines, of learned frequency and phase, that each column
            adds to the inputs. They let the network draw sharp thresholds.
        seed: Fixes the initial weights and the replayed rows.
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
        head: bool = False,
        scheduler: Scheduler | None = None,
        clip_norm: float | None = None,
        groups: Groups | None = None,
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
            module = Perceptron(spec, hidden, frequencies)
        self.hidden, self.frequencies = hidden, frequencies
        training = loss, optimizer, lr, replays, minibatch, capacity, True, seed, half_life
        super().__init__(
            module, spec, *training, averaging, head, scheduler, clip_norm, groups, False
        )

    @torch.no_grad()
    def played(self, context: Context, action: Tensor) -> Tensor:
        if self.head:
            return super().played(context, action)
        rows = self.runner.played(context, action)
        tiles = slices(len(action), self.runner.width + rows["x"].shape[1])
        with self.average.applied():
            outputs = [self.runner.picked(rows_of(rows, tile), action[tile]) for tile in tiles]
        return self._means(joined(outputs))

    def can_fail(self) -> bool:
        """Adam moves a weight by about `lr` a step, and the inputs and the targets are bounded."""
        gentle = self.optimizer in ("adam", "adamw") and self.trainer.lr <= SAFE_LR
        gentle &= not (callable(self.loss) or self.scheduler or self.groups)
        return not (gentle and self.module.dtype in (torch.float32, torch.float64))

    def _make_runner(self) -> Runner:
        assert self.spec is not None
        return _Columns(self.module, self.spec, self.hidden, self.frequencies, self.loss)

    def _observe(self, parts: Parts, undo: ExitStack | None) -> None:
        standardize = self.module.standardize
        if undo is not None:
            keep_entries(undo, vars(standardize), standardize._buffers)
        standardize.add(pair(*_arguments(parts)).flatten(0, -2))


class _Columns(Runner):
    """Columns stay in float64 until they are standardised: float32 would blur a timestamp."""

    scales_inputs = True

    def __init__(
        self, module: Perceptron, spec: Spec, hidden: tuple[int, ...], frequencies: int, loss: Loss
    ) -> None:
        self.module, self.link = module, choose_link(loss, torch.empty(0), rescale=True)
        self.actions = None if spec.action_features else spec.actions
        sizes = layer_sizes(spec, hidden, frequencies)
        # With action features, x is not copied for each action, unless no layer is hidden.
        inputs = spec.action_features * (1 + frequencies) if hidden else 0
        self.width = max(inputs or sizes[0], *sizes[1:])

    def tiles(self, context: Context) -> Iterator[Parts]:
        return (_named(*parts(tile)) for tile in in_tiles(context, self.width))

    def played(self, context: Context, action: Tensor) -> Parts:
        return _named(*parts(context, action))

    def outputs(self, parts: Parts) -> Tensor:
        return self.module(*_arguments(parts))

    def features(self, parts: Parts) -> Tensor:
        return self.module.embed(*_arguments(parts))

    def picked(self, parts: Parts, action: Tensor) -> Tensor:
        return self.module.played(*_arguments(parts), action)


def _named(x: Tensor, features: Tensor | None) -> Parts:
    return {"x": x} if features is None else {"x": x, "action_features": features}


def _arguments(parts: Parts) -> tuple[Tensor, Tensor | None]:
    return parts["x"], parts.get("action_features")
