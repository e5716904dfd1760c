"""Any `nn.Module` as an oracle, trained online from a replay memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from torchcb.core import Context, Spec, pick, seeded
from torchcb.core.checks import check_choice, check_count, check_number, check_seed, check_shape
from torchcb.core.inputs import check_action
from torchcb.core.memory import check_memory, in_tiles, joined, slices, tile_rows
from torchcb.oracles.adapter import in_mode
from torchcb.oracles.base import BuiltInOracle, dtype_of
from torchcb.oracles.forgetting import check_half_life, recency
from torchcb.oracles.neural.networks import call, check_apart, evaluate, symptom
from torchcb.oracles.neural.optimizers import (
    OPTIMIZERS,
    OptimizerChoice,
    build_optimizer,
    descend,
    prepare,
    snapshot,
)
from torchcb.oracles.replay import Replay
from torchcb.oracles.scales import RewardScale

Loss = Literal["square", "log"]

LOSSES: dict[str, Callable[..., Tensor]] = {
    "square": functional.mse_loss,
    "log": functional.binary_cross_entropy_with_logits,
}
#: Training holds the weights and two moments, a copy of each to go back to, and the gradients.
COPIES = 7


class Neural(BuiltInOracle):
    """Trains `module(x)`, or `module(x, action_features)`, to give (B, K) mean rewards.

    The work follows the data, not the calls: each new row pays for `replays` rows drawn from
    the memory. The module acts in eval mode, and its frozen layers are left alone.
    An update that diverges, or in which the module fails, raises and changes nothing.

    Args:
        module: Gets floats in its own dtype, and integers as they came. With action features
            it must score each action apart from the others: it trains on the played one alone.
        spec: The problem's shape, to check inputs against.
        loss: With "log", the module's outputs are logits.
        optimizer: A name, or a function called as `optimizer(parameters, lr=lr)`.
        lr: The learning rate.
        replays: The number of rows trained on for each new row.
        minibatch: The number of rows in one step.
        capacity: The number of recent rows remembered.
        rescale: Have the module predict rewards mapped to [0, 1] from their range so far.
            Turn it off for a module that already predicts in the reward's own unit.
        seed: Fixes the replayed rows, and dropout.
        half_life: A row is replayed half as often for every so many rounds between its decision
            and the latest one remembered. By default, all rows are replayed alike.
    """

    seed: int
    credit: int

    def __init__(
        self,
        module: nn.Module,
        spec: Spec | None = None,
        loss: Loss = "square",
        optimizer: OptimizerChoice = "adam",
        lr: float = 1e-3,
        replays: int = 64,
        minibatch: int = 64,
        capacity: int = 100_000,
        rescale: bool = True,
        seed: int = 0,
        half_life: float | None = None,
    ) -> None:
        super().__init__(spec)
        if not isinstance(module, nn.Module):
            raise ValueError(f"module: expected an nn.Module, got {module!r:.60}")
        check_choice("loss", loss, list(LOSSES))
        if loss == "log" and not rescale:
            raise ValueError("rescale: the log loss needs rewards mapped to [0, 1], got False")
        if not callable(optimizer):
            check_choice("optimizer", optimizer, list(OPTIMIZERS))
        if not (trained := [weights for weights in module.parameters() if weights.requires_grad]):
            raise ValueError("module: expected parameters to train, got none")
        size = sum(weights.nbytes for weights in trained if not nn.parameter.is_lazy(weights))
        check_memory("module", "its training", COPIES * size, "freeze some of its layers")
        self.module, self.loss, self.optimizer, self.rescale = module, loss, optimizer, rescale
        self.lr = check_number("lr", lr, above=True)
        self.replays = check_count("replays", replays)
        self.minibatch = check_count("minibatch", minibatch, minimum=2)
        self.capacity, self.half_life = capacity, check_half_life(half_life)
        self.register_number("seed", check_seed(seed))
        self.register_number("credit", 0)
        self.rewards = RewardScale(spec.reward_range if spec else None, half_life)
        dated = ["round"] if half_life else []
        self.replay = Replay(capacity, "x", "played_features", "action", "reward", *dated)
        self._actions = 0  # the module's number of outputs, once it has been seen
        if callable(optimizer):
            self.descent = build_optimizer(optimizer, module, self.lr)

    @cached_property
    def descent(self) -> Optimizer:
        """The optimizer. It is built when first needed, since torch then imports its compiler."""
        return build_optimizer(self.optimizer, self.module, self.lr)

    @torch.no_grad()
    def forward(self, context: Context) -> Tensor:
        size = 0 if context.x is None else context.x.shape[1:].numel()
        tiles = in_tiles(context, max(self._width(), size // 16))  # about 100 photographs a tile
        return self._means(joined([self._evaluate(*self._inputs(tile)) for tile in tiles]))

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        with self.updated(context, action, reward):
            pass

    @contextmanager
    def updated(self, context: Context, action: Tensor, reward: Tensor) -> Iterator[None]:
        """Learn from checked rows, and take that back if it fails or the block raises."""
        self.check_module(context, action)
        x, played = self._inputs(context, action)
        self._present = x is not None, played is not None
        steps, credit = divmod(self.credit + self.replays * len(reward), self.minibatch)
        restore = None
        if self.can_fail():
            restore = snapshot(self, self._changing(), self.descent) if steps else snapshot(self)
        absent = reward.new_empty(len(reward), 0)
        row = (
            absent if x is None else x,
            absent if played is None else played,
            action if played is None else torch.zeros_like(action),
            reward,
        )
        forget = self.replay.add(*row, *([context.round] if self.half_life else []))
        try:
            self.credit = credit
            self.rewards.add(reward, context.round)
            self._observe(x, played)
            if steps:
                self._train(steps, context.device)
            if restore:
                self._check_outputs(len(reward), trained=steps > 0)
            yield
        except BaseException as error:
            if restore:
                forget()
                restore()
                error.add_note(f"{type(self).__name__} learned nothing from this batch.")
            raise

    def check_module(self, context: Context, action: Tensor) -> None:
        """Refuse a module that cannot score these checked rows."""
        if not (self.replay.count and self._actions):
            self._try_module(context, action)
        if context.action_features is None and not (
            self.spec and self.spec.actions == self._actions
        ):
            check_action(action, len(action), self._actions)

    def _observe(self, x: Tensor | None, played: Tensor | None) -> None:
        """See each new row once, before the module trains on it."""

    def _train(self, steps: int, device: torch.device) -> None:
        prepare(self.descent)
        with (
            seeded(self.seed, "update", self.replay.count, device=device),
            self._training(),
            torch.enable_grad(),
        ):
            for step, (x, played, action, target) in enumerate(self._minibatches(steps, device)):
                outputs = self._fitted(*self._stored(x, played), action)
                loss = LOSSES[self.loss](outputs, target.to(outputs.dtype))
                if not math.isfinite(size := loss.item()):
                    raise self._failure(f"a loss of {size}", trained=step > 0)
                descend(self.descent, loss)
                self._stepped()

    def _minibatches(self, steps: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        """(x, played features, action, target) for each step, gathered many steps at a time."""
        if self.half_life:
            rounds = self.replay[:][-1]
            odds = recency(rounds, rounds.max(), self.half_life).cumsum_(0)
        together = tile_rows(self.minibatch * (self._width() + self.replay.width))
        for start in range(0, steps, together):
            count = min(together, steps - start) * self.minibatch
            if self.half_life:
                points = torch.rand(count, dtype=torch.float64, device=device)
                rows = torch.searchsorted(odds, points * odds[-1])
            else:
                rows = torch.randint(len(self.replay), (count,), device=device)
            *given, target = self.replay[rows][:4]
            if self.rescale:
                target.sub_(self.rewards.middle).div_(self.rewards.span or 1).add_(0.5).clamp_(0, 1)
            yield from zip(*(part.split(self.minibatch) for part in (*given, target)), strict=True)

    def _training(self) -> AbstractContextManager:
        return in_mode(self.module, training=True)

    def _fitted(self, x: Tensor | None, played: Tensor | None, action: Tensor) -> Tensor:
        """(B,) the played actions' outputs, to train on."""
        outputs = call(self.module, x, played)
        expected = len(action), self._actions if played is None else 1
        check_shape("the module's output in training", outputs, expected)
        return pick(outputs, action)

    def _stepped(self) -> None:
        """Follow each step."""

    def _changing(self) -> list[Tensor]:
        """The tensors that training may change in place."""
        trained = [weights for weights in self.module.parameters() if weights.requires_grad]
        return [*trained, *self.module.buffers()]

    def _width(self) -> int:
        """About how many numbers the module holds for a row. A user's layers are a guess."""
        return 256

    def _means(self, outputs: Tensor) -> Tensor:
        outputs = outputs.to(torch.float64, copy=True)  # they may be a view of the weights
        if self.loss == "log":
            outputs = outputs.sigmoid()
        if self.rescale and (self.rewards.count or self.rewards.known):
            return (outputs - 0.5).mul_(self.rewards.span).add_(self.rewards.middle)
        return outputs

    def _inputs(
        self, context: Context, action: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """x, and the features of each action or of the given ones, as the module takes them."""
        features = context.action_features
        if features is not None and action is not None:
            features = pick(features, action).unsqueeze(1)
        return self._cast(context.x), self._cast(features)

    def _stored(self, x: Tensor, played: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Rows of the memory as the module takes them."""
        has_x, has_features = self._present
        return self._cast(x if has_x else None), self._cast(played if has_features else None)

    def _cast(self, part: Tensor | None) -> Tensor | None:
        if part is None or not part.is_floating_point():
            return part
        return part.to(dtype_of(self.module))

    @torch.no_grad()
    def _evaluate(self, x: Tensor | None, features: Tensor | None) -> Tensor:
        device = next((part.device for part in (x, features) if part is not None), None)
        with seeded(self.seed, "evaluate", self.replay.count, device=device):
            return evaluate(self.module, x, features, self._actions or "K")

    def _check_outputs(self, count: int, trained: bool) -> None:
        """Refuse a module that fails on the `count` new rows, or whose outputs have run away."""
        targets = (
            1.0 if self.rescale else max(1, self.rewards.high.item(), -self.rewards.low.item())
        )
        latest = self.replay.latest(max(count, 8))
        for rows in slices(len(latest), self._width() + self.replay.width):
            x, played, action = self.replay[latest[rows]][:3]
            outputs = pick(self._evaluate(*self._stored(x, played)), action)
            if found := symptom(outputs, targets if trained else math.inf, self._raw(x, played)):
                raise self._failure(found, trained)

    def _raw(self, *inputs: Any) -> tuple[Any, ...]:
        """Those of the inputs that reach the layers unscaled."""
        return inputs

    def _failure(self, found: str, trained: bool) -> ValueError:
        if not trained:
            return ValueError(f"module: expected finite outputs, got {found}")
        other = ", scale the inputs, or mend a module that makes NaN" if self._raw(None) else ""
        return ValueError(f"lr: training diverged at lr={self.lr:g}, to {found}; lower it{other}")

    def _try_module(self, context: Context, action: Tensor) -> None:
        """Try the module on a few rows, before any enters the memory."""
        context, action = context[:8], action[:8]
        x, played = self._inputs(context, action)
        outputs = self._evaluate(*self._inputs(context))
        row = sum(part.nbytes for part in (x, played) if part is not None) // len(action)
        size = self.minibatch * (row + 8 * self._width())
        check_memory("minibatch", f"a step on {self.minibatch:,} rows", size)
        check_action(action, len(action), outputs.shape[1])
        together = pick(outputs, action)
        if found := symptom(together):
            raise self._failure(found, trained=False)
        if played is not None and not self.replay.count:
            check_apart(self._evaluate(x, played)[:, 0], together, outputs.abs().max().item())
        self._actions = outputs.shape[1]

    # The optimizer is part of the state even before its first step.
    def _save_to_state_dict(self, *arguments: Any) -> None:
        _ = self.descent
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        _ = self.descent
        super()._load_from_state_dict(*arguments)
