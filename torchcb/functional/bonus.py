"""The terms of the exploration bonus, in the reward's unit."""

from torch import Tensor


def count_bonus(offered: Tensor, played: Tensor, noise: Tensor, reach: Tensor) -> Tensor:
    """A Bernstein bound on each action's mean, as in UCB-V (Audibert, Munos and Szepesvari, 2009).

        sqrt(log(1 + offered)) (noise / sqrt(n) + reach / n),  n = played + 1

    An action that is offered and passed over gains until it is tried. One that never comes back,
    and so is not worth learning about, stays at 0.
    """
    n = played + 1
    return offered.log1p().sqrt() * (noise / n.sqrt() + reach / n)


def surprise_bonus(surprise: Tensor, played: Tensor, deviation: Tensor) -> Tensor:
    """How far an action's rewards beat its predictions, beyond two standard errors of chance."""
    return (surprise - 2 * deviation / played.clamp_min(1).sqrt()).clamp_min(0)


def headroom(best: Tensor, high: Tensor, most: Tensor) -> Tensor:
    """What exploring could gain in a round: high - best prediction, from 0 to `most`."""
    return (high - best).clamp_min(0).clamp_max(most)
