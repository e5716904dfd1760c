"""Off-policy estimators: pure functions from (n,) float64 tensors to a policy's mean reward.

weight     w, the target's probability of the logged action over its propensity
reward     r, the logged reward
residual   e, the reward less a model's prediction for the logged action
direct     v, the mean of the model's predictions under the target
"""

import torch
from torch import Tensor


def ips(weight: Tensor, reward: Tensor) -> Tensor:
    """Inverse propensity scoring: mean(w r)."""
    return weight.dot(reward) / len(weight)


def snips(weight: Tensor, reward: Tensor) -> Tensor:
    """Self-normalised inverse propensity scoring: sum(w r) / sum(w)."""
    return weight.dot(reward) / weight.sum()


def doubly_robust(weight: Tensor, residual: Tensor, direct: Tensor) -> Tensor:
    """mean(v + w e): the direct method, corrected by its weighted errors."""
    return direct.mean() + ips(weight, residual)


def self_normalised_dr(weight: Tensor, residual: Tensor, direct: Tensor) -> Tensor:
    """mean(v) + sum(w e) / sum(w)."""
    return direct.mean() + snips(weight, residual)


def switch_dr(weight: Tensor, residual: Tensor, direct: Tensor, threshold: float) -> Tensor:
    """Doubly robust, with no correction where w is above `threshold`. It is biased."""
    return doubly_robust(weight.where(weight <= threshold, 0), residual, direct)


def shrinkage_dr(weight: Tensor, residual: Tensor, direct: Tensor, shrinkage: float) -> Tensor:
    """Doubly robust, with s w / (w^2 + s) for w, where s is `shrinkage`. It is biased."""
    return doubly_robust(shrinkage * weight / (weight.square() + shrinkage), residual, direct)


def cressie_read(weight: Tensor, reward: Tensor) -> Tensor:
    """The mean of w r, once the rows are reweighted as little as it takes for w to average 1.

    The change is measured by the chi-squared divergence, and one unseen row may take part. If
    mean(w) < 1 its weight is infinite and it earns mean(r), which gives
    mean(w r) + (1 - mean(w)) mean(r). Otherwise its weight is 0, which gives the regression of
    w r on w over the n + 1 rows, read off at w = 1.
    """
    if weight.mean() < 1:
        return ips(weight, reward) + (1 - weight.mean()) * reward.mean()
    return regress_at_one(weight, weight * reward)[0]


def regress_at_one(weight: Tensor, term: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Regress `term` on w, over the n rows and one more at which both are 0.

    Returns the fit at w = 1, the residual variance, and (1 - mean(w))^2 / var(w).
    """
    rows = len(weight) + 1
    mean_w, mean_t = weight.sum() / rows, term.sum() / rows
    w, t = weight - mean_w, term - mean_t
    var_w, var_t = (w.dot(w) + mean_w**2) / rows, (t.dot(t) + mean_t**2) / rows
    slope = (w.dot(t) + mean_w * mean_t) / rows / var_w
    unexplained = torch.clamp_min(var_t - slope**2 * var_w, 0)
    return mean_t + slope * (1 - mean_w), unexplained, (1 - mean_w) ** 2 / var_w


def effective_sample_size(weight: Tensor) -> Tensor:
    """sum(w)^2 / sum(w^2): about how many rows of the target's own would say as much."""
    return weight.sum().square() / weight.dot(weight)
