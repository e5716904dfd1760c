"""Rows that hold x beside an action's features, for models that score one action at a time."""

import torch
from torch import Tensor

from torchcb.core import Context, pick
from torchcb.oracles.scales import Standardize

#: The most numbers that a model holds at once for a tile of rows. Small tiles stay in the cache.
TILE = 2**20


def parts(context: Context, action: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """x (B, d), and the features of each action (B, K, d') or of one (B, 1, d'), in float64."""
    x = context.round.new_empty(len(context), 0) if context.x is None else context.x.flatten(1)
    x = x.detach().double()
    if (features := context.action_features) is None:
        return x, None
    if action is not None:
        features = pick(features, action).unsqueeze(1)
    return x, features.detach().double()


def pair(x: Tensor, features: Tensor | None) -> Tensor:
    """(B, d), (B, K, d') -> (B, K, d + d'). Without features, x as it is."""
    if features is None:
        return x
    return torch.cat([x.unsqueeze(1).expand(-1, features.shape[1], -1), features], 2)


def in_tiles(context: Context, width: int) -> list[Context]:
    """The context in parts, for a model that holds `width` numbers for each row that it scores."""
    features = context.action_features
    return context.split(TILE // (width * (1 if features is None else max(1, features.shape[1]))))


def slices(rows: int, width: int) -> list[slice]:
    """At least one slice, together covering these rows, for `width` numbers a row."""
    size = max(1, TILE // width)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def joined(tiles: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a single tile."""
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim)


def z_scores(scale: Standardize, rows: Tensor, columns: slice) -> Tensor:
    """`scale(rows)`, for rows that have only these of its columns."""
    if columns == slice(None):
        return scale(rows)
    scores = (rows - scale.mean[columns]).mul_(scale.gain[columns])
    return scores.clamp_(-scale.LIMIT, scale.LIMIT)
