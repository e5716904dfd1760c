"""How torchcb calls an oracle, so that a user's own needs no code for modes, dtypes or checks."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec
from torchcb.core.checks import check_finite, check_range, check_shape
from torchcb.core.inputs import count_actions
from torchcb.core.tensor_dict import nested
from torchcb.functional.weighting import allowed_only
from torchcb.oracles.base import BuiltInOracle, Oracle


def predict(oracle: Oracle, context: Context, spec: Spec | None) -> Tensor:
    """(B, K) means: float64, finite, and 0 where masked."""
    return _checked(oracle, "predictions", ask(oracle, "__call__", context), context, spec)


def width(oracle: Oracle, context: Context, spec: Spec | None) -> Tensor:
    """(B, K) widths, likewise."""
    return _checked(oracle, "width", ask(oracle, "width", context), context, spec)


def estimate(oracle: Oracle, context: Context, spec: Spec | None) -> tuple[Tensor, Tensor]:
    """`predict` and `width`, from one call."""
    answer = ask(oracle, "estimate", context)
    if not isinstance(answer, tuple | list) or len(answer) != 2:
        name = type(oracle).__name__
        raise ValueError(f"{name}'s estimate: expected (means, widths), got {answer!r:.60}")
    means = _checked(oracle, "predictions", answer[0], context, spec)
    return means, _checked(oracle, "width", answer[1], context, spec)


def ask(oracle: Oracle, method: str, context: Context) -> Any:
    """What a method gives for the context, in eval mode and unchecked."""
    if oracle.built_in:
        return getattr(oracle, method)(context)
    with in_mode(oracle, training=False):
        return getattr(oracle, method)(cast(context, oracle.input_dtype()))


def update_oracle(
    oracle: Oracle, context: Context, action: Tensor, reward: Tensor, spec: Spec | None
) -> None:
    """Have it learn, in training mode, from rows that were checked against `spec`."""
    if oracle.built_in and isinstance(oracle, BuiltInOracle):
        (oracle.absorb if oracle.spec == spec else oracle.update)(context, action, reward)
        return
    dtype = oracle.input_dtype()
    with in_mode(oracle, training=True):
        oracle.update(cast(context, dtype), action, reward.to(dtype))


def can_fail(oracle: Oracle) -> bool:
    """Whether it may raise, or predict NaN, on rows that were checked."""
    return not oracle.built_in or oracle.can_fail()


@contextmanager
def undone_on_error(module: nn.Module) -> Iterator[None]:
    """If the block raises, give the module back the state that it has now."""
    before = copy.deepcopy(module.state_dict())
    try:
        yield
    except BaseException:
        module.load_state_dict(before)
        raise


def _checked(oracle: Oracle, what: str, values: Any, context: Context, spec: Spec | None) -> Tensor:
    name = f"{type(oracle).__name__}'s {what}"
    if not isinstance(values, Tensor):
        raise ValueError(f"{name}: expected a tensor, got {values!r:.60}")
    check_shape(name, values, (len(context), count_actions(context, spec) or "K"))
    if not can_fail(oracle):
        return allowed_only(values, context.mask)
    # A copy, since it may be a view of state that the oracle later changes.
    values = allowed_only(values.to(torch.float64, copy=True), context.mask)
    if what == "width":
        check_range(name, values, 0, sys.float_info.max, "finite numbers, none negative")
    else:
        check_finite(name, values)
    return values


def cast(context: Context, dtype: torch.dtype) -> Context:
    """The context with its floats in `dtype`. Integers, which may be tokens, stay as they are."""
    parts = {n: p.to(dtype) if p.is_floating_point() else p for n, p in context.tensors().items()}
    return replace(context, **nested(parts))


@contextmanager
def in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Set the mode for a while. A frozen layer stays in eval mode, and so keeps its statistics."""
    before = [(layer, layer.training) for layer in module.modules()]
    if all(type(layer).train is nn.Module.train for layer, _ in before):
        for layer, _ in before:  # all that `train` does
            _set_mode(layer, training)
    else:
        module.train(training)
    if training and not all(weights.requires_grad for weights in module.parameters()):
        for layer, _ in before:
            if layer.training and {w.requires_grad for w in layer.parameters()} == {False}:
                layer.eval()
    # Under the caller's autocast, cached casts of the weights would outlive each training step.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for layer, mode in before:
            if layer.training != mode:
                _set_mode(layer, mode)


def _set_mode(layer: nn.Module, training: bool) -> None:
    if "training" in vars(layer):  # nn.Module's `__setattr__` costs as much as a small layer
        vars(layer)["training"] = training
    else:  # TorchScript keeps it elsewhere
        layer.training = training
