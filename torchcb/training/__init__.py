"""Training runs under Lightning, with TensorBoard dashboards."""

from torchcb.training.callbacks import (
    ActionDistribution,
    Hyperparameters,
    OracleLoss,
    Regret,
    Speed,
)
from torchcb.training.module import BanditModule, Step
from torchcb.training.monitor import Monitor
from torchcb.training.reduction_callback import ReductionState
from torchcb.training.run import Result, default_callbacks, train
from torchcb.training.stream import RoundStream

__all__ = [
    "ActionDistribution",
    "BanditModule",
    "Hyperparameters",
    "Monitor",
    "OracleLoss",
    "ReductionState",
    "Regret",
    "Result",
    "RoundStream",
    "Speed",
    "Step",
    "default_callbacks",
    "train",
]
