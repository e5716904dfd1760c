"""A continuous action as an oracle sees it: a few points of the interval, each with features."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Decision, pick
from torchcb.core.checks import Range, check_shape
from torchcb.core.tokens import number_token, token
from torchcb.functional import legendre_features, point_in_cell, sample
from torchcb.functional.smoothing import Interval

#: The points that an oracle is shown in a round that it learns from.
ON_OFFER = 8
#: Where rows have tokens, every point has one name, and its features as numbers.
TOKENS = token("\0point", ""), number_token("\0point.1"), number_token("\0point.2")


def rows_alone(given: dict[str, Any], arguments: Collection[str]) -> dict[str, Any]:
    """The parts of a context, which may name no actions. With none, it is one empty row."""
    for name in (*arguments, "mask", "requests"):
        if given.get(name) is not None:
            raise ValueError(f"{name}: expected none, since the action is a number in an interval")
    return given if any(part is not None for part in given.values()) else {"x": [[]]}


def offering_cells(context: Context, cells: int, interval: Interval) -> Context:
    """The same rounds, with the middles of so many equal cells as their actions."""
    middles = point_in_cell(torch.arange(cells, device=context.device), 0.5, cells, interval)
    return _offering(context, middles.unsqueeze(0), interval)


def offering_played(context: Context, point: Tensor, interval: Interval) -> Context:
    """The same rounds with the (B,) points as their action 0, and others spread evenly from there.

    An oracle may scale features by those on offer, of which the played are a biased sample.
    """
    low, length = interval[0], interval[1] - interval[0]
    steps = torch.arange(1, ON_OFFER, device=point.device) * (length / ON_OFFER)
    point = point.double().unsqueeze(1)
    return _offering(context, torch.cat([point, low + (point - low + steps) % length], 1), interval)


def played_within(
    probs: Tensor, uniform: Tensor, interval: Interval
) -> tuple[Tensor, Tensor, Tensor]:
    """Cells drawn from (B, K) `probs`, a point in each, and its density, by (B, 2) draws."""
    cell, cells = sample(probs, uniform[:, 0]), probs.shape[1]
    density = pick(probs, cell) * cells / (interval[1] - interval[0])
    return cell, point_in_cell(cell, uniform[:, 1], cells, interval), density


def without_actions(context: Context) -> Context:
    return replace(context, action_features=None, action_tokens=None, action_token_values=None)


def as_played(decision: Decision, interval: Interval) -> tuple[Decision, Range]:
    """Rounds whose action 0 is the point that was played, and the check of those points."""
    point, (low, high) = decision.action, interval
    check_shape("action", point, (len(decision.context),))
    if not point.is_floating_point():
        raise ValueError(f"action: expected numbers from {low:g} to {high:g}, got indices")
    context = offering_played(decision.context, point, interval)
    certain = torch.ones_like(point, dtype=torch.float64)
    probs = pad(certain.unsqueeze(1), (0, ON_OFFER - 1))
    played = Decision(context, torch.zeros_like(context.round), certain, probs)
    return played, ("action", point, low, high, f"numbers from {low:g} to {high:g}")


def _offering(context: Context, points: Tensor, interval: Interval) -> Context:
    """The same rounds with (B, K) points as their actions, or (1, K) for them all."""
    features = legendre_features(points, interval)
    parts = {"action_features": features}
    if context.tokens is not None:
        values = torch.cat([torch.ones_like(features[..., :1]), features], 2)
        parts["action_tokens"] = context.tokens.new_tensor(TOKENS).expand(values.shape)
        parts["action_token_values"] = values.to(getattr(context.token_values, "dtype", None))
    shared = {name: part.expand(len(context), -1, -1) for name, part in parts.items()}
    return replace(context, **shared)  # type: ignore[arg-type]
