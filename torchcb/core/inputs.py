"""Turn what a caller passes to `act` and `learn` into checked tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core.checks import (
    Range,
    as_tensor,
    check_count,
    check_range,
    check_ranges,
    check_shape,
)
from torchcb.core.records import Context, Decision, Spec, is_shared
from torchcb.core.tensor_dict import STRUCTURED, TensorDict, is_structured

#: With this many axes, a part has no B axis and serves all the rounds.
SHARED_AXES = {"action_features": 2, "mask": 1}
#: Products of two such features can be squared and added up.
LARGEST = 1e50


def build_context(given: Mapping[str, Any], first_round: int, device: torch.device) -> Context:
    """A Context that owns copies of its parts. Shared action features and masks gain a B axis.

    A dict of action features is shared if its tensors have only their first axis, K, in common.
    """
    parts: dict[str, Any] = {}
    shared, size = [], None
    for name, value in given.items():
        if value is None or name == "round":
            continue
        if name == "requests":
            parts[name] = value
            continue
        structured = name in STRUCTURED and is_structured(value)
        parts[name] = part = (TensorDict.of if structured else _copy)(name, value, device)
        if not part.ndim:
            raise ValueError(f"{name}: expected shape (B, ...), got a single number")
        if part.ndim == SHARED_AXES.get(name, -1) - structured:
            shared.append(name)
        elif size is None:
            size = part.shape[0]
    if not parts:
        raise ValueError("x: expected x, action_features or mask, got none of them")
    size = 1 if size is None else size
    for name in shared:
        parts[name] = _repeated(parts[name], size)
    return Context(**parts, round=torch.arange(first_round, first_round + size, device=device))


def _repeated(part: Any, size: int) -> Any:
    if isinstance(part, TensorDict):
        return part.map(lambda tensor: _repeated(tensor, size))
    return part.expand(size, *part.shape)


def _copy(name: str, value: Any, device: torch.device) -> Tensor:
    if is_shared(value):
        return value[:1].detach().to(device, copy=True).expand(value.shape)
    return as_tensor(name, value, device, copy=True)


def has_names(x: Any) -> bool:
    """Whether x is raw rows: a data frame; a dict, a Series or a named tuple; or a list of them."""
    first = x[0] if isinstance(x, list | tuple) and x else x
    marks = ("keys", "_asdict", "columns")
    return isinstance(first, Mapping) or any(hasattr(v, m) for v in (x, first) for m in marks)


def refuse_several(x: Any) -> None:
    """Refuse such as (ids, mask), which would be stacked and taken for two rounds."""
    if isinstance(x, list | tuple) and any(isinstance(part, Tensor | np.ndarray) for part in x):
        raise ValueError(
            f"x: expected one tensor or array, got a {type(x).__name__} of {len(x)}; stack rows "
            "with torch.stack, or join several inputs along an axis after the first"
        )


def check_spec(spec: Any, required: bool = True) -> None:
    if not isinstance(spec, Spec) and (required or spec is not None):
        raise ValueError(f"spec: expected a torchcb.Spec, got {spec!r:.60}")


def check_context(context: Context, spec: Spec | None, *more: Range) -> None:
    """Check a context's shapes and values, and `more` values in the same read."""
    _check_shapes(context, spec)
    ranges: list[Range] = []
    for name, part in context.tensors().items():
        if part.is_floating_point():
            part = part if part.stride(0) else part[:1]  # all the rounds share it
            ranges.append((name, part, -LARGEST, LARGEST, "finite numbers, of size at most 1e50"))
    if context.mask is not None:
        ranges.append(("mask", context.mask.any(1), True, True, "at least one allowed action"))
    check_ranges(*ranges, *more)


def check_feedback(
    context: Context,
    action: Tensor,
    reward: Any,
    spec: Spec | None,
    *more: Range,
    actions: int | None = None,
) -> Tensor:
    """Check B rounds, their actions and their rewards. Returns a float64 copy of those.

    `actions` is K, where neither the context nor the spec gives it.
    """
    reward = as_tensor("reward", reward, context.device, copy=True, dtype=torch.float64)
    check_shape("reward", reward, context.round.shape)
    more += (("reward", reward, -1e100, 1e100, "finite numbers, of size at most 1e100"),)
    if context.choices is None:
        more += (_action_range(action, len(context), count_actions(context, spec) or actions),)
    check_context(context, spec, *more)
    return reward


def check_action(action: Tensor, size: int, actions: int | None) -> None:
    """`size` indices below `actions`."""
    check_range(*_action_range(action, size, actions))


def seen_places(slates: Decision, reward: Any) -> tuple[Decision, Tensor]:
    """The places that have a reward, as rounds of their own, and those rewards."""
    reward = as_tensor("reward", reward, slates.action.device, dtype=torch.float64)
    check_shape("reward", reward, slates.propensity.shape)
    check_range("reward", reward.where(~reward.isnan(), 0), -1e100, 1e100, "finite numbers or NaN")
    places, seen = slates.places(), ~reward.isnan().flatten()
    return places if seen.all() else places[seen], reward.flatten()[seen]


def check_slots(slots: Any, allowed: Tensor) -> int:
    """A number of places that every row of the (B, K) mask can fill."""
    slots = check_count("slots", slots)
    expected = f"at least {slots} allowed actions, one for each place"
    check_range("slots", allowed.sum(1), slots, math.inf, expected)
    return slots


def count_actions(context: Context, spec: Spec | None) -> int | None:
    """K, if the context or the spec gives it."""
    for part in (context.action_features, context.mask, context.action_tokens):
        if part is not None and part.ndim > 1:
            return part.shape[1]
    return spec.actions if spec else None


def _action_range(action: Tensor, size: int, actions: int | None) -> Range:
    check_shape("action", action, (size,))
    if action.dtype != torch.int64:
        raise ValueError(f"action: expected int64 indices, got {action.dtype}")
    last = actions - 1 if actions else math.inf
    return "action", action, 0, last, f"indices from 0 to {last}"


def _check_shapes(context: Context, spec: Spec | None) -> None:
    """Check that the parts of a context fit each other and, if there is one, the spec."""
    size, x = context.round.shape[0], context.x
    actions: int | str = "K"
    features: int | str = "d'"
    if spec is not None:
        actions, features = spec.actions or actions, spec.action_features
        if (context.action_features is None) == (spec.action_features > 0):
            raise _mismatch("action_features", spec.action_features, spec)
        if (context.choices is None) == (spec.coordinates > 0):
            raise _mismatch("choices", spec.coordinates, spec)
        if spec.structured:
            features = "d'"
        elif is_structured(x) or is_structured(context.action_features):
            raise ValueError(
                f"x: expected tensors or arrays of numbers for {spec}, got a dict; a dict of "
                "tensors needs your own module, and no spec or one with structured=True"
            )
        elif x is not None:
            check_shape("x", x, (size if x.ndim > 1 else "B", *spec.shape))
        elif spec.size:
            raise ValueError(f"x: expected rows of shape {spec.shape}, got none")
        if context.choices is not None:
            check_shape("choices", context.choices, (size, spec.coordinates, actions))
    if context.action_features is not None:
        for name, part in context.tensors().items():
            if name == "action_features":
                check_shape(name, part, (size, actions, features))
            elif name.startswith("action_features."):
                check_shape(name, part, (size, actions, *part.shape[2:]))
                actions = part.shape[1]
        actions = context.action_features.shape[1]
        if not actions:
            raise ValueError("action_features: expected at least one action, got none")
    if context.mask is not None:
        if context.mask.dtype != torch.bool:
            raise ValueError(f"mask: expected booleans, got {context.mask.dtype}")
        check_shape("mask", context.mask, (size, actions))
    if spec is not None and (context.tokens is None) == spec.tokens:
        raise _mismatch("tokens", spec.tokens, spec)
    if context.tokens is not None:
        _check_tokens(context, count_actions(context, spec) or actions)


def _check_tokens(context: Context, actions: int | str) -> None:
    size = len(context)
    for side, axes in (("", (size,)), ("action_", (size, actions))):
        tokens, values = getattr(context, side + "tokens"), getattr(context, side + "token_values")
        if side and tokens is None and context.requests is not None:
            return  # the agent's catalogue has them
        if tokens is None or values is None or tokens.dtype != torch.int64:
            raise ValueError(f"{side}tokens: expected int64 hashes, and {side}token_values")
        check_shape(side + "tokens", tokens, (*axes, "n"))
        check_shape(side + "token_values", values, tokens.shape)
        if (text := getattr(context, side + "text")) is not None:
            check_shape(side + "text", text, (*axes, "e"))


def _mismatch(name: str, wanted: int, spec: Spec) -> ValueError:
    expected, got = ("some", "none") if wanted else ("none", "some")
    return ValueError(f"{name}: expected {expected} for {spec}, got {got}")
