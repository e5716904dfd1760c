"""Sweeps over problems, agents and seeds, and their reports."""

from torchcb.training.sweeps.driver import SweepError, sweep
from torchcb.training.sweeps.reporting import report
from torchcb.training.sweeps.results import Curves, SweepResults
from torchcb.training.sweeps.statistics import Interval, mean_interval

__all__ = ["Curves", "Interval", "SweepError", "SweepResults", "mean_interval", "report", "sweep"]
