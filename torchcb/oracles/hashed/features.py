"""The features of the hashed model: each pair of a context's token and an action's."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Float64, Spec, pick
from torchcb.core.tokens import FIELDS, NUMBER, field_of, is_number, mixed
from torchcb.oracles.scales import Standardize
from torchcb.oracles.vocabulary import Vocabulary

#: Each side also has this token, so the pairs include each token alone, and an intercept.
ONE = 1 << 16
#: The most numeric columns that have a scale at one time. Any more count as 0.
MAX_NUMBERS = 2**14


class Pairs(NamedTuple):
    """A row for each token of each action, with a column for each of its round's tokens.

    Attributes:
        owner: (E,) the index of the row's round and action among B K.
        keys: (E, n) the pairs' hashes.
        groups: (E, n) the hashes of their fields, below `FIELDS`. The intercept's is 0.
        values: (E, n) the products of their weights.
    """

    owner: Tensor
    keys: Tensor
    groups: Tensor
    values: Tensor


def sides(
    context: Context, spec: Spec, action: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens and weights of the rounds (B, n), and of their actions (B, K, m) or of one each.

    Without tokens, the columns of x and of the action features are numbers, or else the actions
    go by their indices.
    """
    if action is not None:
        tokens, values, *offered = sides(context, spec)
        return tokens, values, pick(offered[0], action)[:, None], pick(offered[1], action)[:, None]
    if context.tokens is not None:
        parts = context.tokens, context.token_values, context.action_tokens
        return *parts, context.action_token_values  # type: ignore[return-value]
    x = context.round.new_zeros(len(context), 0) if context.x is None else context.x.flatten(1)
    if (features := context.action_features) is not None:
        return *_as_numbers(x, 1), *_as_numbers(features, 1 + x.shape[1])
    names = torch.arange(2, 2 + (spec.actions or 0), device=x.device) << 16 | 1
    names = names.view(-1, 1).expand(len(context), -1, -1)
    return *_as_numbers(x, 1), names, torch.ones_like(names)


def pairs(tokens: Tensor, values: Tensor, of_actions: Tensor, action_values: Tensor) -> Pairs:
    """(B, n) and (B, K, m) tokens with their scaled weights. Actions' padding gets no row."""
    tokens, values = pad(tokens, (1, 0), value=ONE), pad(values, (1, 0), value=1)
    actions, width = of_actions.shape[1], of_actions.shape[2] + 1
    named = (of_actions[..., :1] != 0).to(values)
    action_values = torch.cat([named, action_values], 2).flatten()
    (places,) = action_values.nonzero(as_tuple=True)
    of_actions = pad(of_actions, (1, 0), value=ONE).flatten().index_select(0, places).unsqueeze(1)
    owner = places // width
    rounds = owner // actions
    keys = (mixed(mixed(tokens)) | 1).index_select(0, rounds) * (mixed(mixed(~of_actions)) | 1)
    of_rounds = (field_of(tokens) * 7919).int().index_select(0, rounds)
    groups = of_rounds + field_of(of_actions).int() * 131
    values = values.index_select(0, rounds) * action_values.index_select(0, places).unsqueeze(1)
    return Pairs(owner, keys, (groups + (groups >> 15)) & FIELDS - 1, values)


def design_matrix(found: Pairs, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted keys (U,) of some rows' pairs, their groups, and the (rows, U) values."""
    places = found.values.nonzero(as_tuple=True)
    keys, column = found.keys[places].unique(return_inverse=True)
    groups = torch.empty_like(keys).scatter_(0, column, found.groups[places].long())
    values = found.values[places].double()
    matrix = values.new_zeros(rows, len(keys))
    return (
        keys,
        groups,
        matrix.index_put_((found.owner[places[0]], column), values, accumulate=True),
    )


class NumberScales(Float64):
    """The mean and the deviation of each numeric column, by its token."""

    moments: Tensor  # (n, 3): count, mean, and the sum of squared deviations

    def __init__(self) -> None:
        super().__init__()
        self.columns = Vocabulary(MAX_NUMBERS)
        self.register_resizable("moments", torch.zeros(0, 3, dtype=torch.float64))

    def forward(self, tokens: Tensor, values: Tensor) -> Tensor:
        """float32 weights, in which numbers are z-scores. One that has never varied is 0."""
        places = is_number(tokens).nonzero(as_tuple=True)
        count, mean, squares = pad(self.moments, (0, 0, 0, 1)).T
        deviation = (squares / count).sqrt()
        gain = torch.where(deviation > 1e-13 * mean.abs(), 1 / deviation, 0)
        slots = self.columns.find(tokens[places])
        scores = (values[places] - mean[slots]) * gain[slots]
        scores = scores.clamp(-Standardize.LIMIT, Standardize.LIMIT)
        return values.float().index_put(places, scores.float())

    def add(self, tokens: Tensor, values: Tensor, now: int) -> None:
        numbers = is_number(tokens)
        tokens, values = tokens[numbers], values[numbers].double()
        fresh = self.columns.admit(tokens, now)
        moments = pad(self.moments, (0, 0, 0, len(self.columns) - len(self.moments) + 1))
        count, mean, squares = moments.index_fill(0, fresh, 0).T
        slots = self.columns.find(tokens)

        def total(terms: Tensor) -> Tensor:
            return torch.zeros_like(mean).index_put_((slots,), terms, accumulate=True)

        count, offsets = count + total(torch.ones_like(values)), values - mean[slots]
        mean = mean + total(offsets) / count.clamp_min(1)
        squares = (squares + total(offsets * (values - mean[slots]))).clamp_min(0)
        self.moments = torch.stack([count, mean, squares], 1)[:-1]


def _as_numbers(values: Tensor, first: int) -> tuple[Tensor, Tensor]:
    columns = torch.arange(first, first + values.shape[-1], device=values.device)
    return (columns << 16 | columns % FIELDS | NUMBER).expand(values.shape), values
