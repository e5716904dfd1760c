"""A record, in bounded memory, of the rows that an agent has learned from.

A row's hash has 63 bits: the high ones depend on its context, action and reward, and the low ones
on its context alone. Numbers are hashed as float32, so a row is the same in memory and in a file.
The hashes are saved with an agent, and so are a part of the file's format.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from torchcb.core import Context, Decision, Stateful

#: The low bits of a hash, which depend on the context alone.
CONTEXT_BITS = 32
CONTEXT_MASK = 2**CONTEXT_BITS - 1
#: The most hashes in the sample, and the number of latest rows that are all kept.
SAMPLE, LATEST = 2**14, 2**10
#: Only this many actions' features are hashed, since there may be thousands in each row.
HASHED_ACTIONS = 8
#: Rows wait to be hashed together, until there are this many calls or numbers.
WAITING_CALLS, WAITING_NUMBERS = 256, 2**17
EMPTY = torch.iinfo(torch.int64).max
#: 2^64 over the golden ratio, as an int64.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def hash_rows(context: Context, action: Tensor, reward: Tensor) -> Tensor:
    """(B,) the hashes of B rows."""
    return _hash_rows(context.x, context.action_features, action, reward)


class RowSketch(Stateful):
    """A uniform sample of the different rows that were added, and all of the latest.

    The sample is a one-permutation MinHash: each hash falls in one of `SAMPLE` bins, and
    a bin keeps its least. So it depends on neither the order of the rows nor their batches.

    Read it through `state_dict`, which first hashes the rows that wait, and holds

        sample      the hashes in the bins that have one
        latest      those of the last `LATEST` rows, in order
        checksum    the sum of every row's, modulo 2^64
    """

    bins: Tensor
    latest: Tensor
    checksum: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[tuple] = []
        self._numbers_waiting = 0
        self.register_buffer("bins", torch.full((SAMPLE,), EMPTY), persistent=False)
        self.register_resizable("latest", torch.empty(0, dtype=torch.int64))
        self.register_resizable("checksum", torch.tensor(0))

    def add(self, decision: Decision, reward: Tensor) -> None:
        """Record these rows. Those of a product context, which no log can hold, are left out."""
        context = decision.context
        if context.choices is not None:
            return
        x, features = context.x, context.action_features
        shapes = x is None or x.shape[1:], features is None or features.shape[1:]
        self._waiting.append((shapes, x, features, decision.action, reward))
        for part in (x, features, reward):
            if part is not None:
                self._numbers_waiting += part.numel()
        if len(self._waiting) >= WAITING_CALLS or self._numbers_waiting >= WAITING_NUMBERS:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._numbers_waiting = self._waiting, [], 0
        for _, calls in groupby(waiting, key=lambda call: call[0]):
            _, *parts = zip(*calls, strict=True)
            keys = _hash_rows(*map(_joined, parts))
            self.bins = _binned(self.bins, keys)
            self.latest = torch.cat([self.latest, keys[-LATEST:]])[-LATEST:].clone()
            self.checksum = self.checksum + keys.sum()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "sample"] = self.bins[self.bins != EMPTY]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, meta: Any, strict: bool, missing: list, *rest: Any
    ) -> None:
        self._flush()
        if (sample := state.pop(prefix + "sample", None)) is None:
            missing.append(prefix + "sample")
        else:
            self.bins = _binned(torch.full_like(self.bins, EMPTY), sample.to(self.bins.device))
        super()._load_from_state_dict(state, prefix, meta, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._flush()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self._flush()  # a row that waits may be a view of a whole log
        return super().__getstate__()


def _hash_rows(
    x: Tensor | None, action_features: Tensor | None, action: Tensor, reward: Tensor
) -> Tensor:
    context = torch.zeros_like(action, dtype=torch.int64)
    if x is not None:
        context += _hash(x, 1)
    if action_features is not None:
        context += _hash(action_features[:, :HASHED_ACTIONS], 2**32)
    context &= CONTEXT_MASK
    row = _mix((action.long() << 32 | context) * GOLDEN + _bits(reward))
    return row & (EMPTY - CONTEXT_MASK) | context


def _hash(values: Tensor, salt: int) -> Tensor:
    """(B, ...) -> (B,) int32: the sum of bits times odd numbers. Zeros add nothing."""
    size, sums = math.prod(values.shape[1:]), []
    for tile in values.split(max(WAITING_NUMBERS // max(size, 1), 1)):
        bits = _bits(tile).flatten(1)
        bits += bits >> 23  # the low bits of a round number are 0, so fold its exponent into them
        bits *= _odd_numbers(size, salt, bits.device)
        sums.append(bits.sum(1, dtype=torch.int32))
    return torch.cat(sums)


@lru_cache(16)
def _odd_numbers(count: int, salt: int, device: torch.device) -> Tensor:
    return (_mix(torch.arange(salt, salt + count, device=device) * GOLDEN) >> 32).int() | 1


def _bits(values: Tensor) -> Tensor:
    return (values.detach().float() + 0.0).view(torch.int32)  # adding 0 turns -0.0 into 0.0


def _mix(keys: Tensor) -> Tensor:
    """Make the high half of an int64 depend on all its bits."""
    return (keys ^ keys >> 32) * GOLDEN


def _binned(bins: Tensor, keys: Tensor) -> Tensor:
    return bins.scatter_reduce(0, (keys >> CONTEXT_BITS) & (SAMPLE - 1), keys, "amin")


def _joined(parts: tuple) -> Any:
    return parts[0] if parts[0] is None or len(parts) == 1 else torch.cat(parts)
