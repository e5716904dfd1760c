"""The best action for a parameter theta, and g(theta), its mean over action sets.

All functions here break ties in one way: the lowest allowed index wins. Whatever the inputs' dtype,
the choice is that of float64 arithmetic, and scores that differ only by its rounding are tied.
"""

import functools
import importlib.util
import math
import os
import shutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchcb.core import Float64
from torchcb.core.checks import as_tensor, check_finite, check_rows, check_shape
from torchcb.core.memory import check_memory
from torchcb.reduction import ties
from torchcb.reduction.ties import NotFiniteError, tile_size, tiles

Array = Tensor | np.ndarray

_BAG = 128  # terms in one float32 sum; the sums are then added in float64


def best_action(thetas: Array, action_sets: Array, mask: Array | None = None) -> Tensor:
    """argmax_k <action_sets[b, k], thetas[b]>: (B, d), (B, K, d), (B, K) bool -> (B,)."""
    thetas, sets, mask = _checked(thetas, action_sets, mask)
    size, actions, features = sets.shape
    check_shape("thetas", thetas, (size, features))
    index = sets.new_empty(size, dtype=torch.long)
    rows = tile_size(sets) // (actions * features)
    try:
        for some_thetas, tile, allowed, out in tiles(rows, thetas, sets, mask, index):
            out.copy_(ties.settle(some_thetas[:, None], tile, allowed)[:, 0])
    except NotFiniteError:
        _refuse_not_finite(thetas, sets, mask)
    return index


def best_actions(thetas: Array, action_sets: Array, mask: Array | None = None) -> Tensor:
    """argmax_k <action_sets[t, k], thetas[i]>: (N, d), (n, K, d), (n, K) bool -> (n, N)."""
    thetas, sets, mask = _checked(thetas, action_sets, mask)
    size, count = sets.shape[0], thetas.shape[0]
    check_memory("thetas", f"the best of {size:,} sets under {count:,} thetas", 8 * size * count)
    index = sets.new_empty(size, count, dtype=torch.long)
    for rows, columns, _, block in _searched_blocks(thetas, sets, mask):
        index[rows, columns] = block
    return index


def expected_best_action(
    thetas: Array, action_sets: Array, mask: Array | None = None, weights: Array | None = None
) -> Tensor:
    """g(theta) = sum_t w_t a(A_t, theta) / sum_t w_t, where a(A, theta) is A's best action.

    (N, d), (n, K, d), (n, K) bool, (n,) -> (N, d). The result is float32 for action sets of float32
    or narrower floats, and otherwise float64. It carries no gradient.
    """
    thetas, sets, mask = _checked(thetas, action_sets, mask)
    if sets.shape[0] == 0:
        raise ValueError("action_sets: expected at least one set, got none")
    weights, total = _checked_weights(weights, sets)
    if total == 0:
        raise ValueError("weights: expected a positive sum, got all zeros")
    return _mean_best(thetas, sets, mask, weights, total, sets.dtype)


class RunningBestAction(Float64):
    """g over a stream of action sets, in O(N d) memory, for fixed `thetas` (N, d)."""

    thetas: Tensor
    sums: Tensor
    total_weight: float

    def __init__(self, thetas: Array) -> None:
        super().__init__()
        thetas = _floats("thetas", thetas, _device(thetas))
        check_shape("thetas", thetas, ("N", "d"))
        check_finite("thetas", thetas)
        self.register_resizable("thetas", thetas.clone())
        self.register_resizable("sums", thetas.new_zeros(thetas.shape, dtype=torch.float64))
        self.register_number("total_weight", 0.0)

    def update(
        self, action_sets: Array, mask: Array | None = None, weights: Array | None = None
    ) -> None:
        """Add (n, K, d) action sets. n and K may change from call to call."""
        sets = as_tensor("action_sets", action_sets, self.sums.device)
        check_shape("action_sets", sets, ("n", "K", self.sums.shape[1]))
        thetas, sets, mask = _checked(self.thetas, sets, mask)
        weights, total = _checked_weights(weights, sets)
        if total > 0:
            mean = _mean_best(thetas, sets, mask, weights, total, torch.float64)
            self.sums.add_(mean, alpha=total)
            self.total_weight += total

    def mean(self) -> Tensor:
        """g over everything added so far: (N, d), in the dtype of `thetas`."""
        if self.total_weight == 0:
            raise ValueError("mean: expected an earlier update of positive weight, got none")
        return (self.sums / self.total_weight).to(self.thetas.dtype)


def _mean_best(
    thetas: Tensor,
    sets: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    total: float,
    dtype: torch.dtype,
) -> Tensor:
    """g, where `total` is the sum of the weights."""
    sums = thetas.new_zeros(thetas.shape, dtype=torch.float64)
    add_chosen = kernels.add_chosen if (kernels := _kernels(thetas, sets)) else _add_chosen
    for rows, columns, block, index in _searched_blocks(thetas, sets, mask):
        add_chosen(sums[columns], block, index, None if weights is None else weights[rows] / total)
    return torch.div(sums, total if weights is None else 1, out=torch.empty_like(sums, dtype=dtype))


def _searched_blocks(
    thetas: Tensor, sets: Tensor, mask: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Blocks of bounded size: which sets, which thetas, the sets, and their best indices."""
    size, actions, features = sets.shape
    tile = tile_size(sets)
    widest = max(512, tile // max(size, 64))
    width = max(1, min(thetas.shape[0], widest, 4 * tile // max(actions, features)))
    height = max(1, min(tile // width, 4 * tile // (actions * features)))
    kernels = _kernels(thetas, sets)
    lowest = []  # checked at the end, so that the GPU never waits for the host
    try:
        for i, (block, allowed) in enumerate(tiles(height, sets, mask)):
            for j, (some_thetas,) in enumerate(tiles(width, thetas)):
                rows = slice(i * height, (i + 1) * height)
                columns = slice(j * width, (j + 1) * width)
                index = (kernels or ties).search(some_thetas, block, allowed)
                yield rows, columns, block, index
                if kernels:
                    lowest.append(index.min())
    except NotFiniteError:
        _refuse_not_finite(thetas, sets, mask)
    if any(int(value) < 0 for value in lowest):
        _refuse_not_finite(thetas, sets, mask)


def _add_chosen(sums: Tensor, sets: Tensor, index: Tensor, weights: Tensor | None) -> None:
    """sums[i] += sum_t weights[t] sets[t, index[t, i]]: (N, d), (n, K, d), (n, N), (n,)."""
    size, actions, features = sets.shape
    table = sets.reshape(-1, features)
    starts = torch.arange(0, size * actions, actions, dtype=index.dtype, device=sets.device)
    index += starts[:, None]
    if sets.is_cpu and sets.dtype == torch.float32 and min(index.shape) >= 16:
        for rows, shares in tiles(_BAG, index, weights):
            bags = rows.T.contiguous()
            shares = None if shares is None else shares.float().expand_as(bags).contiguous()
            sums += embedding_bag(bags, table, mode="sum", per_sample_weights=shares)
        return
    for rows, shares in tiles(tile_size(sets) // sums.numel(), index, weights):
        if sets.is_cpu:
            chosen = table.index_select(0, rows.view(-1)).view(-1, *sums.shape)
        else:  # on CUDA, index_select is slow for short rows
            stacked = table.expand(len(rows), -1, -1)
            chosen = stacked.gather(1, rows.long()[..., None].expand(-1, -1, features))
        sums += (chosen if shares is None else chosen * shares[:, None, None]).sum(0)


def _kernels(thetas: Tensor, sets: Tensor) -> ModuleType | None:
    """The Triton kernels, if they serve this input. A program of theirs takes actions in turn."""
    size, actions, features = sets.shape
    if not sets.is_cuda or features > 128 or actions > 4096:
        return None
    too_serial = actions > max(512, size * thetas.shape[0] // 512)
    return None if too_serial else _load_kernels(sets.device)


@functools.cache
def _load_kernels(device: torch.device) -> ModuleType | None:
    is_hopper = torch.version.cuda and torch.cuda.get_device_capability(device)[0] == 9
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if is_hopper and has_compiler and importlib.util.find_spec("triton"):
        return importlib.import_module("torchcb.reduction.kernels")
    return None


def _checked(thetas: Any, action_sets: Any, mask: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inputs as tensors on one device. The search finds NaN, which saves a pass over them."""
    device = _device(action_sets, thetas)
    thetas, sets = _floats("thetas", thetas, device), _floats("action_sets", action_sets, device)
    if sets.ndim != 3 or 0 in sets.shape[1:]:
        raise ValueError(
            f"action_sets: expected shape (n, K, d) with K, d >= 1, got {tuple(sets.shape)}"
        )
    check_shape("thetas", thetas, ("N", sets.shape[2]))
    if mask is not None:
        mask = as_tensor("mask", mask, device)
        if mask.dtype != torch.bool:
            raise ValueError(f"mask: expected booleans, got {mask.dtype}")
        check_shape("mask", mask, sets.shape[:2])
        check_rows("mask", mask, mask.any(1), "at least one allowed action")
    return thetas, sets, mask


def _checked_weights(weights: Any, sets: Tensor) -> tuple[Tensor | None, float]:
    """The weights in float64, and their sum."""
    if weights is None:
        return None, sets.shape[0]
    weights = as_tensor("weights", weights, sets.device).double()
    check_shape("weights", weights, sets.shape[:1])
    check_rows("weights", weights, weights >= 0, "numbers of at least 0")
    total = float(weights.sum())
    if total == math.inf:
        raise ValueError("weights: expected a finite sum, got inf")
    return weights, total


def _refuse_not_finite(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> NoReturn:
    check_finite("thetas", thetas)
    check_finite("action_sets", sets if mask is None else sets.where(mask[..., None], 0))
    raise ValueError("thetas, action_sets: expected scores that fit float64, got an overflow")


def _device(*arrays: Any) -> torch.device:
    """The device of the first tensor, or the CPU."""
    devices = [array.device for array in arrays if isinstance(array, Tensor)]
    return devices[0] if devices else torch.device("cpu")


def _floats(name: str, array: Any, device: torch.device) -> Tensor:
    tensor = as_tensor(name, array, device)
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.double()
