"""How agents call an oracle, so that a user's own needs no code for modes or dtypes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context
from torchcb.core.checks import check_finite, check_range, check_shape
from torchcb.oracles.base import Oracle


def predict(oracle: Oracle, context: Context, what: str = "__call__") -> Tensor:
    """The oracle's means, or its "width", in eval mode."""
    method = getattr(oracle, what)
    if oracle.self_contained:
        return method(context)
    with in_mode(oracle, training=False):
        values = method(cast(context, dtype_of(oracle)))
    # It may be a view of state that the oracle later changes.
    return values.clone() if isinstance(values, Tensor) else values


def estimate(oracle: Oracle, context: Context) -> tuple[Tensor, Tensor]:
    """The oracle's means and its widths, in eval mode."""
    if oracle.self_contained:
        return oracle.estimate(context)
    return predict(oracle, context), predict(oracle, context, "width")


def checked(oracle: Oracle, what: str, values: Any, context: Context, actions: int | str) -> Tensor:
    """The oracle's (B, K) "predictions" or "width": float64, finite, and 0 where masked."""
    name = f"{type(oracle).__name__}'s {what}"
    if not isinstance(values, Tensor):
        raise ValueError(f"{name}: expected a tensor, got {values!r:.60}")
    check_shape(name, values, (len(context), actions))
    values = values.double() if context.mask is None else values.double().where(context.mask, 0)
    if what == "width":
        check_range(name, values, 0, sys.float_info.max, "finite numbers, none negative")
    else:
        check_finite(name, values)
    return values


def teach(oracle: Oracle, context: Context, action: Tensor, reward: Tensor) -> None:
    """Update the oracle, in training mode."""
    if oracle.self_contained:
        oracle.update(context, action, reward)
        return
    dtype = dtype_of(oracle)
    with in_mode(oracle, training=True):
        oracle.update(cast(context, dtype), action, reward.to(dtype))


def dtype_of(module: nn.Module) -> torch.dtype:
    """The dtype of the module's first float parameter or buffer, or else torch's default."""
    tensors = chain(module.parameters(), module.buffers())
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())


def cast(context: Context, dtype: torch.dtype) -> Context:
    """The context with its floats in `dtype`. Integers, which may be tokens, stay as they are."""
    parts = {name: part for name, part in vars(context).items() if part is not None}
    return replace(context, **{n: p.to(dtype) for n, p in parts.items() if p.is_floating_point()})


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Set the mode for a while. A frozen layer stays in eval mode, and so keeps its statistics."""
    before = [(layer, layer.training) for layer in module.modules()]
    module.train(training)
    for layer, _ in before if training else ():
        if {parameter.requires_grad for parameter in layer.parameters()} == {False}:
            layer.eval()
    # Under the caller's autocast, cached casts of the weights would outlive each training step.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for layer, mode in before:
            layer.training = mode
