"""Any `nn.Module` as an oracle, trained online from a replay memory."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from torchcb.core import Context, Spec, pick, seeded
from torchcb.core.checks import check_choice, check_count, check_number, check_seed, check_shape
from torchcb.core.inputs import check_action
from torchcb.oracles.base import Oracle
from torchcb.oracles.calls import cast, dtype_of, in_mode
from torchcb.oracles.forgetting import check_half_life, recency
from torchcb.oracles.replay import Replay
from torchcb.oracles.scales import RewardScale

Loss = Literal["square", "log"]
OptimizerChoice = Literal["adam", "adamw", "sgd", "rmsprop"] | Callable[..., Optimizer]

LOSSES: dict[str, Callable[..., Tensor]] = {
    "square": functional.mse_loss,
    "log": functional.binary_cross_entropy_with_logits,
}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}


class Neural(Oracle):
    """Trains `module(x)`, or `module(x, action_features)`, to give (B, K) mean rewards.

    The work follows the data, not the calls: each new row pays for `replays` rows drawn from
    the memory. The module acts in eval mode, and its frozen layers are left alone.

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

    self_contained = True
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
        self.descent = _build_optimizer(optimizer, module, self.lr)

    @torch.no_grad()
    def forward(self, context: Context) -> Tensor:
        outputs = self._evaluate(*self._inputs(context)).double()
        if self.loss == "log":
            outputs = outputs.sigmoid()
        if self.rescale and self.rewards.low <= self.rewards.high:
            return (outputs - 0.5) * self.rewards.span + self.rewards.middle
        return outputs

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        if not len(context):
            return
        x, features = self._inputs(context)
        played = None if features is None else pick(features, action).unsqueeze(1)
        absent = reward.new_empty(len(reward), 0)
        self.replay.add(
            absent if x is None else x,
            absent if played is None else played,
            action if played is None else torch.zeros_like(action),
            reward,
            *([context.round] if self.half_life else []),
        )
        self.rewards.add(reward, context.round)
        self.observe(x, played)
        steps, self.credit = divmod(self.credit + self.replays * len(reward), self.minibatch)
        if self.half_life and steps:
            rounds = self.replay[:][-1]
            self._odds = recency(rounds, rounds.max(), self.half_life).cumsum_(0)
        self.descent.zero_grad()
        with (
            seeded(self.seed, "update", self.replay.count, device=context.device),
            in_mode(self.module, training=True),
            torch.enable_grad(),
        ):
            for _ in range(steps):
                self._step(context.device, x is not None, played is not None)

    def check_feedback(self, context: Context, action: Tensor, reward: Any) -> Tensor:
        reward = super().check_feedback(context, action, reward)
        if len(context) and not (self.replay.count and self.spec is not None):
            self._check_module(context, action)
        return reward

    def observe(self, x: Tensor | None, played: Tensor | None) -> None:
        """A hook that sees each new row once, before the module trains on it."""

    def _step(self, device: torch.device, has_x: bool, has_features: bool) -> None:
        if self.half_life:
            points = torch.rand(self.minibatch, dtype=torch.float64, device=device)
            rows = torch.searchsorted(self._odds, points * self._odds[-1])
        else:
            rows = torch.randint(len(self.replay), (self.minibatch,), device=device)
        x, played, action, target = self.replay[rows][:4]
        outputs = self._call(x if has_x else None, played if has_features else None)
        if self.rescale:
            target = ((target - self.rewards.middle) / (self.rewards.span or 1) + 0.5).clamp(0, 1)
        LOSSES[self.loss](pick(outputs, action), target.to(outputs.dtype)).backward()
        for parameter in self.descent.param_groups[0]["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        self.descent.step()
        self.descent.zero_grad()

    def _inputs(self, context: Context) -> tuple[Tensor | None, Tensor | None]:
        context = cast(context, dtype_of(self.module))
        return context.x, context.action_features

    def _call(self, x: Tensor | None, features: Tensor | None) -> Tensor:
        return self.module(x) if features is None else self.module(x, features)

    @torch.no_grad()
    def _evaluate(self, x: Tensor | None, features: Tensor | None) -> Tensor:
        given = x if features is None else features
        if given is None:
            raise ValueError("x: expected x or action_features for the module, got neither")
        with (
            seeded(self.seed, "evaluate", self.replay.count, device=given.device),
            in_mode(self.module, training=False),
        ):
            try:
                outputs = self._call(x, features)
            except RuntimeError as error:
                if given.is_floating_point():
                    raise
                raise ValueError(
                    f"x: the module failed on {given.dtype}, which is passed on as tokens; "
                    f"give measurements as floats. {error}"
                ) from error
        actions = "K" if features is None else features.shape[1]
        check_shape("the module's output", outputs, (len(given), actions))
        return outputs

    def _check_module(self, context: Context, action: Tensor) -> None:
        """Try the module on a few rows, so that none it cannot train on enters the memory."""
        x, features = self._inputs(context[:8])
        outputs = self._evaluate(x, features)
        check_action(action, len(action), outputs.shape[1])
        if features is not None and not self.replay.count:
            played = pick(features, action[:8]).unsqueeze(1)
            alone, together = self._evaluate(x, played)[:, 0], pick(outputs, action[:8])
            if not torch.allclose(
                alone, together, rtol=0.01, atol=0.01 * outputs.abs().max().item()
            ):
                raise ValueError(
                    "module: expected each action's score to depend on its own features alone, "
                    "got another score when the other actions were left out"
                )


def _build_optimizer(choice: OptimizerChoice, module: nn.Module, lr: float) -> Optimizer:
    parameters = list(module.parameters())
    if not any(parameter.requires_grad for parameter in parameters):
        raise ValueError("module: expected parameters to train, got none")
    if callable(choice):
        return choice(parameters, lr=lr)
    check_choice("optimizer", choice, list(OPTIMIZERS))
    # The fused kernels are several times faster, but silently wrong for a strided parameter.
    dense = all(not nn.parameter.is_lazy(p) and p.is_contiguous() for p in parameters)
    options = {"fused": True} if dense and choice in ("adam", "adamw") else {}
    return OPTIMIZERS[choice](parameters, lr=lr, **options)
