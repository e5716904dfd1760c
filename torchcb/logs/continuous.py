"""Logs of continuous actions, whose propensities are densities.

A target's density is constant within each of K equal cells. So the log can be read as one of K
actions, with each density times a cell's width as the propensity, and the weights are exact.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchcb.agents import Agent
from torchcb.core.checks import as_tensor, check_range, check_shape
from torchcb.functional import cell_of, count_cells
from torchcb.functional.smoothing import Interval
from torchcb.logs.fields import numbered
from torchcb.logs.views import changed

if TYPE_CHECKING:
    from torchcb.logs.log import Log

#: Uniform play is the same in any number of cells. The model of rewards predicts for so many.
UNIFORM_CELLS = 16


def as_points(action: Any, interval: Interval, rows: int) -> Tensor:
    points = as_tensor("action", action, "cpu").double()
    check_shape("action", points, (rows,))
    check_range("action", points, *interval, "numbers from {:g} to {:g}".format(*interval))
    return points


def check_interval(agent: Agent, log: "Log") -> None:
    """Refuse an agent whose actions are not of the log's kind."""
    if (own := agent.spec and agent.spec.interval) != log.interval:
        expected, got = (f"the interval {e}" if e else "no interval" for e in (log.interval, own))
        raise ValueError(
            f"log: it has {expected} of actions, and this {type(agent).__name__} has {got}"
        )


def in_cells(log: "Log", target: Any) -> "Log":
    """The log with the target's cells as its actions."""
    assert log.interval is not None
    assert log.propensity is not None
    if isinstance(target, Agent):
        cells = count_cells(target.learned)
    elif target is None or isinstance(target, str):
        cells = UNIFORM_CELLS
    else:
        probs = as_tensor("target", target, "cpu")
        if probs.ndim not in (1, 2) or (probs.ndim == 1 and not abs(probs.sum() - 1) <= 0.01):
            raise ValueError(
                "target: expected an agent, 'uniform', or the probabilities of K equal cells of "
                "the interval; no estimator can judge fixed actions, which have no density"
            )
        cells = probs.shape[-1]
    width = (log.interval[1] - log.interval[0]) / cells
    action = cell_of(log.action, cells, log.interval)
    return changed(
        log, action=action, action_names=numbered(cells), propensity=log.propensity * width
    )
