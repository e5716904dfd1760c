"""The LightningModule: one training step plays one batch of rounds and learns from it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, LightningModule

from torchcb.agents import Agent
from torchcb.core import Decision, Stateful
from torchcb.core.state import check_savable
from torchcb.data import Schema
from torchcb.envs import Environment, Outcome, Rounds
from torchcb.monitoring.monitors import oracle_loss
from torchcb.storage.migrations.settings import upgrade
from torchcb.storage.recipes import describe, flatten
from torchcb.storage.saving import FORMAT
from torchcb.training.controls import AgentOptimizer, Checks, refuse_unusable, shows_rates
from torchcb.training.delay import Delay
from torchcb.training.stream import RoundStream


@dataclass(eq=False)
class Step:
    """One played batch, as callbacks find it in `outputs["step"]`.

    Attributes:
        sums: The batch's total "regret" and "reward". With an oracle, also the "loss": the sum of
            the squared errors of the predictions that it made before learning from these rounds.
    """

    rounds: Rounds
    decision: Decision
    outcome: Outcome
    sums: dict[str, float] = field(init=False)

    def __post_init__(self) -> None:
        self.sums = {name: values.sum().item() for name, values in vars(self.outcome).items()}
        self.sums |= oracle_loss(self.decision, self.outcome.reward)


class Totals(Stateful):
    """Sums over all the rounds so far."""

    regret: float
    reward: float
    square_loss: float
    predicted: int

    def __init__(self) -> None:
        super().__init__()
        for name in ("regret", "reward", "square_loss", "predicted"):
            self.register_number(name, 0)

    def add(self, step: Step) -> None:
        self.regret += step.sums["regret"]
        self.reward += step.sums["reward"]
        if "loss" in step.sums:
            self.square_loss += step.sums["loss"]
            self.predicted += len(step.rounds)

    @property
    def oracle_loss(self) -> float | None:
        return self.square_loss / self.predicted if self.predicted else None


class BanditModule(LightningModule, Stateful):
    """Plays an agent against an environment, in one epoch: `trainer.fit(module)`.

    The agent goes to the trainer's device. The environment stays on the CPU.
    `rounds` and `batch_size` are as for `RoundStream`, and `delay` as for `train`.
    """

    #: Whether anything writes checkpoints of it.
    checkpointed = False

    def __init__(
        self,
        agent: Agent,
        env: Environment,
        rounds: int | None = None,
        batch_size: int | None = None,
        delay: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(agent, Agent):
            raise ValueError(f"agent: expected a torchcb.Agent, got {type(agent).__name__}")
        self.agent, self.totals = agent, Totals()
        horizon = agent.spec.horizon if agent.spec and agent.needs_horizon else None
        if rounds is None and horizon and not getattr(env, "length", None):
            rounds = horizon
        self.stream = RoundStream(env, rounds, batch_size, self._boundary)
        if bool(env.spec.interval) != bool(agent.spec and agent.spec.interval):
            raise ValueError(f"agent: expected one built for {env.spec}, got one for {agent.spec}")
        self.delay = Delay(delay)
        self.stream.check_fits("delay", self.delay.rounds)
        self._checked = agent.learned
        self._earlier_rounds, self.earlier_updates = agent.rounds, agent.updates
        if horizon and (total := self.stream.rounds) > horizon:
            raise ValueError(f"rounds: expected at most the horizon, {horizon}, got {total}")
        if agent.schema and env.schema and (agent.learned or agent.schema.open):
            _refuse_other_layout(agent.schema, env.schema)
        agent.schema = env.schema or agent.schema

    def settings(self) -> dict[str, Any]:
        """All that decides the run but its length, as {"agent.oracle.lr": 0.001, ...}."""
        env = self.stream.env
        settings = flatten(describe(env), "env") | flatten(describe(self.agent), "agent")
        settings |= {"env.data": env.checksum} if env.checksum else {}
        settings |= {"delay": self.delay.rounds} if self.delay.rounds else {}
        return settings | {"batch_size": self.stream.batch_size or "growing"}

    def refuse_changes(
        self, before: dict[str, Any], format: int, after: dict[str, Any], place: object
    ) -> None:
        """Name the first setting that is not as it was, unless it is a horizon that is unused."""
        before = upgrade(before, after, format)
        # The environment's come first, since a change there also changes the agent's spec.
        for name in sorted(before | after, key=lambda name: not name.startswith("env")):
            then, now = before.get(name), after.get(name)
            unused = name.endswith("spec.horizon") and not self.agent.needs_horizon
            if then != now and name == "env.data":
                raise ValueError(
                    f"resume: {place} was run on other data; the table has changed, "
                    "or one of label, rewards, drop, keep and categorical has"
                )
            if then != now and not unused:
                raise ValueError(f"resume: {name} is {now}, but {place} was run with {then}")

    def setup(self, stage: str) -> None:
        self.checkpointed |= bool(self.trainer.checkpoint_callbacks)
        if self.trainer.world_size > 1:
            raise ValueError(
                f"trainer: a bandit run is one process, got {self.trainer.world_size}; "
                "pass devices=1"
            )
        if self.trainer.strategy.root_device.type not in ("cpu", "cuda"):
            raise ValueError(
                "trainer: torchcb needs float64, so pass accelerator='cpu' or 'cuda', "
                f"got {self.trainer.strategy.root_device.type}"
            )
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                "trainer: expected a precision that leaves rewards unrounded, such as bf16-mixed, "
                f"got {self.trainer.precision}"
            )
        refuse_unusable(self.trainer, self.agent)

    def configure_callbacks(self) -> list[Callback]:
        return [Checks()]

    def train_dataloader(self) -> RoundStream:
        return self.stream

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The trainer alone holds it. As an attribute, it would be part of the module's state.
        return AgentOptimizer(self.agent, shows_rates(self.trainer))

    def on_train_batch_end(self, *_: Any) -> None:
        for optimizer in self.trainer.optimizers:
            if isinstance(optimizer, AgentOptimizer):
                optimizer.refresh()

    # The agent learns within `training_step`. Lightning only counts the steps, for `global_step`.
    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        closure()

    def optimizer_zero_grad(self, epoch: int, index: int, optimizer: Any) -> None:
        pass

    def backward(self, *_: Any, **options: Any) -> None:
        pass

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch

    def training_step(self, rounds: Rounds) -> dict[str, Any]:
        try:
            step = self._play(rounds)
        except StopIteration as error:  # Lightning would skip the batch in silence
            raise RuntimeError("the agent or the environment raised StopIteration") from error
        return {"step": step} | ({"loss": torch.zeros(())} if self.automatic_optimization else {})

    def _play(self, rounds: Rounds) -> Step:
        env = self.stream.env
        decision = self.agent.act(rounds.context, **{"slots": env.slots} if env.slots else {})
        indexed = rounds.context.choices is None and not env.spec.interval
        if indexed and decision.probs.shape[-1] != rounds.rewards.shape[-1]:
            raise ValueError(
                f"agent: expected the environment's {rounds.rewards.shape[-1]} actions, "
                f"got {decision.probs.shape[-1]}"
            )
        outcome = env.play(rounds, decision.action.cpu())
        self.delay.learn(self.agent, decision, outcome.reward)
        # State shows only once it has changed, so look after 1 reward, then 10, 100 and so on.
        if self.checkpointed and self.agent.learned > self._checked:
            self._checked = 10 * self.agent.learned - 1
            self.check_savable()
        self.totals.add(step := Step(rounds, decision, outcome))
        return step

    def check_savable(self) -> None:
        """Refuse an agent or an environment that has state which a checkpoint would lack."""
        check_savable(self)
        check_savable(self.stream.env)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_savable()
        # Lightning restores its training data too late for `len`, and not at all after an epoch.
        checkpoint["stream"], checkpoint["torchcb_format"] = self.stream.state_dict(), FORMAT
        checkpoint["delay"], checkpoint["settings"] = self.delay.state_dict(), self.settings()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        format = checkpoint.get("torchcb_format", 2)
        self.refuse_changes(checkpoint["settings"], format, self.settings(), "the checkpoint")
        self.stream.load_state_dict(checkpoint["stream"])
        self.delay.load_state_dict(checkpoint["delay"])
        # Lightning counts an epoch that was cut short as done, and would leave the rest unplayed.
        if self.stream.position < self.stream.rounds and (self.trainer.max_epochs or -1) > 0:
            epochs = max(self.trainer.max_epochs or 0, checkpoint["epoch"] + 2)
            self.trainer.fit_loop.max_epochs = epochs

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop |= self.stream.position >= self.stream.rounds

    def _boundary(self, round: int) -> int | None:
        boundary = self.agent.next_boundary(round + self._earlier_rounds)
        return boundary and boundary - self._earlier_rounds


def _refuse_other_layout(learned: Schema, given: Schema) -> None:
    """Each table fits its own encoding, and what an agent has learned holds only under one."""
    if learned.open and learned != given:
        raise ValueError(
            "env: a Bandit encodes raw rows itself, and this environment encodes them otherwise; "
            "train SquareCB(oracles.default(env.spec)) on it, or give the Bandit the rows"
        )
    if not (learned.columns or learned.candidates):
        return
    if learned.candidates and given.candidates:
        _refuse_other_layout(learned.candidates, given.candidates)
    before, after = learned.plain(), given.plain()
    first = "numbers", "gaps", "categories", "standardize", "actions"  # others follow from these
    for name in (*first, *before, *after):
        if (then := repr(before.get(name))) != (now := repr(after.get(name))):
            raise ValueError(
                f"env: expected the encoding that the agent learned under, with {name} {then:.80}, "
                f"got {now:.80}; make the Table with schema=agent.schema"
            )
