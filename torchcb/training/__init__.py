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
from torchcb.training.policy_regret import PolicyRegret
from torchcb.training.reduction_callback import ReductionState
from torchcb.training.run import Result, default_callbacks, train
from torchcb.training.stream import RoundStream
from torchcb.training.sweeps import Curves, SweepError, SweepResults, mean_interval, report, sweep

__all__ = [
    "ActionDistribution",
    "BanditModule",
    "Curves",
    "Hyperparameters",
    "Monitor",
    "OracleLoss",
    "PolicyRegret",
    "ReductionState",
    "Regret",
    "Result",
    "RoundStream",
    "Speed",
    "Step",
    "SweepError",
    "SweepResults",
    "default_callbacks",
    "mean_interval",
    "report",
    "sweep",
    "train",
]
