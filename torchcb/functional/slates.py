"""Slates: m places, filled one after another with different actions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.functional.sampling import sample


def sample_slate(
    weighting: Callable[[Tensor], Tensor], mask: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw each place from the actions that are left: (..., K), (..., m) -> (..., m), (..., m, K).

    `weighting` gives the (..., K) probabilities under a mask, which must allow m actions at first.
    Returns the actions, and each place's distribution given the places before it.
    """
    actions, probs = [], []
    for draw in uniform.unbind(-1):
        probs.append(weighting(mask))
        actions.append(sample(probs[-1], draw))
        mask = mask.scatter(-1, actions[-1].unsqueeze(-1), False)
    return torch.stack(actions, -1), torch.stack(probs, -2)


def swap_weights(weighting: Callable[[Tensor], Tensor], action: Tensor, probs: Tensor) -> Tensor:
    """(..., m - 1) for each two neighbours a, b of a slate: P(b, a) / (P(a, b) + P(b, a)).

    Under these weights both places hold the same actions on average. `weighting` gives the
    (..., m - 1, K) probabilities under masks of that shape; the rest is from `sample_slate`.
    """
    a, b, upper = action[..., :-1, None], action[..., 1:, None], probs[..., :-1, :]
    played = upper.gather(-1, a) * probs[..., 1:, :].gather(-1, b)
    swapped = upper.gather(-1, b) * weighting((upper > 0).scatter(-1, b, False)).gather(-1, a)
    return (swapped / (played + swapped)).squeeze(-1)


def tie_weights(scores: Tensor, reach: float) -> Tensor:
    """(..., m) -> (..., m - 1): 1 for neighbours with equal scores, and 0 from `reach` apart.

    The order of a near tie is as good as random. `reach` is a share of the upper score.
    """
    gaps = (scores.diff() / (reach * scores[..., :-1])).abs()
    return (1 - gaps.nan_to_num(0)).clamp_min(0)


def examination_rates(upper: Tensor, lower: Tensor) -> Tensor:
    """(..., m - 1) -> (..., m): how often each place is looked at, where the best has 1.

    In the position-based model a place earns e(place) f(action). So two neighbours that hold the
    same actions earn, as `upper` and `lower`, in the ratio of their rates e.
    """
    rates = pad(lower / upper, (1, 0), value=1).cumprod(-1)
    return rates / rates.amax(-1, keepdim=True)


def chance_examined(rate: Tensor, attraction: Tensor) -> Tensor:
    """The probability that a place with no click was looked at: e (1 - f) / (1 - e f)."""
    return rate * (1 - attraction) / (1 - rate * attraction)
