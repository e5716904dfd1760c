"""Triton kernels for g on Hopper GPUs. The scores stay in registers.

They follow `ties`: tensor cores screen, and close calls are settled by the rule of `first_best`.
Callers pass blocks of under 2^31 entries, which are made contiguous, so offsets fit in int32.
"""

# Triton reads annotations as its own types, so the kernels' run-time arguments carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchcb.functional.best_action import rounding

_TILE = 64  # sets, and thetas, that one program screens
_SWEEP = 256  # thetas that one program settles
_CHUNK = 128  # sets that one program sums


def search(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> Tensor:
    """`ties.search`, without waiting for the GPU: a score that is not finite gives index -1."""
    size, actions, features = sets.shape
    count, width = thetas.shape[0], _padded(features, 16)
    if mask is not None:
        sets, mask = sets.where(mask[..., None], 0), mask.contiguous()
    thetas, sets = thetas.contiguous(), sets.contiguous()
    reach = torch.linalg.vector_norm(sets, math.inf, dim=1)  # max_a |a_j|
    index = sets.new_empty(size, count, dtype=torch.int32)
    inputs = thetas, sets, mask, reach, index, size, count, actions, features
    # Three TF32 products lose 10 eps a score, and tensor cores truncate each partial sum.
    unclear = 2 * rounding(width + 8, torch.float32)
    tied = rounding(features, torch.float64)
    with torch.cuda.device(sets.device):
        programs = math.ceil(size / _TILE) * math.ceil(count / _TILE)
        _screen[(programs,)](*inputs, unclear, width, _TILE, num_stages=3)
        programs = size * math.ceil(count / _SWEEP)
        _settle[(programs,)](*inputs, tied, width, 512 // width, _SWEEP, num_warps=1)
    return index


def add_chosen(sums: Tensor, sets: Tensor, index: Tensor, weights: Tensor | None) -> None:
    """sums[i] += sum_t weights[t] sets[t, index[t, i]]: (N, d), (n, K, d), (n, N), (n,)."""
    size, actions, features = sets.shape
    count, width = index.shape[1], _padded(features, 2)
    chunks, thetas = math.ceil(size / _CHUNK), 256 // width
    parts = sums.new_empty(chunks, count, features)
    inputs = sets.contiguous(), index, weights, parts, size, count, actions, features
    with torch.cuda.device(sets.device):
        _sum_chunks[(chunks * math.ceil(count / thetas),)](*inputs, width, _CHUNK, 16, thetas)
    sums += parts.sum(0)


def _padded(features: int, least: int) -> int:
    return max(least, 1 << (features - 1).bit_length())


_kernel = triton.jit(do_not_specialize=["size", "count", "actions"])


@_kernel
def _screen(
    thetas, sets, mask, reach, index, size, count, actions,
    FEATURES: tl.constexpr, UNCLEAR: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """index[t, i] = the best action if it leads by more than rounding can explain, else -1."""
    across = tl.cdiv(count, TILE)
    t = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    i = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    j = tl.arange(0, WIDTH)
    theta = tl.load(thetas + i * FEATURES + j[:, None], (j[:, None] < FEATURES) & (i < count), 0)
    theta = theta.to(tl.float32)

    best = tl.full((TILE, TILE), -float("inf"), tl.float32)
    second = best
    winner = tl.zeros((TILE, TILE), tl.int32)
    inside = (t < size) & (j[None, :] < FEATURES)
    for k in range(actions):
        action = tl.load(sets + (t * actions + k) * FEATURES + j[None, :], inside, 0)
        score = tl.dot(action.to(tl.float32), theta, input_precision="tf32x3")
        if mask is not None:
            score = tl.where(tl.load(mask + t * actions + k, t < size, 0), score, -float("inf"))
        winner = tl.where(score > best, k, winner)
        second = tl.maximum(second, tl.minimum(best, score))
        best = tl.maximum(best, score)

    extent = tl.load(reach + t * FEATURES + j[None, :], inside, 0).to(tl.float32)
    underflow = 1e-15
    magnitude = tl.dot(extent + underflow, tl.abs(theta) + underflow, input_precision="tf32")
    clear = (best - second > UNCLEAR * magnitude) & (magnitude < 1e37)
    tl.store(index + t * count + i, tl.where(clear, winner, -1), (t < size) & (i < count))


@triton.jit
def _exact_scores(theta, sets, mask, t, k, j, actions, FEATURES: tl.constexpr):
    """The float64 scores of actions k of set t; -inf where not allowed."""
    allowed = k < actions
    entries = sets + (t * actions + k[:, None]) * FEATURES + j[None, :]
    tile = tl.load(entries, allowed[:, None] & (j[None, :] < FEATURES), 0).to(tl.float64)
    if mask is not None:
        allowed &= tl.load(mask + t * actions + k, allowed, 0)
    return tl.where(allowed, tl.sum(tile * theta[None, :], 1), -float("inf"))


@_kernel
def _settle(
    thetas, sets, mask, reach, index, size, count, actions, FEATURES: tl.constexpr,
    TIED: tl.constexpr, WIDTH: tl.constexpr, ACTIONS: tl.constexpr, THETAS: tl.constexpr,
):  # fmt: skip
    """Replace each -1 in index by the choice of `first_best`, if the scores are finite."""
    t = tl.program_id(0) % size
    columns = tl.program_id(0) // size * THETAS + tl.arange(0, THETAS)
    pending = tl.where(tl.load(index + t * count + columns, columns < count, 0) < 0, columns, count)
    j, ks = tl.arange(0, WIDTH), tl.arange(0, ACTIONS)
    i = tl.min(pending)
    while i < count:
        theta = tl.load(thetas + i * FEATURES + j, j < FEATURES, 0).to(tl.float64)
        magnitude = tl.sum(tl.load(reach + t * FEATURES + j, j < FEATURES, 0) * tl.abs(theta))
        best = tl.full((ACTIONS,), -float("inf"), tl.float64)
        for start in range(0, actions, ACTIONS):
            score = _exact_scores(theta, sets, mask, t, start + ks, j, actions, FEATURES)
            best = tl.maximum(best, score)
        floor = tl.max(best) - TIED * magnitude
        first = tl.zeros((ACTIONS,), tl.int32) + actions - 1
        for start in range(0, actions, ACTIONS):
            score = _exact_scores(theta, sets, mask, t, start + ks, j, actions, FEATURES)
            first = tl.where(score >= floor, tl.minimum(first, start + ks), first)
        tl.store(index + t * count + i, tl.min(first), magnitude < float("inf"))
        i = tl.min(tl.where(pending > i, pending, count))


@_kernel
def _sum_chunks(
    sets, index, weights, parts, size, count, actions, FEATURES: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, SETS: tl.constexpr, THETAS: tl.constexpr,
):  # fmt: skip
    """parts[c, i] = the sum of weights[t] sets[t, index[t, i]] over the sets t of chunk c."""
    across = tl.cdiv(count, THETAS)
    chunk = tl.program_id(0) // across
    i = tl.program_id(0) % across * THETAS + tl.arange(0, THETAS)[None, :, None]
    j = tl.arange(0, WIDTH)[None, None, :]
    total = tl.zeros((SETS, THETAS, WIDTH), sets.dtype.element_ty)
    for start in range(0, CHUNK, SETS):
        t = chunk * CHUNK + start + tl.arange(0, SETS)[:, None, None]
        inside = (t < size) & (i < count)
        k = tl.maximum(tl.load(index + t * count + i, inside, 0), 0)
        chosen = tl.load(sets + (t * actions + k) * FEATURES + j, inside & (j < FEATURES), 0)
        if weights is not None:
            chosen *= tl.load(weights + t, t < size, 0).to(chosen.dtype)
        total += chosen
    entries = parts + (chunk * count + i) * FEATURES + j
    tl.store(entries, tl.sum(total, 0, keep_dims=True), (i < count) & (j < FEATURES))
