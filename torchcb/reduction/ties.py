"""A fast search that gives the answers of `first_best` for many parameters at once.

Two matrix products of the same numbers can round differently, so a plain argmax would break a tie
one way for an agent and another way for g. `first_best` is therefore the only judge of close
calls. `search` scores in float32 and keeps a winner only if rounding cannot explain its lead.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchcb.functional.best_action import first_best, rounding

_CPU_TILE = 2**19  # scores at once: they stay in cache
_GPU_TILE = 2**24
_MAX_ACTIONS = 2**23  # float32 counts exactly up to twice this
_SMALLEST_NORM = 1e-12  # below this a float32 norm may have underflowed
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


class NotFiniteError(ArithmeticError):
    """A score is NaN or infinite. The caller, who has the whole input, can say where."""


def tile_size(sets: Tensor) -> int:
    return _CPU_TILE if sets.is_cpu else _GPU_TILE


def tiles(rows: int, first: Tensor, *others: Tensor | None) -> Iterable[tuple[Any, ...]]:
    """Views of the tensors, `rows` rows at a time but at least one. None stays None."""
    rows, size = max(1, rows), first.shape[0]
    if size <= rows:  # on small inputs, slicing would cost as much as the arithmetic
        return [(first, *others)] if size else []
    missing = [None] * math.ceil(size / rows)
    parts = [missing if part is None else part.split(rows) for part in (first, *others)]
    return zip(*parts, strict=True)


def settle(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> Tensor:
    """`first_best`, if the scores are finite: (N, d) or (n, N, d), (n, K, d) -> (n, N)."""
    index, slack = first_best(thetas, sets, mask)
    if not math.isfinite(slack.max()):
        raise NotFiniteError
    return index


def search(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> Tensor:
    """`first_best` in tiles, as int32: (N, d), (n, K, d), (n, K) -> (n, N)."""
    actions = sets.shape[1]
    if not 1 < actions <= _MAX_ACTIONS or _float32_is_degraded(sets):
        return _first_best_in_tiles(thetas, sets, mask)
    codes = _screen(thetas.float(), sets.float(), mask)
    codes = codes.view(torch.int32).copy_(codes)  # converted in place
    lowest, highest = map(int, codes.aminmax())
    if lowest < actions:  # a NaN or an overflow left some set with no leader
        return _first_best_in_tiles(thetas, sets, mask)
    index = codes.sub_(actions)
    if highest >= 2 * actions:
        rows = (index.amax(1) >= actions).nonzero()[:, 0]
        columns = (index[rows].amax(0) >= actions).nonzero()[:, 0]
        allowed = None if mask is None else mask[rows]
        index[rows[:, None], columns] = _first_best_in_tiles(thetas[columns], sets[rows], allowed)
    return index


def _first_best_in_tiles(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> Tensor:
    index = sets.new_empty(len(sets), len(thetas), dtype=torch.int32)
    rows = tile_size(sets) // (2 * len(thetas) * sets.shape[1])
    for tile, allowed, out in tiles(rows, sets, mask, index):
        out.copy_(settle(thetas, tile, allowed))
    return index


def _screen(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> Tensor:
    """The sum of K + k over the actions k that float32 cannot tell from the best: (n, N).

    A sum from K to 2 K - 1 names the one clear winner.
    """
    size, actions, features = sets.shape
    count = thetas.shape[0]
    theta_norms = torch.linalg.vector_norm(thetas, dim=1).clamp_(min=_SMALLEST_NORM)
    if count > 2 * features:
        set_norms = torch.linalg.vector_norm(sets, dim=2).amax(1, keepdim=True)
    else:  # a looser bound, but here the tight one would cost more than the scores
        set_norms = torch.linalg.vector_norm(sets.flatten(1), dim=1, keepdim=True)
    set_norms.clamp_(min=_SMALLEST_NORM)
    penalty = None if mask is None else mask.float().log_()  # 0 or -inf

    labels = torch.arange(actions, 2 * actions, dtype=torch.float32, device=sets.device)
    codes = sets.new_empty(size, count)
    rows = tile_size(sets) // (count * actions)
    for tile, norms, padding, out in tiles(rows, sets, set_norms, penalty, codes):
        scores = _scores(thetas, tile)
        if padding is not None:
            scores += padding.T[..., None]
        floor = scores.amax(0).addcmul_(norms, theta_norms, value=-rounding(features, sets.dtype))
        torch.mv(scores.ge_(floor).view(actions, -1).T, labels, out=out.view(-1))
        del scores, floor  # so that the next tile reuses their place in the cache
    return codes


def _scores(thetas: Tensor, sets: Tensor) -> Tensor:
    """(N, d), (n, K, d) -> (K, n, N), laid out so that a pass over the actions is vectorised."""
    size, actions, features = sets.shape
    count = thetas.shape[0]
    if count < 32 and size * count < actions:
        return (thetas @ sets.mT).permute(2, 0, 1)
    if count > features:
        return _products(sets.transpose(0, 1), thetas)
    # The scores are smaller than the sets, so transpose them instead.
    if count < 8 and actions <= 32:
        return torch.bmm(thetas.expand(actions, -1, -1), sets.permute(1, 2, 0)).mT.contiguous()
    return _products(sets, thetas).transpose(0, 1).contiguous()


def _products(vectors: Tensor, thetas: Tensor) -> Tensor:
    """(a, b, d), (N, d) -> (a, b, N)."""
    rows = vectors.flatten(0, 1)
    if _ONEDNN_LINEAR and rows.is_cpu and rows.numel() * thetas.shape[0] >= 2**20:
        scores = _ONEDNN_LINEAR(rows, thetas, None, "none", [], "")  # twice MKL's rate on AMD
    else:
        scores = linear(rows, thetas)
    return scores.view(*vectors.shape[:2], -1)


def _float32_is_degraded(sets: Tensor) -> bool:
    """Whether autocast or a global setting may let float32 products use fewer bits."""
    if not (sets.is_cpu or sets.is_cuda):
        return True
    kind, backend = ("cpu", torch.backends.mkldnn) if sets.is_cpu else ("cuda", torch.backends.cuda)
    return torch.is_autocast_enabled(kind) or backend.matmul.fp32_precision not in ("none", "ieee")
