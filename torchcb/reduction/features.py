"""Turn any context into a set of vectors, one for each action."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Spec
from torchcb.oracles.base import require_scorable

#: Regret grows as d sqrt(T), so beyond this no run is long enough to learn from.
MAX_FEATURES = 1024


def count_features(name: str, spec: Spec) -> int:
    """d, the length of the vectors of `action_vectors`."""
    require_scorable(name, spec)
    features = (spec.size + 1) * (spec.action_features or spec.actions or 0)
    if features > MAX_FEATURES:
        raise ValueError(
            f"spec: {name} takes at most {MAX_FEATURES} features in all, got {features} "
            f"for {spec}; use SquareCB or LinUCB"
        )
    return features


def action_vectors(context: Context, spec: Spec) -> Tensor:
    """(B, K, d): all products of (x, 1) with each action's features.

    Without action features an action is one-hot, and so has its own block. Without x, the
    vectors are the action features themselves.
    """
    actions = context.action_features
    if actions is None:
        identity = torch.eye(spec.actions or 0, device=context.device)
        actions = identity.expand(len(context), -1, -1)
    actions = _floats(actions)
    if context.x is None or not spec.size:
        return actions
    x = pad(_floats(context.x).flatten(1), (0, 1), value=1.0)
    return (actions[..., None] * x[:, None, None]).flatten(2)


def _floats(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
