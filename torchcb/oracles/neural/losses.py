"""The loss that a network trains on, and the link from its outputs to mean rewards."""

import math
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from torchcb.core.checks import check_choice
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


def check_loss(loss: Loss) -> None:
    """Refuse an unknown name, or a function under which other rows decide which way one moves."""
    if callable(loss):
        for output, target in ((0.4, 0.7), (0.6, 0.3)):
            others = product((0.05, 0.95), (0.0, 1.0))
            signs = {_slope_sign(loss, [output, o], [target, t]) for o, t in others}
            if signs >= {-1, 1}:
                raise ValueError(
                    "loss: expected one that scores each row by itself, such as "
                    f"binary_cross_entropy_with_logits, got {_name(loss)}, which compares rows: "
                    "it is given the played action's output in each round, not one round's outputs"
                )
    elif loss is not None:
        check_choice("loss", loss, ["square", "log"])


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


def _name(loss: Any) -> str:
    return getattr(loss, "__name__", type(loss).__name__)


def _slope_sign(loss: Callable[..., Any], outputs: list[float], targets: list[float]) -> float:
    """The sign of the loss's slope in the first output, or 0 if it has none here."""
    with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
        given = torch.tensor(outputs, requires_grad=True)
        if isinstance(value := loss(given.clone(), torch.tensor(targets)), Tensor):
            return torch.autograd.grad(value.mean(), given)[0][0].sign().item()
    return 0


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
