"""The loss that a network trains on, and the link from its outputs to mean rewards."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from torchcb.oracles.neural.endings import bounds, last_operation

Loss = Literal["square", "log"] | Callable[[Tensor, Tensor], Tensor] | None


class Link(IntEnum):
    """What a module's outputs stand for. Files hold these numbers."""

    UNKNOWN = 0
    MEAN = 1
    LOGIT = 2
    PROBABILITY = 3
    LOG_MEAN = 4
    REWARD = 5  # a mean in the reward's own unit, whatever `rescale` says


#: What a module gives if this is its last operation, as autograd names it. Otherwise, logits.
ENDINGS = {
    **dict.fromkeys(["Sigmoid", "Softmax"], Link.PROBABILITY),
    **dict.fromkeys(["LogSigmoid", "LogSoftmax"], Link.LOG_MEAN),
    **dict.fromkeys(["Tanh", "Relu", "Softplus", "Exp", "Abs", "Clamp", "ClampMin"], Link.MEAN),
    **dict.fromkeys(["Hardtanh", "Hardsigmoid", "LeakyRelu", "Elu", "Gelu", "Silu"], Link.MEAN),
}
#: Bounds count as equal within this, which allows for bfloat16.
SLACK = 0.02


def choose_link(loss: Loss, outputs: Tensor, rescale: bool) -> Link:
    """The link for a loss, and for a module that gave these outputs with their autograd graph."""
    if callable(loss):
        link = _implied_by(loss)
    elif loss == "square" or not rescale:
        link = Link.MEAN
    else:
        link = ENDINGS.get(last_operation(outputs), Link.LOGIT)
    if loss == "log":
        return Link.LOGIT if link == Link.MEAN else link
    if link != (Link.LOGIT if loss is None else Link.MEAN) or not (ends := bounds(outputs)):
        return link
    low, high = ends
    if low > -SLACK and high < 1 + SLACK:
        return Link.MEAN
    if loss is None:  # logits may be capped, as by `c * tanh(z)`
        return link if abs(low + high) < SLACK * high else Link.REWARD
    return link if low < SLACK and high > 1 - SLACK else Link.REWARD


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
    if link in (Link.MEAN, Link.REWARD):
        return functional.mse_loss(outputs, targets)
    logits = outputs if link == Link.LOGIT else means(outputs, link).logit(1e-7)
    return functional.binary_cross_entropy_with_logits(logits, targets)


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
