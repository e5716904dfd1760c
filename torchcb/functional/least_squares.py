"""Ridge regression of T targets on d features, from the sums of the rows' products.

With V = diag(penalties) + sum x x' and b = sum x y', the solution is V^-1 b, and the root is any
S with S S' = V^-1. The `sums` (..., d, d + T) hold sum x x' beside b.
"""

import torch
from torch import Tensor


def solve(sums: Tensor, penalties: Tensor, jitter: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """The root, the solution and log det(V / penalties), in d^3 steps; NaN if V is singular.

    `sums` (..., d, d + T) is sum x x' beside sum x y', and V is the first plus the `penalties`.
    V's diagonal grows by the fraction `jitter`: a penalty that no column's unit affects.
    """
    gram, moment = sums.tensor_split([sums.shape[-2]], -1)
    diagonal = penalties + jitter * gram.diagonal(dim1=-2, dim2=-1)
    factor, failed = torch.linalg.cholesky_ex(gram + diagonal.diag_embed())
    factor = factor.where(failed[..., None, None] == 0, torch.nan)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    root = torch.linalg.solve_triangular(factor, identity, upper=False).mT
    half = torch.linalg.solve_triangular(factor, moment, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    information = (factor.diagonal(dim1=-2, dim2=-1).square() / penalties).log().sum(-1)
    return root, solution, information


def potter_update(
    root: Tensor, solution: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Learn n rows (..., n, d), (..., n, T) in n d^2 steps, by Potter's square-root update.

    For one row, with the leverage h = x' V^-1 x and the gain g = V^-1 x,

        solution += g (y - x' solution) / (1 + h)
        root     -= g x' root / (1 + h + sqrt(1 + h))

    Returns the (..., d, n) gains, what multiplies them to be taken from the root and added to the
    solution, and the (..., n, 1) leverages.
    """
    whitened, error = x @ root, y - x @ solution
    leverage = whitened @ whitened.mT
    if x.shape[-2] > 1:  # some rotation of the rows has no overlap, so each stands alone
        values, rotation = torch.linalg.eigh(leverage)
        whitened, error, leverage = rotation.mT @ whitened, rotation.mT @ error, values[..., None]
    variance = 1.0 + leverage
    return root @ whitened.mT, whitened / (variance + variance.sqrt()), error / variance, leverage


def leverage(root: Tensor, x: Tensor) -> Tensor:
    """x' V^-1 x: (..., d, d), (..., B, d) -> (..., B)."""
    return (x @ root).square().sum(-1)


def change_basis(sums: Tensor, matrix: Tensor) -> Tensor:
    """The sums, had each x been `matrix` (..., d, d) times what it was."""
    gram, moment = (matrix @ sums).tensor_split([sums.shape[-2]], -1)
    return torch.cat([gram @ matrix.mT, moment], -1)


def log_evidence(gram: Tensor, moment: Tensor, squares: Tensor, penalties: Tensor) -> Tensor:
    """How well each of P penalties explains the rows of M models (MacKay, 1992), up to a constant.

    The last feature is a constant 1, whose weight is free. The others' weights are normal with
    variance sigma^2 / penalty. With the likeliest sigma, and n rows beyond each model's first,

        -2 log evidence = log det(V / penalty) + n log(sum y^2 - b' V^-1 b)

    (..., M, d, d), (..., M, d), (...) the sum of y^2, (P,) -> (..., P).
    """
    count = gram[..., -1:, -1]
    mean = gram[..., :-1, -1] / count.clamp_min(1)
    scatter = gram[..., :-1, :-1] - mean.unsqueeze(-1) * gram[..., -1:, :-1]
    covariance = moment[..., :-1] - mean * moment[..., -1:]
    total = squares - (moment[..., -1:].square() / count.clamp_min(1)).sum((-2, -1))
    values, vectors = torch.linalg.eigh(scatter)
    energy = (covariance.unsqueeze(-2) @ vectors).square().flatten(-3).unsqueeze(-1)
    values = values.clamp_min(0).flatten(-2).unsqueeze(-1)
    residual = total.unsqueeze(-1) - (energy / (values + penalties)).sum(-2)
    residual = residual.maximum(1e-12 * squares.unsqueeze(-1)).clamp_min(1e-300)
    rows = (count - 1).clamp_min(0).sum(-2)
    return -((values / penalties).log1p().sum(-2) + rows * residual.log()) / 2
