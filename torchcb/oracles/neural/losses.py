"""The loss that a network trains on, and the link from its outputs to mean rewards."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Loss = Literal["square", "log"] | Callable[[Tensor, Tensor], Tensor] | None


class Link(IntEnum):
    """What a module's outputs stand for. Files hold these numbers."""

    UNKNOWN = 0
    MEAN = 1
    LOGIT = 2
    PROBABILITY = 3
    LOG_MEAN = 4


#: What a module gives if this is its last operation, as autograd names it. Otherwise, logits.
ENDINGS = {
    **dict.fromkeys(["Sigmoid", "Softmax"], Link.PROBABILITY),
    **dict.fromkeys(["LogSigmoid", "LogSoftmax"], Link.LOG_MEAN),
    **dict.fromkeys(["Tanh", "Relu", "Softplus", "Exp", "Abs", "Clamp", "ClampMin"], Link.MEAN),
    **dict.fromkeys(["Hardtanh", "Hardsigmoid", "LeakyRelu", "Elu", "Gelu", "Silu"], Link.MEAN),
}
#: Operations that leave the values as they are.
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Cat"}
RESHAPES |= {"T", "Transpose", "Permute", "Expand", "Clone", "ToCopy", "Alias", "Stack"}


def choose_link(loss: Loss, last: Any, rescale: bool) -> Link:
    """The link for a loss, and for a module whose output has the autograd node `last`."""
    if callable(loss):
        return _implied_by(loss)
    if loss == "square" or not rescale:
        return Link.MEAN
    while _operation(last) in RESHAPES:
        last = next((node for node, _ in last.next_functions if node is not None), None)
    link = ENDINGS.get(_operation(last), Link.LOGIT)
    return Link.LOGIT if loss == "log" and link == Link.MEAN else link


def means(outputs: Tensor, link: int) -> Tensor:
    if link == Link.LOGIT:
        return outputs.sigmoid()
    return outputs.exp() if link == Link.LOG_MEAN else outputs


def mean_loss(loss: Loss, link: int, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of (B,) outputs, in at least float32."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    targets = targets.to(outputs.dtype)
    if callable(loss):
        return loss(outputs, targets).mean()
    if link == Link.MEAN:
        return functional.mse_loss(outputs, targets)
    logits = outputs if link == Link.LOGIT else means(outputs, link).logit(1e-7)
    return functional.binary_cross_entropy_with_logits(logits, targets)


def _operation(node: Any) -> str:
    return "" if node is None else node.name().partition("Backward")[0]


def _implied_by(loss: Callable[[Tensor, Tensor], Tensor]) -> Link:
    """A loss is least where the output stands for the target. Try each link at one target."""
    target, values = 0.3, {}
    outputs = {Link.MEAN: target, Link.LOGIT: math.log(target / (1 - target))}
    for link, output in (outputs | {Link.LOG_MEAN: math.log(target)}).items():
        try:
            value = loss(torch.full((2,), output), torch.full((2,), target))
        except RuntimeError:  # as a loss of probabilities does, below 0
            continue
        if not isinstance(value, Tensor):
            raise ValueError(f"loss: expected a function that gives a tensor, got {value!r:.60}")
        values[link] = value.mean().nan_to_num(math.inf).item()
    return min(values, key=values.__getitem__, default=Link.MEAN)
