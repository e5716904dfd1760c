"""Forgetting by the round of a row's decision, whenever its reward came."""

from torch import Tensor

from torchcb.core.checks import check_number


def recency(rounds: Tensor, latest: float | Tensor, half_life: float) -> Tensor:
    """(B,) weights 2^(-(latest - round) / half_life), in float64."""
    return (rounds.double() - latest).div_(half_life).exp2_()


def check_half_life(half_life: float | None) -> float | None:
    return None if half_life is None else check_number("half_life", half_life, low=1)
