"""The best action for a parameter theta, and its mean over action sets, with no input checks."""

import torch
from torch import Tensor


def rounding(features: int, dtype: torch.dtype) -> float:
    """A bound on the rounding error in <a, theta> - <b, theta>, per unit of sum_j |a_j theta_j|."""
    return (features + 4) * torch.finfo(dtype).eps


def first_best(thetas: Tensor, sets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The lowest allowed k with <a_k, theta> >= max_a <a, theta> - slack, all in float64.

        slack = rounding * sum_j |theta_j| max_a |a_j|,  over the allowed actions

    (..., N, d), (..., K, d), (..., K) -> (..., N) indices, and (..., N) slacks. A slack is not
    finite where an input is not.
    """
    actions, features = sets.shape[-2:]
    sets, columns = sets if mask is None else sets.where(mask[..., None], 0), thetas.double().mT
    magnitude = sets.abs().amax(-2, keepdim=True).double() @ columns.abs()
    slack, scores = rounding(features, torch.float64) * magnitude, sets.double() @ columns
    scores = scores if mask is None else scores.where(mask[..., None], -torch.inf)
    tied = scores >= scores.amax(-2, keepdim=True) - slack
    countdown = torch.arange(actions, 0, -1, dtype=torch.int32, device=sets.device)
    return actions - (tied * countdown[:, None]).amax(-2).long(), slack.squeeze(-2)


def mean_best(thetas: Tensor, sets: Tensor, mask: Tensor | None, weights: Tensor) -> Tensor:
    """g(theta) = sum_t w_t a(A_t, theta) / sum_t w_t, where a(A, theta) is A's `first_best`.

    (N, d), (n, K, d), (n, K), (n,) -> (N, d).
    """
    index, _ = first_best(thetas, sets, mask)
    chosen = sets.gather(-2, index[..., None].expand(*index.shape, sets.shape[-1]))
    return (weights @ chosen.double().flatten(-2)).unflatten(-1, thetas.shape) / weights.sum()
