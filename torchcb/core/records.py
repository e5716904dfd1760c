"""What travels between environments, agents and oracles.

Shape letters: B rounds, K actions, d' features of an action, n and m tokens, e numbers in a text's
vector. In a slate, m is the number of places.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core.checks import check_count, check_ends, check_number
from torchcb.core.requests import Requests
from torchcb.core.tensor_dict import STRUCTURED, TensorDict, flattened

Rows = slice | Tensor | list[int]
#: What a round's tokens count for in its size. It keeps batches short, since items come and go.
TOKEN_ENTRIES = 2**13
#: How many features stand for an action from an interval.
INTERVAL_FEATURES = 2


@dataclass(frozen=True)
class Spec:
    """The shape of a problem.

    Args:
        features: The size or shape of one context's `x`; 0 where there is none.
        actions: K, or None if it varies from call to call.
        action_features: d', the number of features of each action.
        reward_range: The lowest and highest possible reward, where they are known.
        horizon: The number of rounds, where it is known.
        coordinates: d, for product contexts alone, whose action picks one of `actions`
            choices for each of d coordinates.
        tokens: Whether contexts have tokens, which stand for ids, tags, words and dates.
        structured: Whether `x` and `action_features` may be dicts of tensors, for your own module.
            `features` and `action_features` then only say about how many numbers they hold.
        interval: The lowest and highest action, where that is a number. `actions` is then None,
            and oracles see an action as two features.
    """

    features: int | tuple[int, ...]
    actions: int | None
    action_features: int = 0
    reward_range: tuple[float, float] | None = None
    horizon: int | None = None
    coordinates: int = 0
    tokens: bool = False
    structured: bool = False
    interval: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        # Fields become plain Python values, which checkpoints can hold.
        plain: dict[str, Any] = {"tokens": bool(self.tokens), "structured": bool(self.structured)}
        if isinstance(self.features, tuple | list):
            plain["features"] = tuple(check_count("features", size) for size in self.features)
        else:
            plain["features"] = check_count("features", self.features, minimum=0)
        for name in ("actions", "horizon"):
            if getattr(self, name) is not None:
                plain[name] = check_count(name, getattr(self, name))
        for name in ("action_features", "coordinates"):
            plain[name] = check_count(name, getattr(self, name), minimum=0)
        for name in ("reward_range", "interval"):
            if getattr(self, name) is not None:
                plain[name] = check_ends(name, getattr(self, name))
        if low_high := plain.get("interval"):
            check_number("interval's length", low_high[1] - low_high[0], 1e-30, 1e30)
            others = self.actions or self.coordinates or self.structured
            if others or self.action_features not in (0, INTERVAL_FEATURES):
                raise ValueError(
                    "interval: expected actions=None beside it, and no action_features, "
                    f"coordinates or structured, got {self}"
                )
            plain["action_features"] = INTERVAL_FEATURES
        vars(self).update(plain)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one context's `x`."""
        return (self.features,) if isinstance(self.features, int) else self.features

    @property
    def size(self) -> int:
        """The number of entries in one context's `x`."""
        return math.prod(self.shape)

    @property
    def round_size(self) -> int:
        """About how many entries one round has, to size batches by. A varying K counts as 64."""
        dense = self.size + (self.actions or 64) * (1 + self.action_features + self.coordinates)
        return dense + TOKEN_ENTRIES * self.tokens


@dataclass(eq=False)
class Context:
    """What an agent sees of B rounds. Any part but `round` may be None.

    Attributes:
        x: (B, ...) features of each round, or a `TensorDict` of such.
        action_features: (B, K, d') features of each action, or a `TensorDict` of (B, K, ...) ones.
        mask: (B, K) True where an action is allowed.
        round: (B,) the rounds' numbers, counted from 0.
        choices: (B, d, m) the m values open to each coordinate of a product context.
        tokens: (B, n) int64 hashes of each round's ids, tags, words and dates. 0 is padding.
        token_values: (B, n) their weights; for the token of a number, the number.
        action_tokens: (B, K, m) those of each action. The first stands for its name.
        action_token_values: (B, K, m).
        text: (B, e) a vector for each round's text; all 0 where it has none.
        action_text: (B, K, e) one for each action's name and description.
        requests: The raw rows and actions that all this was encoded from.
    """

    x: Tensor | None = None
    action_features: Tensor | None = None
    mask: Tensor | None = None
    round: Tensor = None  # type: ignore[assignment]
    choices: Tensor | None = None
    tokens: Tensor | None = None
    token_values: Tensor | None = None
    action_tokens: Tensor | None = None
    action_token_values: Tensor | None = None
    text: Tensor | None = None
    action_text: Tensor | None = None
    requests: Requests | None = None

    def __post_init__(self) -> None:
        for name in STRUCTURED:
            if isinstance(part := getattr(self, name), Mapping):
                setattr(self, name, TensorDict(part))
        if self.round is None:
            if not (parts := list(self.tensors().values())):
                raise ValueError("context: expected x, action_features or mask, got none of them")
            self.round = torch.arange(len(parts[0]), device=parts[0].device)

    def tensors(self) -> dict[str, Any]:
        """The parts that it has, by name, apart from `requests`. A dict's go by such as "x.ids"."""
        return flattened({n: p for n, p in vars(self).items() if p is not None and n != "requests"})

    def __len__(self) -> int:
        return self.round.shape[0]

    def __getitem__(self, rows: Rows) -> "Context":
        return Context(
            **{n: take(part, rows) for n, part in vars(self).items() if part is not None}
        )

    def split(self, rows: int) -> list["Context"]:
        """Consecutive parts of `rows` rounds each, but at least one."""
        if len(self) <= (rows := max(1, rows)):
            return [self]
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def to(self, device: torch.device | str) -> "Context":
        return Context(**{n: part.to(device) for n, part in vars(self).items() if part is not None})

    @property
    def device(self) -> torch.device:
        return self.round.device


@dataclass(eq=False)
class Decision:
    """What an agent did in B rounds: all that it needs to learn from their rewards later.

    Attributes:
        context: The decision's own copy of the context.
        action: (B,) the actions played; (B, d) for a product context, and (B, m) for slates.
            Those from an interval are floats.
        propensity: (B,) the probability with which each was played, or in an interval the density.
            For slates, (B, m): each place's probability, given the places before it.
        probs: (B, K) the distributions that they were drawn from; for a product context,
            (B, d, m), each coordinate's; for slates, (B, m, K); for an interval, its K cells'.
        extras: Per-row tensors that belong to the agent, such as SquareCB's `scores`.
        catalogue: The names of the K actions, where the agent has them and the call gave none.
    """

    context: Context
    action: Tensor
    propensity: Tensor
    probs: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    catalogue: list[str] | None = None

    @property
    def slots(self) -> int | None:
        """m, if its rounds are slates."""
        return self.propensity.shape[1] if self.propensity.ndim == 2 else None

    @property
    def names(self) -> list[Any]:
        """The names of the actions played, in a list for each slate. Some go by their indices."""
        if self.slots:
            return list(map(list, zip(*map(self._names, self.action.T.tolist()), strict=True)))
        return self._names(self.action.tolist())

    def places(self) -> "Decision":
        """Slates as B m ordinary rounds, slate after slate, each with `extras["place"]`."""
        if not (slots := self.slots):
            return self
        place = torch.arange(len(self) * slots, device=self.action.device)
        rows = place // slots
        # An extra of shape (B, m, 1) has a number for each place.
        extras = {n: e.flatten() if e.ndim == 3 else e[rows] for n, e in self.extras.items()}
        parts = (part.flatten(0, 1) for part in (self.action, self.propensity, self.probs))
        action, propensity, probs = parts
        extras["place"] = place % slots
        return Decision(self.context[rows], action, propensity, probs, extras, self.catalogue)

    def _names(self, action: list[Any]) -> list[Any]:
        if self.context.requests is not None:
            return self.context.requests.names(action)
        return [self.catalogue[index] for index in action] if self.catalogue else action

    def __len__(self) -> int:
        return self.action.shape[0]

    def __getitem__(self, rows: Rows | int) -> "Decision":
        """Some of the rounds, for rewards that arrive apart. One index gives a batch of one."""
        if isinstance(rows, int) or getattr(rows, "ndim", None) == 0:
            rows = [operator.index(rows)]  # type: ignore[arg-type]
        extras = {name: extra[rows] for name, extra in self.extras.items()}
        parts = self.action[rows], self.propensity[rows], self.probs[rows]
        return Decision(self.context[rows], *parts, extras, self.catalogue)

    def to(self, device: torch.device | str) -> "Decision":
        action, propensity, probs = (
            part.to(device) for part in (self.action, self.propensity, self.probs)
        )
        extras = {name: extra.to(device) for name, extra in self.extras.items()}
        return Decision(self.context.to(device), action, propensity, probs, extras, self.catalogue)


def pick(values: Tensor, action: Tensor) -> Tensor:
    """Each row's entry for its action: (B, K, ...), (B,) -> (B, ...)."""
    if values.ndim == 2:
        return values.gather(1, action.unsqueeze(1)).squeeze(1)
    return values[torch.arange(len(action), device=action.device), action]


def group_rows(rows: Tensor, owner: Tensor | None) -> dict[int, Tensor]:
    """The (B, ...) rows, in order, under each of their (B,) owners. With none, all are 0's."""
    if owner is None or owner.shape[0] == 1:
        return {0 if owner is None else int(owner.item()): rows}
    # The counts are needed on the host, and NumPy sorts small integers in linear time.
    counts = np.bincount(keys := owner.cpu().numpy())
    order = keys.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    (owners,) = counts.nonzero()
    ordered = rows.index_select(0, torch.from_numpy(order).to(rows.device))
    groups = ordered.split_with_sizes(counts[owners].tolist())
    return dict(zip(owners.tolist(), groups, strict=True))


def is_shared(part: Any) -> bool:
    """Whether it is a tensor of one row, repeated without being copied."""
    dense = isinstance(part, Tensor) and part.layout == torch.strided
    return dense and part.ndim > 1 and part.stride(0) == 0 < len(part)


def take(part: Any, rows: Rows) -> Any:
    """Some rows of a part, if there is one. A shared row stays shared."""
    if isinstance(rows, slice) or not is_shared(part):
        return None if part is None else part[rows]
    return part[0].expand(len(part[:, :0][rows]), *part.shape[1:])


def move(part: Tensor | None, device: torch.device | str) -> Tensor | None:
    return None if part is None else part.to(device)
