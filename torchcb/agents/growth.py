"""Rebuild an agent for more actions."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcb.core import Spec, Stateful
from torchcb.core.requests import MAX_ACTIONS
from torchcb.oracles import Oracle


def with_more_actions(module: Any, actions: int, name: str) -> Any:
    """A built-in agent like this one for more actions, with all that it has learned."""
    spec = module.spec
    if not (module.can_grow and module._all_built_in and spec) or spec.action_features:
        raise ValueError(_cannot_grow(module, name))
    if actions > MAX_ACTIONS:
        raise ValueError(f"actions: expected at most {MAX_ACTIONS:,} names; use torchcb.Bandit()")
    with torch.inference_mode(False):
        grown = _rebuilt(module, actions, name)
        state, old = grown.state_dict(), module.state_dict()
        optimizers = tuple(
            f"{place}.{key}.".lstrip(".")
            for place, part in module.named_modules()
            for key, value in vars(part).items()
            if isinstance(value, Optimizer)
        )
        for key, learned in old.items():
            if key in state and _fits_within(learned, state[key]):
                state[key] = state[key].to(learned, copy=True)
                state[key][tuple(map(slice, learned.shape))] = learned
            elif key in state or not key.startswith(optimizers):  # those start their moments anew
                state[key] = learned
        try:
            grown.load_state_dict(state)
        except ValueError as error:
            raise ValueError(_cannot_grow(module, name)) from error
    for part in grown.modules():
        if isinstance(part, Oracle):
            part.after_growth()
    return grown


def _rebuilt(value: Any, actions: int, name: str) -> Any:
    """As its constructor leaves it, with every spec within it changed."""
    if isinstance(value, Spec):
        return replace(value, actions=actions)
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(part, actions, name) for part in value)
    if isinstance(value, Stateful):
        names = inspect.signature(type(value)).parameters
        kept = {key: getattr(value, key) for key in names if hasattr(value, key)}
        return type(value)(**{key: _rebuilt(part, actions, name) for key, part in kept.items()})
    if isinstance(value, nn.Module):
        raise ValueError(_cannot_grow(value, name))
    return value


def _fits_within(small: Tensor, large: Tensor) -> bool:
    same_axes = small.ndim == large.ndim and small.shape != large.shape
    return same_axes and all(a <= b for a, b in zip(small.shape, large.shape, strict=True))


def _cannot_grow(module: nn.Module, name: str) -> str:
    return (
        f"actions: {name!r} is new, and this {type(module).__name__} has a fixed number of "
        "actions; use an agent over one of torchcb's own oracles, or torchcb.Bandit()"
    )
