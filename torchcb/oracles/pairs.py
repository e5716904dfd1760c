"""Rows that hold x beside an action's features, for models that score one action at a time."""

import torch
from torch import Tensor

from torchcb.core import Context, pick


def parts(
    context: Context, action: Tensor | None = None, copy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """x (B, d), and the features of each action (B, K, d') or of one (B, 1, d'), in float64."""
    x = context.round.new_empty(len(context), 0) if context.x is None else context.x.flatten(1)
    x = _constant(x, copy)
    if (features := context.action_features) is None:
        return x, None
    if action is not None:
        features = pick(features, action).unsqueeze(1)
    return x, _constant(features, copy)


def pair(x: Tensor, features: Tensor | None) -> Tensor:
    """(B, d), (B, K, d') -> (B, K, d + d'). Without features, x as it is."""
    if features is None:
        return x
    return torch.cat([x.unsqueeze(1).expand(-1, features.shape[1], -1), features], 2)


def _constant(values: Tensor, copy: bool) -> Tensor:
    return (values.detach() if values.requires_grad else values).to(torch.float64, copy=copy)
