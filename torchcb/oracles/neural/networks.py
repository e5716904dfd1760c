"""Calling a network on (x, action_features), and telling when what it gives is wrong."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchcb.core.checks import check_shape
from torchcb.oracles.adapter import in_mode

#: Training has diverged once a typical output is this many times the inputs and the targets.
RUNAWAY = 1e4


def call(module: nn.Module, x: Tensor | None, features: Tensor | None) -> Tensor:
    outputs = module(x) if features is None else module(x, features)
    if not isinstance(outputs, Tensor):
        raise ValueError(f"the module's output: expected a tensor, got a {type(outputs).__name__}")
    return outputs


def evaluate(
    module: nn.Module, x: Tensor | None, features: Tensor | None, actions: int | str
) -> Tensor:
    """The (B, K) outputs in eval mode. K is `actions`, unless features give it."""
    given = x if features is None else features
    if given is None:
        raise ValueError("x: expected x or action_features for the module, got neither")
    with in_mode(module, training=False):
        try:
            outputs = call(module, x, features)
        except RuntimeError as error:
            if given.is_floating_point():
                raise
            raise ValueError(
                f"x: the module failed on {given.dtype}, which is passed on as tokens; "
                f"give measurements as floats. {error}"
            ) from error
    shape = len(given), actions if features is None else features.shape[1]
    check_shape("the module's output", outputs, shape)
    return outputs


def check_apart(alone: Tensor, together: Tensor, unit: float) -> None:
    """Refuse (B,) scores, of about this size, that change when the other actions are left out."""
    if not torch.allclose(alone, together, rtol=0.01, atol=0.01 * unit):
        raise ValueError(
            "module: expected each action's score to depend on its own features alone, "
            "got another score when the other actions were left out"
        )


def symptom(outputs: Tensor, unit: float = math.inf, inputs: Iterable[Tensor] = ()) -> str | None:
    """What is wrong with (B,) outputs that are not finite, or dwarf both `unit` and the inputs."""
    sizes = outputs.abs()
    if not math.isfinite(largest := sizes.max().item()):
        return f"an output of {largest}"
    if largest > RUNAWAY * unit:
        units = [p.abs().max().item() for p in inputs if p.numel() and p.is_floating_point()]
        if (typical := sizes.median().item()) > RUNAWAY * max([unit, *units]):
            return f"outputs of size {typical:.1e}"
    return None
