"""What makes Lightning's own callbacks work in a run, which is one epoch and has no loss."""

from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.optim import Optimizer

from torchcb.oracles.neural.trainer import Trainer as NetworkTrainer

#: A monitored value is looked at this many times in a run at most, and this many rounds apart.
CHECKS, MIN_SPACING = 100, 25
#: For `monitor=`, a tag that ends so is smoothed, and is NaN until it has this many rounds.
RECENT, MIN_ROUNDS = "recent", 100
#: Callbacks that work on Lightning's optimizer or its batches, and what to use in their place.
UNUSABLE = {
    "BaseFinetuning": "freeze layers yourself, or give the oracle groups",
    "BatchSizeFinder": "pass batch_size",
    "GradientAccumulationScheduler": "give the oracle a minibatch",
    "LearningRateFinder": "sweep the oracle's lr",
    "ModelPruning": "prune your module before you wrap it",
    "StochasticWeightAveraging": "give the oracle averaging",
    "WeightAveraging": "give the oracle averaging",
}


class AgentOptimizer(Optimizer):
    """Stands for an agent's optimizers, which it steps itself, and shows their groups' options."""

    def __init__(self, agent: nn.Module, shown: bool) -> None:
        super().__init__([{"params": []}], {})
        self.sources = optimizers_of(agent) if shown else []
        self.refresh()

    def refresh(self) -> None:
        groups = []
        for number, source in enumerate(self.sources):
            for group in source.param_groups:
                # LearningRateMonitor asks each group for these, and needs names that differ.
                shown = {"weight_decay": 0, "betas": (group.get("momentum", 0),)} | group
                if number and "name" in group:
                    shown["name"] = f"{group['name']}-{number}"
                groups.append(shown | {"params": []})
        if groups:
            self.param_groups, self.defaults = groups, {"betas": None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The agent's own state has it all."""


def optimizers_of(agent: nn.Module) -> list[Optimizer]:
    for part in agent.modules():
        if isinstance(part, NetworkTrainer):
            part.optimizers()  # builds them
    values = (value for part in agent.modules() for value in vars(part).values())
    return [value for value in values if isinstance(value, Optimizer)]


def shows_rates(trainer: Any) -> bool:
    return any(isinstance(callback, LearningRateMonitor) for callback in trainer.callbacks)


def refuse_unusable(trainer: Any, agent: nn.Module) -> None:
    """Refuse the options and the callbacks that would have no effect."""
    if trainer.gradient_clip_val:
        raise ValueError("trainer: gradient_clip_val has no effect; give the oracle a clip_norm")
    if trainer.accumulate_grad_batches != 1:
        raise ValueError(
            "trainer: accumulate_grad_batches has no effect; give the oracle a minibatch"
        )
    for callback in trainer.callbacks:
        for name, remedy in UNUSABLE.items():
            if isinstance(callback, getattr(callbacks, name, ())):
                raise ValueError(f"callbacks: {name} cannot reach an agent's training; {remedy}")
        if isinstance(callback, ModelCheckpoint) and (callback.every_n_epochs or 0) > 1:
            raise ValueError(
                "callbacks: a run is one epoch; give ModelCheckpoint every_n_train_steps"
            )
    if shows_rates(trainer) and not optimizers_of(agent):
        raise ValueError(
            "callbacks: LearningRateMonitor needs an agent with an optimizer, got none"
        )


def publish(trainer: Trainer, values: dict[str, Any]) -> None:
    """Put the numbers among these logged values where `monitor=` finds them."""
    numbers = {tag: value for tag, value in values.items() if not getattr(value, "ndim", 0)}
    tensors = torch.tensor([*map(float, numbers.values())], dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update(zip(numbers, tensors.unbind(), strict=True))


class Checks(Callback):
    """Has callbacks that wait for an epoch's end look at their value after each 1% of the run."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        kinds = EarlyStopping | ModelCheckpoint
        self.watching: list[Any] = [
            c for c in trainer.callbacks if isinstance(c, kinds) and c.monitor
        ]
        self.seen: dict[int, Any] = {}
        self.start = module.stream.position

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if not self.watching:
            return
        now, total = module.stream.position, module.stream.rounds
        before = now - len(outputs["step"].decision)
        checks = min(CHECKS, total // MIN_SPACING)
        due = checks * before // total < checks * now // total < checks
        for callback in self.watching:
            if (value := trainer.callback_metrics.get(callback.monitor)) is None:
                self._refuse_unknown(trainer, callback)
            elif due and value is not self.seen.get(id(callback)):
                if callback.monitor.endswith(RECENT) and value.isnan():
                    continue
                self.seen[id(callback)] = value
                callback.on_train_epoch_end(trainer, module)
                if isinstance(callback, EarlyStopping):  # it acts in one of the two
                    callback.on_validation_end(trainer, module)

    def _refuse_unknown(self, trainer: Any, callback: Any) -> None:
        """As soon as each monitor has logged once."""
        logged = all(getattr(c, "logged", torch.inf) > self.start for c in trainer.callbacks)
        if logged and getattr(callback, "strict", True):
            known = ", ".join(sorted(trainer.callback_metrics)) or "default_callbacks()'s tags"
            raise ValueError(f"monitor: expected one of {known}, got {callback.monitor!r}")
