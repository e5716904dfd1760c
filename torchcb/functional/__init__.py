"""The mathematics, as pure tensor functions.

Each takes tensors and gives tensors, allows leading axes, takes its random draws as arguments, and
never reads a value back to the host. So it serves eager code, a compiler and `vmap` alike.
"""

from torchcb.functional.best_action import first_best, mean_best
from torchcb.functional.bonus import count_bonus, headroom, surprise_bonus
from torchcb.functional.gaussian_process import matern, posterior
from torchcb.functional.gaussian_weights import evidence_variance, kalman_step, moderated_sigmoid
from torchcb.functional.least_squares import leverage, log_evidence, potter_update, solve
from torchcb.functional.moments import fences, merge_extremes, merge_moments
from torchcb.functional.sampling import sample
from torchcb.functional.similarity import closeness, cosine_kernel
from torchcb.functional.stacking import stacking_weights
from torchcb.functional.weighting import (
    adaptive_gamma,
    boltzmann,
    chance_of_best,
    first_order_weighting,
    gaps,
    greedy,
    inverse_gap_weighting,
    theorem_gamma,
    uniform,
    with_epsilon,
    with_floor,
)

__all__ = [
    "adaptive_gamma",
    "boltzmann",
    "chance_of_best",
    "closeness",
    "cosine_kernel",
    "count_bonus",
    "evidence_variance",
    "fences",
    "first_best",
    "first_order_weighting",
    "gaps",
    "greedy",
    "headroom",
    "inverse_gap_weighting",
    "kalman_step",
    "leverage",
    "log_evidence",
    "matern",
    "mean_best",
    "merge_extremes",
    "merge_moments",
    "moderated_sigmoid",
    "posterior",
    "potter_update",
    "sample",
    "solve",
    "stacking_weights",
    "surprise_bonus",
    "theorem_gamma",
    "uniform",
    "with_epsilon",
    "with_floor",
]
