"""The reduction from contextual to linear bandits of "Contexts can be Cheap"."""

from torchcb.reduction.cobe import COBE
from torchcb.reduction.design import Design, g_optimal_design
from torchcb.reduction.elimination import PhasedElimination
from torchcb.reduction.features import action_vectors
from torchcb.reduction.g import (
    RunningBestAction,
    best_action,
    best_actions,
    expected_best_action,
)
from torchcb.reduction.known import KnownReduction
from torchcb.reduction.learner import Arms, Learner, Plan
from torchcb.reduction.nets import lipschitz_net, quasi_random_directions, sparse_net, sphere_net
from torchcb.reduction.posterior import ArmThompson, ArmUCB
from torchcb.reduction.product import ProductReduction
from torchcb.reduction.reductions import BatchedReduction, Reduction

__all__ = [
    "COBE",
    "ArmThompson",
    "ArmUCB",
    "Arms",
    "BatchedReduction",
    "Design",
    "KnownReduction",
    "Learner",
    "PhasedElimination",
    "Plan",
    "ProductReduction",
    "Reduction",
    "RunningBestAction",
    "action_vectors",
    "best_action",
    "best_actions",
    "expected_best_action",
    "g_optimal_design",
    "lipschitz_net",
    "quasi_random_directions",
    "sparse_net",
    "sphere_net",
]
