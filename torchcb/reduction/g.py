"""The best action for a parameter, and g(theta), its mean over action sets."""

import numpy as np
import torch
from torch import Tensor, nn

Array = Tensor | np.ndarray


def _first_best(scores: Tensor, mask: Array | None) -> Tensor:
    if not scores.isfinite().all():
        raise ValueError("thetas and action_sets must be finite, got NaN or infinity")
    if mask is not None:
        mask = torch.as_tensor(mask, device=scores.device)
        if not mask.any(1).all():
            raise ValueError("mask must allow an action in every row, got a row with none")
        scores = scores.masked_fill(~mask[..., None], -torch.inf)
    return scores.argmax(1)


def _tensor(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.tensor(array, device="cpu")


def best_action(thetas: Array, action_sets: Array, mask: Array | None = None) -> Tensor:
    """Each round's lowest best allowed index: (B, d), (B, K, d), (B, K) -> (B,)."""
    scores = _tensor(action_sets).double() @ _tensor(thetas).double()[..., None]
    return _first_best(scores, mask)[:, 0]


def best_actions(thetas: Array, action_sets: Array, mask: Array | None = None) -> Tensor:
    """The same for every pair: (N, d), (n, K, d), (n, K) -> (n, N)."""
    return _first_best(_tensor(action_sets).double() @ _tensor(thetas).double().T, mask)


def expected_best_action(
    thetas: Array, action_sets: Array, mask: Array | None = None, weights: Array | None = None
) -> Tensor:
    """g(theta), the weighted mean best action: (N, d), (n, K, d), (n, K), (n,) -> (N, d)."""
    sets = _tensor(action_sets)
    rows = torch.arange(len(sets), device=sets.device)[:, None]
    weights = torch.ones_like(rows[:, 0]) if weights is None else _tensor(weights)
    best = sets[rows, best_actions(thetas, sets, mask)].double()
    mean = torch.einsum("t,tid->id", weights.double() / weights.sum(), best)
    return mean.to(torch.promote_types(_tensor(thetas).dtype, sets.dtype))


class RunningBestAction(nn.Module):
    """g over a stream: `update` adds action sets, `mean` gives g over all so far."""

    thetas: Tensor
    sums: Tensor
    total_weight: Tensor

    def __init__(self, thetas: Array) -> None:
        super().__init__()
        self.register_buffer("thetas", _tensor(thetas).clone())
        self.register_buffer("sums", torch.zeros_like(self.thetas, dtype=torch.float64))
        self.register_buffer("total_weight", self.sums.new_zeros(()))

    def update(
        self, action_sets: Array, mask: Array | None = None, weights: Array | None = None
    ) -> None:
        weight = len(action_sets) if weights is None else float(weights.sum())
        self.sums += weight * expected_best_action(self.thetas, action_sets, mask, weights)
        self.total_weight += weight

    def mean(self) -> Tensor:
        return (self.sums / self.total_weight).to(self.thetas.dtype)
