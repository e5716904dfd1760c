"""Weighing predictors by their errors."""

from torch import Tensor


def stacking_weights(
    candidates: Tensor, products: Tensor, rows: float, log_prior: Tensor
) -> Tensor:
    """The posterior mean of N candidate mixes of M predictors: (N, M), (..., M, M) -> (..., M).

    With C the mean `products` of the predictors' errors, a mix w has the loss w' C w. Its Gaussian
    likelihood takes the least of those losses as the variance, so no unit matters:

        log posterior(w) = log prior(w) - (rows / 2) loss(w) / least loss
    """
    losses = ((candidates @ products) * candidates).sum(-1)
    relative = (losses / losses.amin(-1, keepdim=True).clamp_min(1e-300)).clamp(0, 1e6)
    return (log_prior - rows / 2 * relative).softmax(-1) @ candidates
