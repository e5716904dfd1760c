"""The reduction from contextual to linear bandits of "Contexts can be Cheap"."""

from torchcb.reduction.design import Design, g_optimal_design
from torchcb.reduction.g import (
    RunningBestAction,
    best_action,
    best_actions,
    expected_best_action,
)
from torchcb.reduction.nets import lipschitz_net, quasi_random_directions, sparse_net, sphere_net

__all__ = [
    "Design",
    "RunningBestAction",
    "best_action",
    "best_actions",
    "expected_best_action",
    "g_optimal_design",
    "lipschitz_net",
    "quasi_random_directions",
    "sparse_net",
    "sphere_net",
]
