"""Any `nn.Module` as an oracle, trained online from a replay memory."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, seeded
from torchcb.core.checks import check_count, check_number, check_seed
from torchcb.core.memory import check_memory, joined, slices
from torchcb.oracles.base import BuiltInOracle
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.neural import frozen
from torchcb.oracles.neural.calling import Parts, count_scored, rows_of, symptom
from torchcb.oracles.neural.head import Head
from torchcb.oracles.neural.losses import Link, Loss, check_loss, mean_loss, means
from torchcb.oracles.neural.memory import Memory
from torchcb.oracles.neural.processes import Description
from torchcb.oracles.neural.rates import default_rate
from torchcb.oracles.neural.runner import ModuleRunner, Runner
from torchcb.oracles.neural.trainer import Groups, OptimizerChoice, Scheduler, Trainer
from torchcb.oracles.neural.undo import keep_entries, keep_values
from torchcb.oracles.neural.weights import Weights
from torchcb.oracles.scales import RewardScale

#: Training holds the weights and two moments, a copy of each to go back to, and the gradients.
COPIES = 7
#: BatchNorm keeps its first statistics until there are this many rows.
FEW_ROWS = 16
#: With a head, new rows are learned together, once they are 2% of the rest or this many.
MAX_WAITING = 16


class Neural(BuiltInOracle):
    """Trains `module(x)`, or `module(x, action_features)`, to give (B, K) mean rewards.

    It predicts by a mix of the module, under its averaged weights, and a Gaussian process on the
    module's features, which also gives the width. Each new row pays for `replays` rows drawn from
    the memory. An update that diverges, or in which the module fails, raises and changes nothing.

    Args:
        module: Gets floats in its own dtype, and integers as they came. With action features
            it must score each action apart from the others: it trains on the played one alone.
        spec: The problem's shape, to check inputs against.
        loss: "log" for logits, "square" for means, or a function of (outputs, targets). By
            default, whichever suits the module's last operation.
        optimizer: A name, or a function called as `optimizer(parameters, lr=lr)`.
        lr: The learning rate. By default it suits the module's size, and is 30 times lower for
            weights that have been trained before.
        replays: The number of rows trained on for each new row.
        minibatch: The number of rows in one step.
        capacity: The number of recent rows remembered.
        rescale: Have the module predict rewards mapped to [0, 1] from their range so far.
            Turn it off for a module that already predicts in the reward's own unit. One that ends
            in a scaled sigmoid, such as `1 + 4 * sigmoid(z)`, is taken to do so.
        seed: Fixes the replayed rows, and dropout.
        half_life: A row is replayed half as often for every so many rounds between its decision
            and the latest one remembered. By default, all rows are replayed alike.
        averaging: Predict with the mean weights of about this fraction of the steps so far.
        head: Whether it has the Gaussian process, and so a width.
        scheduler: A function of the optimizer that gives a scheduler, which follows each step.
        clip_norm: The largest norm of a step's gradient.
        groups: The optimizer's options for some layers, by name: {"encoder": {"lr": 1e-5}}.
        cache_frozen: Remember frozen layers' outputs in place of their inputs, and leave large
            frozen weights out of the state.

    Attributes:
        pretrained: Whether the weights that train looked trained when it was made.
    """

    unsaved = ("runner",)
    seed: int
    credit: int
    waiting: int
    link: int
    pretrained: int

    def __init__(
        self,
        module: nn.Module,
        spec: Spec | None = None,
        loss: Loss = None,
        optimizer: OptimizerChoice = "adam",
        lr: float | None = None,
        replays: int = 32,
        minibatch: int = 64,
        capacity: int = 100_000,
        rescale: bool = True,
        seed: int = 0,
        half_life: float | None = None,
        averaging: float = 0.05,
        head: bool = True,
        scheduler: Scheduler | None = None,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        cache_frozen: bool = True,
    ) -> None:
        super().__init__(spec)
        if not isinstance(module, nn.Module):
            raise ValueError(f"module: expected an nn.Module, got {module!r:.60}")
        check_loss(loss)
        if loss == "log" and not rescale:
            raise ValueError("rescale: the log loss needs rewards mapped to [0, 1], got False")
        if not (trained := [weights for weights in module.parameters() if weights.requires_grad]):
            raise ValueError("module: expected parameters to train, got none")
        self.averaging, self.head = check_number("averaging", averaging, high=1), bool(head)
        size = sum(weights.nbytes for weights in trained if not nn.parameter.is_lazy(weights))
        size *= COPIES + 2 * (averaging > 0) + self.head
        check_memory("module", "its training", size, "freeze some of its layers")
        self.module, self.loss, self.optimizer, self.rescale = module, loss, optimizer, rescale
        self.lr = None if lr is None else check_number("lr", lr, above=True)
        self.replays = check_count("replays", replays)
        self.minibatch = check_count("minibatch", minibatch, minimum=2)
        self.capacity, self.half_life = capacity, check_half_life(half_life)
        self.scheduler, self.clip_norm, self.groups = scheduler, clip_norm, groups
        self.cache_frozen = cache_frozen
        self.runner = self._make_runner()
        self.register_number("seed", check_seed(seed))
        self.register_number("credit", 0)
        self.register_number("waiting", 0)
        self.register_number("link", int(Link.UNKNOWN))
        self.register_number("pretrained", int(self.runner.looks_trained()))
        rate = self.lr or default_rate(module, bool(self.pretrained))
        self.trainer = Trainer(module, optimizer, rate, scheduler, clip_norm, groups)
        self.rewards = RewardScale(spec.reward_range if spec else None, half_life)
        self.replay, self.average = Memory(capacity, half_life), Weights(module)
        self.process = Head(module, half_life) if head else None
        self.register_state_dict_post_hook(_leave_out_frozen)
        if head:
            self.suggested_gamma_scale = 100.0

    def forward(self, context: Context) -> Tensor:
        return self._estimate(context, variance=False)[0]

    def width(self, context: Context) -> Tensor:
        """The process's posterior deviation, for a prior deviation of the rewards' span."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if not self.head:
            raise NotImplementedError(f"{type(self).__name__} has no width without a head")
        predictions, variances = self._estimate(context, variance=True)
        return predictions, variances.sqrt() * self.rewards.span

    def offers(self, method: str) -> bool:
        inherited = getattr(type(self), method) is getattr(Neural, method)
        if inherited and method in ("width", "estimate"):
            return self.head
        return super().offers(method)

    def features(self, context: Context) -> Tensor:
        """What goes into the module's last layer: (B, H), or (B, K, H) with action features."""
        with self._acting(context.device):
            return joined([*map(self._features, self.runner.tiles(context))])

    def remembered_features(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The `features`, actions and rewards of all the remembered rows, a tile at a time."""
        for parts, action, reward in self._recalled(len(self.replay)):
            with self._acting(action.device):
                features = self._features(parts)
            yield features, action, reward

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        waiting = self.waiting + len(reward)
        rows = min(len(self.replay), self.half_life or math.inf) if self.head else 0
        due = waiting >= min(rows // 50, MAX_WAITING)
        with self.updated(context, action, reward, due):
            pass

    @contextmanager
    def updated(
        self, context: Context, action: Tensor, reward: Tensor, due: bool
    ) -> Iterator[None]:
        """Remember checked rows. If it is `due`, learn from them and from all that have waited.

        All of it is taken back if it fails, or if the block raises.
        """
        with ExitStack() as stack:
            undo = stack if self.can_fail() else None
            if undo:
                undo.push(self._note_failure)
                keep_entries(undo, vars(self), vars(self.rewards), self.rewards._buffers)
                keep_values(undo, [self.rewards.queue])
            with self._acting(context.device):
                parts = self.runner.played(context, action)
                action = action if count_scored(parts) is None else torch.zeros_like(action)
                if undo:
                    self._check_outputs(parts, action)
                self.replay.encode_inputs(self.runner, parts, stack)
            if not self.replay.count:
                numbers = sum(part[0].numel() + self.runner.width for part in parts.values())
                request = f"a step on {self.minibatch:,} rows"
                check_memory("minibatch", request, 8 * numbers * self.minibatch)
            stack.callback(self.replay.remember(parts, action, reward, context.round))
            self.link = self.link or int(self.runner.link)
            new = self._forecasts(self.waiting + len(reward)) if due and self._is_mixed() else []
            self.rewards.add(reward, context.round)
            if due:
                self._observe(
                    self.replay.recent(self.waiting + len(reward)) if self.waiting else parts, undo
                )
                self._learn(self.waiting + len(reward), new, stack)
            self.waiting = 0 if due else self.waiting + len(reward)
            yield
            stack.pop_all()

    def after_growth(self) -> None:
        self.average.widen()
        if self.process is not None:
            self.process = Head(self.module, self.half_life).to(self._device)

    def _make_runner(self) -> Runner:
        return ModuleRunner(self.module, self.loss, self.rescale, self.cache_frozen)

    def _observe(self, parts: Parts, undo: ExitStack | None) -> None:
        """See each new row once, before the module trains on it."""

    def _acting(self, device: torch.device) -> Any:
        return self.runner.acting(self.seed, self.replay.count, device)

    def _features(self, parts: Parts) -> Tensor:
        with self.average.applied():
            return self.runner.features(parts)

    def _estimate(self, context: Context, variance: bool) -> tuple[Tensor, Tensor]:
        """(B, K) means, and the process's variances if they are asked for."""
        tiles = []
        with self._acting(context.device):
            for parts in self.runner.tiles(context):
                with self.average.applied():
                    own = self._means(self.runner.outputs(parts))
                if self.process is not None and self._is_mixed():
                    tiles.append(
                        self.process.mixed(own, self._describe(parts), self.rewards, variance)
                    )
                else:
                    tiles.append((own, torch.ones_like(own) if variance else own))
        predictions, variances = zip(*tiles, strict=True)
        return joined([*predictions]), joined([*variances])

    def _is_mixed(self) -> bool:
        return self.process is not None and self.process.fitted

    def _describe(self, parts: Parts) -> Description:
        assert self.process is not None
        return self.process.describe(self.runner, parts, self.replay.ragged)

    def _forecasts(self, count: int) -> list[Any]:
        """The latest rows' descriptions, actions, rewards and means, before they are learned."""
        assert self.process is not None
        tiles = []
        with self._acting(self.replay.device):
            for parts, action, reward in self._recalled(count, self.process.reach):
                with self.average.applied():
                    own = self._means(self.runner.picked(parts, action))
                tiles.append((self._describe(parts), action, reward, own))
        return tiles

    def _learn(self, count: int, forecasts: list[Any], stack: ExitStack) -> None:
        """Train as the latest `count` rows pay for, and give them to the head."""
        undo = stack if self.can_fail() else None
        steps, self.credit = divmod(self.credit + self.replays * count, self.minibatch)
        if steps:
            self._train(steps, self.replay.device, undo)
        if steps and undo:
            self._check_training(max(count, 8), self.replay.device)
        if self.process is not None:
            old = self._rows_to_refit(self.process, stack)
            # Nothing calls the module from here on, and the process's own updates cannot fail.
            if forecasts:
                self.process.add(forecasts, self.rewards)
            if old:
                self.process.refit(old, self.runner.actions or 1, self.replay.count)

    def _train(self, steps: int, device: torch.device, undo: ExitStack | None) -> None:
        width = self.runner.width + self.replay.width
        if self.averaging:
            self.average.start(self.trainer.tables(), undo)
        rows = min(self.replay.count, self.half_life or math.inf)
        share = 1 / (1 + self.averaging * (rows * self.replays / self.minibatch))
        apart = self._minds_padding()
        with (
            seeded(self.seed, "update", self.replay.count, device=device),
            self.runner.training(self._keeps_statistics(apart)),
            torch.enable_grad(),
            self.trainer.stepping(undo) as descend,
        ):
            for step, places in enumerate(self.replay.draw(steps, self.minibatch, width)):
                groups = [*self.replay.batches(places, apart)]
                outputs = joined([self.runner.picked(parts, action) for parts, action, _ in groups])
                targets = self._targets(joined([reward for *_, reward in groups]))
                loss = mean_loss(self.loss, self.link, outputs, targets)
                if not math.isfinite(value := loss.item()):
                    raise self._failure(f"a loss of {value}", trained=step > 0)
                descend(loss)
                self.average.approach(share)

    def _keeps_statistics(self, apart: bool) -> bool:
        """Whether BatchNorm stays in eval mode: a few rows give it poor statistics."""
        return bool(self.pretrained) or apart or self.replay.count < FEW_ROWS

    def _rows_to_refit(self, process: Head, undo: ExitStack) -> list[Any]:
        """If the head is due, renew its weights, and describe the latest rows under them."""
        if not (count := process.rows_to_refit(self.replay.count)):
            return []
        keep_entries(undo, process.weights._buffers, vars(process.weights))
        process.weights.take(self.trainer.tables(), self.average)
        with self._acting(self.replay.device):
            tiles = self._recalled(count, process.reach)
            return [(self._describe(parts), *rest) for parts, *rest in tiles]

    def _recalled(
        self, count: int, reach: float | None = None
    ) -> Iterator[tuple[Parts, Tensor, Tensor]]:
        """The latest rows' inputs, actions and rewards, in tiles, but for any beyond `reach`."""
        places, apart = self.replay.within(self.replay.latest(count), reach), self._minds_padding()
        for tile in slices(len(places), self._row_width()) if len(places) else ():
            yield from self.replay.batches(places[tile], apart)

    def _row_width(self) -> int:
        return self.runner.width + self.replay.width // 16  # about 100 photographs a tile

    def _minds_padding(self) -> bool:
        if not self.replay.ragged:
            return False
        short, long = self.replay.shortest_and_padded()
        with self._acting(self.replay.device):
            return not self.runner.same_outputs(short, long)

    def _rescales(self) -> bool:
        return self.rescale and (self.link or self.runner.link) != Link.REWARD

    def _targets(self, reward: Tensor) -> Tensor:
        if not self._rescales():
            return reward
        return ((reward - self.rewards.middle) / (self.rewards.span or 1) + 0.5).clamp(0, 1)

    def _means(self, outputs: Tensor) -> Tensor:
        outputs = outputs.to(torch.float64, copy=True)  # they may be a view of the weights
        outputs = means(outputs, self.link or self.runner.link)
        if self._rescales() and (self.rewards.count or self.rewards.known):
            return (outputs - 0.5).mul_(self.rewards.span).add_(self.rewards.middle)
        return outputs

    def _check_outputs(self, parts: Parts, action: Tensor) -> None:
        """Refuse rows that the module fails on, before they are remembered."""
        for tile in slices(len(action), self._row_width()):
            if found := symptom(self.runner.picked(rows_of(parts, tile), action[tile])):
                raise self._failure(found, trained=False)

    def _check_training(self, count: int, device: torch.device) -> None:
        """Refuse weights whose outputs on the latest rows have run away."""
        rewards = self.rewards
        unit = 1.0 if self._rescales() else max(1, rewards.high.item(), -rewards.low.item())
        with self._acting(device):
            for parts, action, _ in self._recalled(count):
                inputs = () if self.runner.scales_inputs else parts.values()
                if found := symptom(self.runner.picked(parts, action), unit, inputs):
                    raise self._failure(found, trained=True)

    def _failure(self, found: str, trained: bool) -> ValueError:
        if not trained:
            return ValueError(f"module: expected finite outputs, got {found}")
        other = ", scale the inputs, or mend a module that makes NaN"
        return ValueError(
            f"lr: training diverged at lr={self.trainer.lr:g}, to {found}; "
            f"lower it{'' if self.runner.scales_inputs else other}"
        )

    def _note_failure(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is not None:
            error.add_note(f"{type(self).__name__} learned nothing from this batch.")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.runner = self._make_runner()  # it has outputs of the frozen weights as they were
        frozen.fill_in(self.module, state, f"{prefix}module.")
        super()._load_from_state_dict(state, prefix, *rest)


def _leave_out_frozen(oracle: Neural, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if oracle.cache_frozen:
        frozen.leave_out(oracle.module, state, f"{prefix}module.")
