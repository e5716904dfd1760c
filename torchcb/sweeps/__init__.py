"""Sweeps over problems, agents and seeds, and their reports."""

from torchcb.sweeps.driver import SweepError, sweep
from torchcb.sweeps.reporting import report
from torchcb.sweeps.results import Curves, SweepResults
from torchcb.sweeps.statistics import Interval, mean_interval

__all__ = ["Curves", "Interval", "SweepError", "SweepResults", "mean_interval", "report", "sweep"]
