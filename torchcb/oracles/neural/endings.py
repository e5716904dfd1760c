"""A module's last operation, as the autograd graph of its outputs shows it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

#: Operations that leave the values as they are.
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice", "Cat"}
RESHAPES |= {"T", "Transpose", "Permute", "Expand", "Clone", "ToCopy", "Alias", "Stack"}
#: Operations that scale or shift their one argument that trains.
ARITHMETIC = {"Add", "Sub", "Rsub", "Mul", "Div", "Neg"}
#: Activations whose values lie between this number and 1.
LOWEST = {"Sigmoid": 0, "Softmax": 0, "Tanh": -1}


def last_operation(outputs: Tensor) -> str:
    """Autograd's name for it, such as "Sigmoid"."""
    node = outputs.grad_fn
    while _operation(node) in RESHAPES:
        node = next(iter(_sources(node)), None)
    return _operation(node)


def bounds(outputs: Tensor) -> tuple[float, float] | None:
    """The mean least and greatest values of outputs such as `1 + 4 * sigmoid(z)`, or None.

    They are affine in the activation, so its value and their slope give them at its two ends.
    """
    nodes = [*dict.fromkeys(_before_arithmetic(outputs.grad_fn))]
    if not all(_operation(node) in LOWEST for node in nodes):
        return None
    edges = [GradientEdge(node, 0) for node in nodes]
    slopes = torch.autograd.grad(outputs, edges, torch.ones_like(outputs), retain_graph=True)
    low = high = outputs.detach().double().sum()
    for node, slope in zip(nodes, slopes, strict=True):
        value = node._saved_result.detach().double()
        one, other = slope * (LOWEST[_operation(node)] - value), slope * (1 - value)
        low, high = low + one.minimum(other).sum(), high + one.maximum(other).sum()
    return low.item() / outputs.numel(), high.item() / outputs.numel()


def _before_arithmetic(node: Any) -> list[Any]:
    """The nodes from which this one is made by reshaping, and by constant scales and shifts."""
    name = _operation(node)
    affine = name in ARITHMETIC and len(_sources(node)) == 1
    if name in RESHAPES or (affine and (name != "Div" or node.next_functions[0][0])):
        return [found for source in _sources(node) for found in _before_arithmetic(source)]
    return [node]


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _operation(node: Any) -> str:
    return "" if node is None else node.name().partition("Backward")[0]
