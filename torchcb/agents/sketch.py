"""A record, in bounded memory, of the rows that an agent has learned from.

A row's hash has 64 bits: the high ones depend on its context, action and reward, and the low ones
on its context alone. Numbers are hashed as float32, so a row is the same in memory and in a file.
Tokens count in any order, and an action that has them goes by its name and not by its place.
A rough hash rounds them first, so that it is mostly the same in a file with fewer decimals too.
The hashes are saved with an agent, and so are a part of the file's format.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchcb.core import Context, Decision, Stateful, pick
from torchcb.core.tensor_dict import hashed

#: The x, action features, actions and rewards of some rows, and their tokens and weights if any.
Batch = tuple[Any, ...]
#: The low bits of a hash, which depend on the context alone.
CONTEXT_BITS = 32
CONTEXT_MASK = 2**CONTEXT_BITS - 1
#: The most hashes in the sample, and the number of latest rows that are all kept.
SAMPLE, LATEST = 2**14, 2**8
#: The most rough hashes, and into how many steps they divide a unit of asinh(number).
ROUGH, ROUGH_STEPS = 2**9, 2**10
#: Only this many actions' features are hashed, since there may be thousands in each row.
HASHED_ACTIONS = 8
#: Sampled rows wait to be hashed together, until there are this many batches or a large one.
WAITING_BATCHES = 256
#: 2^64 over the golden ratio, as an int64.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class RowSketch(Stateful):
    """The hashes of evenly spaced rows among all that were added, and of the latest.

    Only those rows are hashed, many at a time, and nothing depends on how they were batched.
    Call `flush` before reading the attributes.

    Attributes:
        rows: The number of rows that were added.
        sample: The hashes of rows 0, `stride`, 2 `stride` and so on.
        latest: Those of the last `LATEST` rows, in order.
        rough: The rough hashes of fewer evenly spaced rows.
    """

    rows: int
    sample: Tensor
    latest: Tensor
    rough: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._sampled: list[Batch] = []
        #: The batches that hold the latest rows, each after the count of rows at its end.
        self._recent: deque[tuple[int, tuple[Context, Tensor, Tensor]]] = deque()
        self.register_number("rows", 0)
        for name in ("sample", "latest", "rough"):
            self.register_resizable(name, torch.empty(0, dtype=torch.int64))

    @property
    def stride(self) -> int:
        """The least power of 2 that keeps the sample within `SAMPLE`."""
        return _stride(self.rows)

    def add(self, decision: Decision, reward: Tensor) -> None:
        """Record these rows. Those of a product context, which no log can hold, are left out."""
        context = decision.context
        if context.choices is not None or not reward.shape[0]:
            return
        size, batch = reward.shape[0], (context, decision.action, reward)
        start, stride = self.rows, _stride(self.rows + size)
        if (thinning := _stride(start + size, ROUGH) // _stride(start, ROUGH)) > 1:
            self._hash_sampled()
            self.sample = self.sample[:: stride // _stride(start)].clone()
            self.rough = self.rough[::thinning].clone()
        self.rows = start + size
        if (first := -start % stride) < size:
            rows = slice(first, None, stride)
            self._sampled.append(as_batch(*batch) if size == 1 else _some(*batch, rows))
            if len(self._sampled) >= WAITING_BATCHES or size > stride * WAITING_BATCHES:
                self._hash_sampled()
        self._recent.append((self.rows, batch))
        while self._recent[0][0] <= self.rows - LATEST:
            self._recent.popleft()

    def flush(self) -> None:
        """Hash the rows that wait."""
        self._hash_sampled()
        recent, self._recent = self._recent, deque()
        batches = [_some(*batch, slice(-LATEST, None)) for _, batch in recent]
        hashes = [hash_rows(*batch) for batch in _by_shape(batches)]
        self.latest = torch.cat([self.latest, *hashes])[-LATEST:].clone()

    def _hash_sampled(self) -> None:
        sampled, self._sampled = self._sampled, []
        step = _stride(self.rows, ROUGH) // self.stride
        for batch in _by_shape(sampled):
            few = _copied(batch, slice(-len(self.sample) % step, None, step))
            self.rough = torch.cat([self.rough, hash_roughly(*few)])
            self.sample = torch.cat([self.sample, hash_rows(*batch)])

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self.flush()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.flush()
        state.setdefault(prefix + "rough", self.rough[:0])  # earlier files have none
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.flush()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()  # a row that waits may be a view of a whole log
        return super().__getstate__()


def as_batch(context: Context, action: Tensor, reward: Tensor) -> Batch:
    """The arguments of `hash_rows`.

    The names of the candidates that have columns make one more token. Plain names do not, since a
    log may not say which of them were on offer.
    """
    tokens, values, of_actions = context.tokens, context.token_values, context.action_tokens
    if tokens is None or values is None or of_actions is None:
        return hashed(context.x, 1), hashed(context.action_features, 2), action, reward
    names = of_actions[..., 0]
    if of_actions.shape[2] > 1:
        described = of_actions[..., 1:].any(2) & (True if context.mask is None else context.mask)
        tokens = torch.cat([tokens, (names * described).sum(1, keepdim=True)], 1)
        values = torch.cat([values, values.new_ones(len(values), 1)], 1)
    return context.x, None, pick(names, action) >> 33 & 2**31 - 1, reward, tokens, values


def hash_rows(
    x: Tensor | None,
    action_features: Tensor | None,
    action: Tensor,
    reward: Tensor,
    tokens: Tensor | None = None,
    values: Tensor | None = None,
) -> Tensor:
    """(B,) the hashes of B rows."""
    context = torch.zeros_like(action, dtype=torch.int64)
    if x is not None:
        context += _hash(x, 1)
    if action_features is not None:
        context += _hash(action_features[:, :HASHED_ACTIONS], 2**32)
    if tokens is not None and values is not None:
        context += (_mix(tokens + _bits(values).long() * GOLDEN) >> 32).where(tokens != 0, 0).sum(1)
    return with_outcome(context, action, reward)


def hash_roughly(*batch: Any) -> Tensor:
    """(B,) the rough hashes of the same. Actions and tokens stay as they are."""
    x, features, action, reward, *bag = batch
    features = None if features is None else _rounded(features[:, :HASHED_ACTIONS])
    bag = [bag[0], _rounded(bag[1])] if bag else []
    return hash_rows(None if x is None else _rounded(x), features, action, _rounded(reward), *bag)


def with_outcome(hashes: Tensor, action: Tensor, reward: Tensor) -> Tensor:
    """(B,) the hashes that these rows' contexts have with these actions and rewards."""
    context = hashes & CONTEXT_MASK
    row = _mix((action.long() << 32 | context) * GOLDEN + _bits(reward))
    return row & ~CONTEXT_MASK | context


def _rounded(values: Tensor) -> Tensor:
    """To about three decimals, or three digits if large. No round number lies at a step's edge."""
    return values.detach().float().asinh().mul_(ROUGH_STEPS).add_(0.382).floor_()


def _hash(values: Tensor, salt: int) -> Tensor:
    """(B, ...) -> (B,) int32: the sum of bits times odd numbers. Zeros add nothing."""
    bits = _bits(values).flatten(1)
    bits += bits >> 23  # the low bits of a round number are 0, so fold its exponent into them
    bits *= _odd_numbers(bits.shape[1], salt, bits.device)
    return bits.sum(1, dtype=torch.int32)


@lru_cache(16)
def _odd_numbers(count: int, salt: int, device: torch.device) -> Tensor:
    return (_mix(torch.arange(salt, salt + count, device=device) * GOLDEN) >> 32).int() | 1


def _bits(values: Tensor) -> Tensor:
    return (values.detach().float() + 0.0).view(torch.int32)  # adding 0 turns -0.0 into 0.0


def _mix(keys: Tensor) -> Tensor:
    """Make the high half of an int64 depend on all its bits."""
    return (keys ^ keys >> 32) * GOLDEN


def _stride(rows: int, most: int = SAMPLE) -> int:
    return 1 << (max(rows - 1, 0) // most).bit_length()


def _some(context: Context, action: Tensor, reward: Tensor, rows: slice) -> Batch:
    return _copied(as_batch(context[rows], action[rows], reward[rows]), slice(None))


def _copied(batch: Batch, rows: slice) -> Batch:
    """Some rows, copied so that the batch's memory can be used again."""
    x, features, *rest = batch
    parts = x, None if features is None else features[:, :HASHED_ACTIONS], *rest
    return tuple(None if part is None else part[rows].clone() for part in parts)


def _by_shape(batches: list[Batch]) -> Iterator[Batch]:
    """Each run of batches of one shape, apart from the number of tokens, as one."""
    for _, run in groupby(batches, lambda b: (len(b), _row_shape(b[0]), _row_shape(b[1]))):
        yield tuple(map(_joined, zip(*run, strict=True)))


def _row_shape(part: Tensor | None) -> tuple[int, ...] | None:
    return None if part is None else tuple(part.shape)[1:]


def _joined(parts: tuple) -> Any:
    if parts[0] is None or len(parts) == 1:
        return parts[0]
    if parts[0].ndim == 2 and len({part.shape[1] for part in parts}) > 1:
        return pad_sequence([row for part in parts for row in part], batch_first=True)
    return torch.cat(parts)
