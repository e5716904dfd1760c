"""Classification oracles: they look for the policy with the most importance-weighted reward.

Each has `forward(context)`, the (B, K) probabilities of its best policy so far, and
`update(decision, reward)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from torchcb.agents.policies import PolicyClass, as_policy_class, linear_scores, linear_shape
from torchcb.core import Context, Decision, Float64, Spec, Stateful, pick, seeded
from torchcb.core.checks import check_finite, check_shape
from torchcb.core.memory import check_memory
from torchcb.functional.weighting import greedy
from torchcb.oracles.adapter import cast, in_mode
from torchcb.oracles.base import dtype_of
from torchcb.oracles.neural.calling import call
from torchcb.oracles.replay import Replay
from torchcb.oracles.scales import RewardScale

#: Every `ROWS_PER_STEP` new rows pay for one step, on a minibatch of the remembered rows.
MINIBATCH = 256
ROWS_PER_STEP = 8
CAPACITY = 100_000
#: The weight of the entropy, in standard deviations of the rewards.
ENTROPY = 0.3
#: A smaller propensity counts as this, or its gradient could overflow.
LEAST_PROPENSITY = 1e-12


class Enumeration(Float64):
    """Keeps every policy's importance-weighted reward, and follows the best. Ties are shared."""

    sums: Tensor  # (N, 2): the sums of w r and of w, with w = policy(action) / propensity

    def __init__(self, policies: PolicyClass) -> None:
        super().__init__()
        self.policies, self.rewards = policies, RewardScale()
        self.register_buffer("sums", torch.zeros(policies.count, 2, dtype=torch.float64))

    def gains(self, baseline: Tensor) -> Tensor:
        """(N,) the sum of w (r - baseline), in spans of the rewards; 0 until two of them differ."""
        of_reward, of_one = self.sums.unbind(1)
        if not self.rewards.span:
            return torch.zeros_like(of_one)
        return (of_reward - baseline * of_one) / self.rewards.span

    def forward(self, context: Context) -> Tensor:
        return self.policies.mix(context, greedy(self.gains(self.rewards.mean))).clamp_max(1)

    def update(self, decision: Decision, reward: Tensor) -> None:
        weights = torch.zeros_like(decision.probs, dtype=torch.float64)
        weights.scatter_(1, decision.action[:, None], 1 / decision.propensity.double()[:, None])
        tables = torch.stack([weights * reward[:, None], weights], 2)
        self.sums += self.policies.earnings(decision.context, tables)
        self.rewards.add(reward)


class Ascent(Stateful):
    """Trains a module's logits by gradient, and follows the largest.

    It climbs the mean of softmax(logits)[action] (r - mean reward) / propensity over the rows
    that it remembers, plus some entropy, which keeps the softmax from saturating on an early
    favourite. The module is called as `Neural` calls one, on all K actions.
    """

    credit: int

    def __init__(self, module: nn.Module, lr: float, seed: int) -> None:
        super().__init__()
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError("policies: expected a module with parameters to train, got none")
        self.module, self.rewards = module, RewardScale()
        self.replay = Replay(CAPACITY, "x", "features", "mask", "action", "propensity", "reward")
        self.ascent = torch.optim.Adam(module.parameters(), lr=lr, maximize=True)
        self.register_number("credit", 0)
        self.seed = seed

    def forward(self, context: Context) -> Tensor:
        with self._running(context.device, training=False):
            logits = self._logits(context)
        check_finite("the module's output", logits)
        return greedy(logits, context.mask)

    def update(self, decision: Decision, reward: Tensor) -> None:
        context = cast(decision.context, dtype_of(self.module))
        given = context.x, context.action_features
        parts = [reward.new_empty(len(reward), 0) if part is None else part for part in given]
        if isinstance(self.module, LinearLogits):  # for a user's module, integers may be tokens
            parts = [part.to(self.module.weights.dtype) for part in parts]
        row = sum(part[0].nbytes for part in parts) + 32 * decision.probs.shape[1]
        check_memory("context", f"a minibatch of {MINIBATCH} such rounds", MINIBATCH * row)
        mask = context.mask
        if mask is None:
            mask = torch.ones_like(decision.probs, dtype=torch.bool)
        propensity = decision.propensity.double().clamp_min(LEAST_PROPENSITY)
        self.replay.add(*parts, mask, decision.action, propensity, reward)
        self.rewards.add(reward)
        steps, self.credit = divmod(self.credit + len(reward), ROWS_PER_STEP)
        self.ascent.zero_grad()
        with self._running(reward.device, training=True):
            for _ in range(steps if self.rewards.span else 0):
                self._step(torch.randint(len(self.replay), (MINIBATCH,), device=reward.device))

    @contextmanager
    def _running(self, device: torch.device, training: bool) -> Iterator[None]:
        fork = seeded(self.seed, training, self.replay.count, device=device)
        with fork, in_mode(self.module, training), torch.set_grad_enabled(training):
            yield

    def _step(self, rows: Tensor) -> None:
        x, features, mask, action, propensity, reward = self.replay[rows]
        context = Context(x if x.numel() else None, features if features.numel() else None, mask)
        logs = self._logits(context).float().where(mask, -torch.inf).log_softmax(1)
        entropy = -(logs.exp() * logs.where(mask, 0)).sum(1)
        advantage = (reward - self.rewards.mean) / self.rewards.deviation
        (pick(logs, action).exp() * advantage / propensity + ENTROPY * entropy).mean().backward()
        self.ascent.step()
        self.ascent.zero_grad()

    def _logits(self, context: Context) -> Tensor:
        context = cast(context, dtype_of(self.module))
        x, features, mask = context.x, context.action_features, context.mask
        if x is None and features is None:
            x = context.round.new_empty(len(context), 0)
        given = {"x": x, "action_features": features}
        logits = call(self.module, {name: part for name, part in given.items() if part is not None})
        actions = next((part.shape[1] for part in (features, mask) if part is not None), "K")
        check_shape("the module's output", logits, (len(context), actions))
        return logits


class LinearLogits(nn.Module):
    """One linear policy to train. It starts with no favourite."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(1, *linear_shape(spec)))

    def forward(self, x: Tensor | None, action_features: Tensor | None = None) -> Tensor:
        return linear_scores(self.weights, x, action_features)[:, 0]


def classifier_for(
    policies: PolicyClass | nn.Module | int | None, spec: Spec, lr: float, seed: int
) -> Enumeration | Ascent:
    if policies is None:
        return Ascent(LinearLogits(spec), lr, seed)
    if isinstance(policies, nn.Module) and not isinstance(policies, PolicyClass):
        return Ascent(policies, lr, seed)
    return Enumeration(as_policy_class(policies, spec, seed))
