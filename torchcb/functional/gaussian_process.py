"""Gaussian-process regression with a Matern kernel of variance 1.

For n rows, the `factor` (..., n, n) is the lower Cholesky factor of kernel + noise, and the
`solution` (..., n, 2) is that matrix's inverse times (target, 1). So any prior mean is at hand.
"""

import torch
from torch import Tensor


def matern(a: Tensor, b: Tensor, norms: Tensor | None = None) -> Tensor:
    """The Matern-3/2 kernel (1 + r) exp(-r), r = sqrt(3) |a - b|, for each pair of rows."""
    r = squared_distances(a, b, norms, times=3).sqrt_()
    decay = (-r).exp_()
    return decay.addcmul(decay, r)


def squared_distances(a: Tensor, b: Tensor, norms: Tensor | None = None, times: int = 1) -> Tensor:
    """|a - b|^2: (..., n, d), (..., m, d) -> (..., n, m). `norms` (..., m) stands in for |b|^2."""
    norms = squared_norms(b) if norms is None else norms
    sums = times * squared_norms(a).unsqueeze(-1) + times * norms.unsqueeze(-2)
    return sums.sub_(a @ b.mT, alpha=2 * times).clamp_min_(0)


def squared_norms(points: Tensor) -> Tensor:
    return torch.linalg.vector_norm(points, dim=-1).square()


def posterior(
    queries: Tensor,
    points: Tensor,
    norms: Tensor | None,
    factor: Tensor,
    solution: Tensor,
    prior: float,
    variance: bool,
) -> Tensor:
    """The means at (..., B, d) queries, for a constant prior mean, and then their variances.

        mean = prior + k' (K + noise)^-1 (y - prior),  variance = 1 - k' (K + noise)^-1 k

    Returns (2, ..., B), or (1, ..., B) without the variances.
    """
    cross = matern(queries, points, norms)
    mean = posterior_mean(cross, solution, prior)
    if not variance:
        return mean.unsqueeze(0)
    return torch.stack([mean, (1 - squared_norms(whitened(factor, cross))).clamp_min(0)])


def posterior_mean(cross: Tensor, solution: Tensor, prior: float) -> Tensor:
    """(..., B) means, from the (..., B, n) kernel between the queries and the rows."""
    return prior + (cross @ coefficients(solution, prior).unsqueeze(-1)).squeeze(-1)


def coefficients(solution: Tensor, prior: float) -> Tensor:
    """(..., n) (K + noise)^-1 (y - prior)."""
    of_target, of_one = solution.unbind(-1)
    return of_target.sub(of_one, alpha=prior)


def whitened(factor: Tensor, cross: Tensor) -> Tensor:
    """Each row of `cross` (..., B, n) under the inverse of the factor."""
    return torch.linalg.solve_triangular(factor, cross.mT, upper=False).mT


def slopes(queries: Tensor, points: Tensor, solution: Tensor, prior: float) -> Tensor:
    """(..., B, d) gradients of the mean: the sum of 3 exp(-r) coefficient (point - query)."""
    r = squared_distances(queries, points, times=3).sqrt()
    pulls = (-r).exp() * (3 * coefficients(solution, prior)).unsqueeze(-2)
    return pulls @ points - pulls.sum(-1, keepdim=True) * queries
