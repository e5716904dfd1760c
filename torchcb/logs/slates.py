"""Logs of slates, which have a row for each place.

With the slates' ids, a propensity is a place's probability given the places before it, and a row's
weight is the product of the ratios down to it. That is unbiased if no reward depends on the places
below. With positions alone, it is the action's overall probability in that place, which is enough
if no reward depends on the other places at all.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchcb.agents import Agent, SquareCB, uniform
from torchcb.agents.catalogue import ask
from torchcb.agents.examination import OVERLAPS
from torchcb.core import Context, generator, pick
from torchcb.core.checks import as_tensor, check_rows, check_shape
from torchcb.core.randomness import uniform_draws
from torchcb.core.requests import MAX_ACTIONS
from torchcb.functional import sample_slate

if TYPE_CHECKING:
    from torchcb.logs.log import Log

#: An agent's overall probabilities are a mean over so many slates. Any number is unbiased.
SAMPLES = 16


def as_positions(position: Any, rows: int) -> Tensor | None:
    """(n,) places from 0. Where none is 0, they are taken to count from 1."""
    if position is None:
        return None
    given = as_tensor("position", position, "cpu").double()
    check_shape("position", given, (rows,))
    valid = (given == given.floor()) & (given >= 0) & (given <= MAX_ACTIONS)
    check_rows("position", given, valid, f"whole numbers from 0 to {MAX_ACTIONS:,}")
    return given.long() - int(given.min() > 0)


def rows_above(log: "Log") -> Tensor | None:
    """(n,) the row of the place before each row's, or -1; None if the slates have no ids."""
    if log.slate is None or log.position is None:
        return None
    above = _rows_before(log.slate, log.position)
    expected = (log.position[above] + 1).where(above >= 0, 0)
    whole = "each slate's places once, from its first on and with none left out"
    check_rows("position", log.position, log.position == expected, whole)
    return above


def _rows_before(slate: Tensor, position: Tensor) -> Tensor:
    """(n,) the nearest earlier row of each row's slate, or -1."""
    order = position.argsort(stable=True)
    order = order[slate[order].argsort(stable=True)]
    follows = torch.cat([order.new_zeros(1).bool(), slate[order].diff() == 0])
    return torch.empty_like(order).index_put((order,), order.roll(1).where(follows, -1))


def place_extras(log: "Log") -> dict[str, Tensor]:
    """(n,) each row's place, and how fairly it compares with the places above and below.

    Neighbours a, b get the weight p(b in the upper place) / p(b in the lower). Both orders then
    have the mass p(a) p(b) of the upper place, so the two places hold the same actions on average.
    Without `probs`, only uniform play is known to have left the order to chance.
    """
    if (position := log.position) is None:
        return {}
    above, below = torch.zeros(2, len(log), dtype=torch.float64, device="cpu")
    if log.slate is not None and log.probs is not None:
        before = _rows_before(log.slate, position)
        (lower,) = ((before >= 0) & (position[before] + 1 == position)).nonzero(as_tuple=True)
        upper, b = before[lower], log.action[lower]
        above[lower] = below[upper] = log.probs[upper, b].double() / log.probs[lower, b]
    elif log.propensity is not None:
        allowed = len(log.action_names) if log.mask is None else log.mask.sum(1)
        left = allowed if log.slate is None else allowed - position
        if ((log.propensity * left - 1).abs() < 0.01).all():
            above = below = torch.ones_like(above)
    return {"place": position} | dict(zip(OVERLAPS, (above, below), strict=True))


def reach(ratio: Tensor, above: Tensor, position: Tensor) -> Tensor:
    """(n,) the product of the ratios of the places before each row's."""
    product = torch.ones_like(ratio)
    for place in range(1, int(position.max()) + 1):
        rows = position == place
        product[rows] = (product * ratio)[above[rows]]
    return product


def actions_left(log: "Log", above: Tensor | None, rows: slice) -> Tensor:
    """(B, K) the allowed actions that stand in no earlier place of these rows' slates."""
    shape = len(log.action[rows]), len(log.action_names)
    left = log.action.new_ones(shape).bool() if log.mask is None else log.mask[rows].clone()
    earlier = None if above is None else above[rows]
    while above is not None and earlier is not None and (has := earlier >= 0).any():
        left[has, log.action[earlier[has]]] = False
        earlier = above[earlier].where(has, -1)
    check_rows("action", log.action[rows], pick(left, log.action[rows]), "no repeat in a slate")
    return left


def among_left(probs: Tensor, left: Tensor) -> Tensor:
    """(B, K) probabilities, with those of the actions already placed shared among the rest."""
    kept = probs.double() * left
    share = kept.sum(1, keepdim=True) / probs.sum(1, keepdim=True)
    return (kept / share).where(share > 0, probs.double())


def place_rule(agent: Agent, context: Context) -> Callable[[Tensor], Tensor]:
    """The agent's (..., B, K) probabilities for a place, given a mask of the actions left."""
    if not isinstance(agent, SquareCB):
        raise ValueError(f"target: {type(agent).__name__} cannot fill a slate; use SquareCB")
    agent.check_slates()
    with agent._turn(), agent._modes("act"):
        scores = ask(agent, agent.as_context(context), SquareCB.score)["scores"]

    def rule(left: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(scores, (0, left.shape[-1] - scores.shape[1]))
        return agent.place_probs(padded, left.to(scores.device)).cpu()

    return rule


def overall_probs(
    rule: Callable[[Tensor], Tensor], allowed: Tensor, position: Tensor, stream: torch.Generator
) -> Tensor:
    """(B, K) each action's probability in the row's place, whatever stands before it."""
    total = torch.zeros_like(allowed, dtype=torch.float64)
    check_rows("position", position, position < allowed.sum(1), "fewer places than actions")
    slots = int(position.max()) + 1
    # A row with few actions runs out of them only below its own place.
    weighting = partial(_or_any, rule)
    for _ in range(SAMPLES):
        draws = uniform_draws(len(position) * slots, stream, allowed.device).view(-1, slots)
        total += pick(sample_slate(weighting, allowed, draws)[1], position)
    return total / SAMPLES


def _or_any(rule: Callable[[Tensor], Tensor], left: Tensor) -> Tensor:
    return rule(left | ~left.any(-1, keepdim=True))


def slate_policy(
    log: "Log", above: Tensor | None, rule_for: Callable[["Log"], Callable] | None, seed: int
) -> Callable[[slice, "Log"], Tensor]:
    """A target's probabilities for some rows, of the kind that the log's are. None is uniform."""
    stream = generator(seed, "slates")

    def policy(rows: slice, part: "Log") -> Tensor:
        left = actions_left(log, above, rows)
        if rule_for is None:
            return uniform(left)
        if above is not None:
            return rule_for(part)(left)
        return overall_probs(rule_for(part), left, torch.as_tensor(part.position), stream)

    return policy
