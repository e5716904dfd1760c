"""Bayesian linear regression with a posterior that keeps one variance for each weight."""

import math

import torch
from torch import Tensor


def kalman_step(
    mean: Tensor, variance: Tensor, features: Tensor, residual: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The exact marginals of d independent Gaussian weights, after B rows (..., B, d) at once.

    S = X V X' + diag(noise),  mean + V X' S^-1 residual,  V - diag(V X' S^-1 X V)
    """
    spread = features * variance.unsqueeze(-2)
    factor = torch.linalg.cholesky_ex(spread @ features.mT + noise.diag_embed()).L
    both = torch.cat([spread, residual.unsqueeze(-1)], -1)
    whitened = torch.linalg.solve_triangular(factor, both, upper=False)
    gains, innovation = whitened[..., :-1], whitened[..., -1:]
    return mean + (gains * innovation).sum(-2), variance - gains.square().sum(-2)


def moderated_sigmoid(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """About the mean of sigmoid(z) for a Gaussian z (MacKay, 1992), and its slope in z's mean.

    p = sigmoid(kappa mean),  slope = kappa p (1 - p),  kappa = 1 / sqrt(1 + pi variance / 8)
    """
    kappa = (1 + math.pi / 8 * variance).rsqrt()
    p = (kappa * mean).sigmoid()
    return p, kappa * p * (1 - p)


def evidence_variance(squares: Tensor, determined: Tensor, guess: Tensor, weight: float) -> Tensor:
    """MacKay's prior variance for a group of weights, drawn towards a guess.

    It is the sum of their squared means over the number that the data has determined, which is
    the sum of 1 - posterior variance / prior variance. The guess counts as `weight` such weights.
    """
    return (squares + weight * guess) / (determined + weight)
