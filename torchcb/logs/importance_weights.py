"""One walk through a log, which leaves a few numbers for each row."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchcb.agents import Agent, uniform
from torchcb.core import pick, seeded
from torchcb.core.checks import as_tensor, check_finite, check_rows, check_shape
from torchcb.functional import with_epsilon
from torchcb.logs import slates
from torchcb.logs.continuous import check_interval, in_cells
from torchcb.logs.dropped import shares_of
from torchcb.logs.fields import as_choices, numbered, rename
from torchcb.logs.learning import CrossFit, Progressive, context_for, widened
from torchcb.logs.log import Log
from torchcb.logs.overlap import refuse_learned_rows
from torchcb.oracles import Oracle
from torchcb.oracles.adapter import ask

#: Gives (B, K) values for some rows of a log, which it gets as a slice and as a log.
Source = Callable[[slice, Log], Tensor]


@dataclass(eq=False)
class Weighed:
    """A log as the estimators need it.

    Attributes:
        weight: (n,) the target's probability of the logged action, over its propensity.
        reward: (n,) the rewards.
        predicted: (n,) the model's prediction for the logged action; None without a model.
        direct: (n,) the mean of its predictions under the target.
        extremes: Its lowest and highest prediction for any action.
        unsupported: The target's mean probability on actions that the logger could not play.
            Where the log does not say, those are the actions that it never shows.
        actions: The names of the actions that the target chose among.
        cluster: (n,) the rows' clusters, if they have them.
        share: (n,) the rounds that each row stands for over their mean, if rows were dropped.
        candidates: If each request has its own actions, the most that one has.
    """

    weight: Tensor
    reward: Tensor
    predicted: Tensor | None
    direct: Tensor | None
    extremes: tuple[float, float]
    unsupported: float
    actions: list[str]
    cluster: Tensor | None
    share: Tensor | None
    candidates: int | None


@torch.no_grad()
def weigh(
    log: Log, target: Any, model: Any, seed: int, progressive: bool, held_out: bool, explore: float
) -> Weighed:
    """The arguments are those of `evaluate`."""
    if log.propensity is None:
        raise ValueError("log: expected propensities, which evaluation needs, got none")
    if progressive and (log.interval or log.position is not None):
        raise ValueError("progressive: it cannot judge slates or an interval; use log.split()")
    if not (model is None or model is False or callable(model) or log.interval):
        log = copy.copy(log)  # as a part of the log, its columns follow their actions
        log.model = _matrix("model", model, log)
        model = None
    if isinstance(target, Agent):
        check_interval(target, log)
        log = log.under(target.schema)
        if not held_out:
            refuse_learned_rows(target, log)
    log, above = in_cells(log, target) if log.interval else log, slates.rows_above(log)
    if progressive:
        log = log.in_time_order()
        policy = _of_agent(Progressive(target, log))
    elif log.position is not None:
        policy = _slate_policy(log, above, log.target if target is None else target, seed)
    else:
        policy = _policy(log, log.target if target is None else target)
    oracle = _model(log, log.model if model is None else model, seed)
    weight, lost = torch.empty_like(log.reward), torch.zeros_like(log.reward)
    predicted, direct = (torch.empty_like(weight) if oracle else None for _ in range(2))
    never = torch.bincount(log.action, minlength=len(log.action_names)) == 0
    least, most = math.inf, -math.inf
    share = None if log.pdrop is None else shares_of(log.pdrop)
    ones = weight.new_ones(len(never))
    for rows, part in log.tiles():
        probs = policy(rows, part).double()
        total = probs @ ones
        if probs.min() < 0 or not (total - 1).abs().max() <= 0.01:
            valid = torch.ones_like(weight, dtype=torch.bool)
            valid[rows] = (probs >= 0).all(1) & ((total - 1).abs() <= 0.01)
            weight[rows] = total
            check_rows("target", weight, valid, "probabilities, none negative, whose sum is 1")
        if explore:
            probs = with_epsilon(probs / total[:, None], explore, part.mask)
            total = probs @ ones
        weight[rows] = pick(probs, part.action) / total / torch.as_tensor(part.propensity)
        if (barred := _barred(part, never)) is not None:
            lost[rows] = (probs * barred) @ ones / total
        if oracle and predicted is not None and direct is not None:
            means = oracle(rows, part).double()
            least, most = min(least, means.min().item()), max(most, means.max().item())
            predicted[rows], direct[rows] = pick(means, part.action), (probs * means) @ ones / total
    if direct is not None:
        check_finite("model", direct)
    if above is not None:
        reach = slates.reach(weight, above, torch.as_tensor(log.position))
        weight, lost, direct = (
            weight * reach,
            lost * reach,
            None if direct is None else direct * reach,
        )
    unsupported = min((lost if share is None else lost * share).mean().item(), 1.0)
    names, candidates = ([], len(never)) if log.has_candidates else (log.action_names, None)
    names = ["{:g} to {:g}".format(*log.interval)] if log.interval else names
    parts = weight, log.reward, predicted, direct, (least, most), unsupported
    return Weighed(*parts, names, log.cluster, share, candidates)


def _barred(log: Log, never: Tensor) -> Tensor | None:
    """(B, K) or (K,) True for the actions that the logger could not play, if there are any."""
    if log.interval:
        return None
    if log.probs is not None:
        return log.probs == 0
    by_place = log.has_candidates or log.action_features is not None
    barred = never if not by_place and never.any() else None
    if log.mask is not None:
        barred = ~log.mask if barred is None else barred | ~log.mask
    if log.propensity is not None and (certain := log.propensity == 1).any():
        others = torch.arange(len(never), device="cpu") != log.action.unsqueeze(1)
        others &= certain.unsqueeze(1)
        barred = others if barred is None else barred | others
    return barred


def _policy(log: Log, target: Any) -> Source:
    if isinstance(target, Agent):
        return _of_agent(lambda part: target.probs(context_for(target, part)))
    if isinstance(target, str) and target == "uniform":
        if log.mask is not None:
            return lambda _, part: uniform(torch.as_tensor(part.mask))
        target = uniform(
            torch.ones_like(log.reward[:1], dtype=torch.bool).expand(len(log.action_names))
        )
    if target is None and log.chosen is not None:
        return _certain(log.chosen, len(log.action_names))
    if target is None or isinstance(target, str):
        raise ValueError(
            f"target: expected an agent, probabilities, actions or 'uniform', got {target!r}"
        )
    if chosen := as_choices(target, len(log), len(names := log.action_names)):
        # Among actions that are all words, a number can only be an index.
        if not any(map(_is_whole, names)) and all(map(_is_whole, chosen.categories or ())):
            names = numbered(len(names))
        return _certain(torch.from_numpy(rename(chosen, names)), len(names))
    return _given("target", target, log)


def _slate_policy(log: Log, above: Tensor | None, target: Any, seed: int) -> Source:
    if isinstance(target, Agent):
        return slates.slate_policy(
            log, above, lambda part: slates.place_rule(target, context_for(target, part)), seed
        )
    if isinstance(target, str) and target == "uniform":
        return slates.slate_policy(log, above, None, seed)
    given = _policy(log, target)
    if above is None:
        return given
    return lambda rows, part: slates.among_left(
        given(rows, part), slates.actions_left(log, above, rows)
    )


def _of_agent(probs: Callable[[Log], Tensor]) -> Source:
    return lambda _, part: _of_each_action("the agent's probs", probs(part), part)


def _certain(chosen: Tensor, actions: int) -> Source:
    """The policy that plays these (n,) actions."""
    return lambda rows, part: part.reward.new_zeros(len(part), actions).scatter_(
        1, chosen[rows, None], 1
    )


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _model(log: Log, model: Any, seed: int) -> Source | None:
    if model is False:
        return None
    if isinstance(model, Oracle):
        device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), "cpu")

        def predictions(_: slice, part: Log) -> Tensor:
            with seeded(seed, "model"):
                return _of_each_action(
                    "model", ask(model, "__call__", part.context.to(device)), part
                )

        return predictions
    if model is None or callable(model):
        with torch.enable_grad():
            return CrossFit(log, model, seed)
    return _given("model", model, log)


def _given(name: str, value: Any, log: Log) -> Source:
    matrix = _matrix(name, value, log)
    return lambda rows, _: matrix[rows]


def _matrix(name: str, value: Any, log: Log) -> Tensor:
    matrix, shape = as_tensor(name, value, "cpu"), (len(log), len(log.action_names))
    if matrix.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{name}: expected shape {shape} or {shape[1:]}, got {tuple(matrix.shape)}"
        )
    return matrix.expand(shape)


def _of_each_action(name: str, values: Tensor, log: Log) -> Tensor:
    values = widened(values, log)
    check_shape(name, values, (len(log), len(log.action_names)))
    return values.cpu()
