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
from torchcb.functional.slates import (
    chance_examined,
    examination_rates,
    sample_slate,
    swap_weights,
    tie_weights,
)
from torchcb.functional.smoothing import cell_of, count_cells, legendre_features, point_in_cell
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
    "cell_of",
    "chance_examined",
    "chance_of_best",
    "closeness",
    "cosine_kernel",
    "count_bonus",
    "count_cells",
    "evidence_variance",
    "examination_rates",
    "fences",
    "first_best",
    "first_order_weighting",
    "gaps",
    "greedy",
    "headroom",
    "inverse_gap_weighting",
    "kalman_step",
    "legendre_features",
    "leverage",
    "log_evidence",
    "matern",
    "mean_best",
    "merge_extremes",
    "merge_moments",
    "moderated_sigmoid",
    "point_in_cell",
    "posterior",
    "potter_update",
    "sample",
    "sample_slate",
    "solve",
    "stacking_weights",
    "surprise_bonus",
    "swap_weights",
    "theorem_gamma",
    "tie_weights",
    "uniform",
    "with_epsilon",
    "with_floor",
]
