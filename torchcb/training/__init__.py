"""Training runs under Lightning, with TensorBoard dashboards."""

from importlib import import_module
from typing import Any

from torchcb.training.callbacks import (
    ActionDistribution,
    ActionShares,
    Examination,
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

__all__ = [
    "ActionDistribution",
    "ActionShares",
    "BanditModule",
    "Curves",
    "Examination",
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


def __getattr__(name: str) -> Any:
    """The names of sweeps, which are built on this package and so load after it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("torchcb.sweeps"), name)
