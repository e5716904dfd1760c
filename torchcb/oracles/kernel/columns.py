"""The kernel model, for columns and actions that are not known in advance."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Float64, Spec, pick
from torchcb.core.tokens import FIELDS, field_of, is_number, mixed
from torchcb.oracles.base import BuiltInOracle
from torchcb.oracles.kernel.kernel import Kernel
from torchcb.oracles.vocabulary import Vocabulary

#: The most columns on each side, and the most actions with a process of their own.
MAX_COLUMNS, MAX_ACTIONS = 1024, 64
#: A field of ids or words takes this many columns, in which each value is a random point.
CODES = 3


class Columns(Float64):
    """Turns tokens into a matrix, and gains a column for each field that it is shown."""

    origin: Tensor  # each column's first mean, which also stands in for a gap

    def __init__(self) -> None:
        super().__init__()
        self.keys = Vocabulary(MAX_COLUMNS)
        self.register_resizable("origin", torch.zeros(0, dtype=torch.float64))

    def __len__(self) -> int:
        return len(self.keys)

    def forward(self, tokens: Tensor, values: Tensor) -> Tensor:
        """(..., n) -> (..., columns)."""
        keys, values = _entries(tokens, values)
        columns = self.keys.find(keys) + 1
        values = values - pad(self.origin, (1, 0))[columns]
        return values.new_zeros(*keys.shape[:-1], len(self) + 1).scatter_add_(-1, columns, values)[
            ..., 1:
        ]

    def add(self, tokens: Tensor, values: Tensor) -> None:
        """A column keeps its place for good, since the rows so far are in those terms."""
        keys, values = _entries(tokens, values)
        known = len(self)
        if len(self.keys.admit(keys[keys != 0], now=0)):
            among = (self.keys.keys[known:].unsqueeze(1) == keys.flatten()).double()
            means = among @ values.flatten() / among.sum(1) * is_number(self.keys.keys[known:])
            self.origin = torch.cat([self.origin, means])


class TokenKernel(BuiltInOracle, Float64):
    """`Kernel` over the numbers and the categories among tokens. It grows with them.

    Args:
        spec: The problem's shape, with tokens.
        shared: One process over the round's columns and the action's, for actions that have
            numbers. Otherwise each of the first 64 actions has its own, over the round's alone.
        capacity: As for `Kernel`.
    """

    spec: Spec

    def __init__(self, spec: Spec, shared: bool = False, capacity: int = 400) -> None:
        super().__init__(spec)
        self.shared, self.capacity = shared, capacity
        self.of_rounds, self.of_actions, self.actions = (
            Columns(),
            Columns(),
            Vocabulary(MAX_ACTIONS),
        )
        self.kernel = self._kernel_for(0, 0, 0)

    def applies(self, context: Context) -> Tensor:
        tokens = context.action_tokens if self.shared else context.tokens
        assert tokens is not None
        return is_number(tokens).flatten(1).any(1)

    def forward(self, context: Context) -> Tensor:
        return self.estimate(context)[0]

    def width(self, context: Context) -> Tensor:
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        means, widths = self.kernel.estimate(self._dense(context))
        if self.shared:
            return means, widths
        return means.gather(1, places := self._places(context)), widths.gather(1, places)

    def played(self, context: Context, action: Tensor) -> Tensor:
        place = action if self.shared else pick(self._places(context), action)
        return self.kernel.played(self._dense(context), place)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        if not (rows := self.applies(context)).any():
            return
        context, action, reward = context[rows], action[rows], reward[rows]
        tokens, values, of_actions, action_values = _tokens(context)
        self.of_rounds.add(tokens, values)
        if self.shared:
            self.of_actions.add(pick(of_actions, action), pick(action_values, action))
        else:
            known = len(self.actions)
            reused = self.actions.admit(pick(of_actions, action)[:, 0], self.kernel.rewards.count)
            self.kernel.forget((reused[reused < known] + 1).tolist())
        sizes = len(self.of_rounds), len(self.of_actions), len(self.actions)
        if (spec := self._spec_for(*sizes)) != self.kernel.spec:
            self.kernel = self.kernel.widened(spec)
        if not self.shared:
            action = pick(self._places(context), action)
            context, action, reward = context[action > 0], action[action > 0], reward[action > 0]
        if len(reward):
            self.kernel.absorb(self._dense(context), action, reward)

    def can_fail(self) -> bool:
        return False

    def _places(self, context: Context) -> Tensor:
        """(B, K) each action's process. Number 0 never learns, and serves those without one."""
        return self.actions.find(_tokens(context)[2][..., 0]) + 1

    def _dense(self, context: Context) -> Context:
        tokens, values, *offered = _tokens(context)
        spec, x = self.kernel.spec, self.of_rounds(tokens, values)
        dense = Context(pad(x, (0, spec.size - x.shape[1])), round=context.round)
        if self.shared:
            features = self.of_actions(*offered)
            dense.action_features = pad(features, (0, spec.action_features - features.shape[2]))
            dense.mask = context.mask
        return dense

    def _spec_for(self, features: int, action_features: int, actions: int) -> Spec:
        spec = replace(self.spec, features=max(features, 1), tokens=False)
        if self.shared:
            return replace(spec, actions=None, action_features=max(action_features, 1))
        return replace(spec, actions=actions + 1, action_features=0)

    def _kernel_for(self, *sizes: int) -> Kernel:
        return Kernel(self._spec_for(*sizes), capacity=self.capacity)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = "of_rounds.origin", "of_actions.origin", "actions.keys"
        sizes = (len(state.get(prefix + name, ())) for name in names)
        self.kernel = self._kernel_for(*sizes).to(self._device)
        super()._load_from_state_dict(state, prefix, *rest)


def _entries(tokens: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The key of each column that (..., n) tokens add to, and how much: (..., `CODES` n).

    A number has one column. A whole number's second token has none.
    """
    numbers, fields = is_number(tokens), field_of(tokens) % FIELDS
    twins = torch.isin(fields, fields[numbers]) & ~numbers
    steps = torch.arange(CODES, device=tokens.device)
    codes = (mixed(mixed(tokens.unsqueeze(-1) + steps)) >> 40).double() / 2**23
    keys = (fields.unsqueeze(-1) | steps << 16) * ((tokens != 0) & ~twins).unsqueeze(-1)
    keys = torch.where(numbers.unsqueeze(-1), tokens.unsqueeze(-1) * (steps == 0), keys)
    values = values.double().unsqueeze(-1) * codes.where(~numbers.unsqueeze(-1), 1)
    return keys.flatten(-2), values.flatten(-2)


def _tokens(context: Context) -> tuple[Any, ...]:
    return context.tokens, context.token_values, context.action_tokens, context.action_token_values
