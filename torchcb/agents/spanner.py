"""SpannerIGW: inverse gap weighting whose cost in regret depends on d, and not on K."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_number
from torchcb.core.memory import slices
from torchcb.core.records import take
from torchcb.functional.weighting import adaptive_gamma, gaps, greedy
from torchcb.oracles import Oracle

#: No coefficient in a spanner is larger than this.
SLACK = 2.0
#: A direction counts as absent where less than this fraction of its column is left.
NEGLIGIBLE = 1e-12


def spanner_coefficients(points: Tensor) -> Tensor:
    """(B, K, d) points -> (B, d, K) their coefficients in a barycentric spanner of each row.

    A spanner is at most d of the points, of which every other is a combination with coefficients
    in [-2, 2]. The point in slot j has the coefficients e_j, and a slot that is not needed has
    none. As in Awerbuch and Kleinberg (2008), the slots start as the axes, each in turn takes the
    point with its largest coefficient, and swaps go on while one can double the volume.
    """
    table = points.mT.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    table /= table.abs().amax(2, keepdim=True).clamp_min_(torch.finfo(torch.float64).tiny)
    rows = torch.arange(len(table), device=table.device)

    def swap(slot: Tensor, point: Tensor, wanted: Tensor) -> None:
        """One step of Gauss-Jordan elimination, in the rows where it is wanted."""
        column, line = table[rows, :, point], table[rows, slot]
        unit = torch.zeros_like(column).scatter_(1, slot[:, None], 1)
        step = ((column - unit) / line[rows, point, None]).where(wanted[:, None], 0)
        table.addcmul_(step[:, :, None], line[:, None], value=-1)
        table[rows, slot] = line / line[rows, point].where(wanted, 1)[:, None]
        table[rows, :, point] = unit.where(wanted[:, None], column)

    axis = 0
    while axis < table.shape[1]:
        size, point = table[:, axis].abs().max(1)
        if (present := size > NEGLIGIBLE).any():
            swap(torch.full_like(rows, axis), point, present)
            table[:, axis] *= present[:, None]
            axis += 1
        else:  # K points fill at most K slots, so a long run of axes may be absent
            left = table[:, axis:].abs().amax((0, 2)) > NEGLIGIBLE
            absent = int((left.cumsum(0) == 0).sum())
            table[:, axis : axis + absent] = 0
            axis += absent
    while True:
        size, slot = torch.maximum(table.amax(2), -table.amin(2)).max(1)
        if not (size > SLACK).any():
            return table
        swap(slot, table[rows, slot].abs().argmax(1), size > SLACK)


def spanner_weighting(
    scores: Tensor, features: Tensor, gamma: float, mask: Tensor | None = None
) -> Tensor:
    """(B, K) scores and (B, K, d) features -> (B, K) probabilities, on about d + 1 actions a row.

        w(a) = 1 / (1 + d + gamma (best score - score(a)))

    Each member of a spanner of sqrt(w(a)) features(a) gets w(a), and the best action takes the
    rest. So every action's leverage is at most 4 d / w(a). Tied best actions share equally, and so
    do a member's duplicates.
    """
    weights = (gamma * gaps(scores, mask) + 1 + features.shape[2]).reciprocal_()
    if mask is not None:
        weights = weights.where(mask, 0)
    table = spanner_coefficients(features * weights.sqrt().unsqueeze(2))
    pure = table.abs().sum(1, keepdim=True) < 1 + 1e-9
    row, slot, action = ((table > 1 - 1e-9) & pure).nonzero().unbind(1)
    _, twins, counts = (row * table.shape[1] + slot).unique(return_inverse=True, return_counts=True)
    probs = torch.zeros_like(weights)
    probs[row, action] = weights[row, action] / counts[twins]
    return probs + (1 - probs.sum(1, keepdim=True)) * greedy(scores, mask)


class SpannerIGW(OptimisticAgent):
    """Explores only a few actions that span the others' features, so K may be huge.

    After Zhu, Foster, Langford and Mineiro (2022). It assumes that in each context the mean is
    linear in the action's features and a constant. Gamma is gamma_scale sqrt(d t) over the
    rewards' standard deviation; until they differ, play is uniform.

    Args:
        oracle: Predicts the mean rewards from the actions' features.
        gamma_scale: The constant in front of gamma.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        gamma_scale: float = 3.0,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.gamma_scale = check_number("gamma_scale", gamma_scale, above=True)
        if self.spec is not None and not self.spec.action_features:
            raise ValueError("spec: SpannerIGW needs action_features, as in Sphere, got none")

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        if context.action_features is None:
            raise ValueError("action_features: SpannerIGW needs them, got none")
        if not self.rewards.span:
            return greedy(torch.zeros_like(predictions), context.mask)
        _, actions, columns = context.action_features.shape
        gamma = float(
            adaptive_gamma(self.gamma_scale, columns + 1, self.learned, self.rewards.gain)
        )
        parts = []
        for rows in slices(len(context), 4 * actions * columns):  # with its working copies
            features = pad(context.action_features[rows], (0, 1), value=1)
            mask = take(context.mask, rows)
            parts.append(spanner_weighting(predictions[rows], features, gamma, mask))
        return torch.cat(parts)
