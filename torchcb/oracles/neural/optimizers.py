"""Gradient steps, and the means to take them back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcb.core import Stateful

OptimizerChoice = Literal["adam", "adamw", "sgd", "rmsprop"] | Callable[..., Optimizer]

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}


def build_optimizer(choice: OptimizerChoice, module: nn.Module, lr: float) -> Optimizer:
    parameters = [*module.parameters()]
    if not callable(choice):
        fused = choice in ("adam", "adamw") and _fusable(parameters)  # several times faster
        return OPTIMIZERS[choice](parameters, lr=lr, **({"fused": True} if fused else {}))
    optimizer = choice(parameters, lr=lr)
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "optimizer: expected a torch optimizer that steps without a closure, "
            f"got {type(optimizer).__name__}"
        )
    return optimizer


def prepare(optimizer: Optimizer) -> None:
    """Drop any gradients left by others, and the fused kernels if a layout has changed."""
    _clear_gradients(optimizer)
    for group in optimizer.param_groups:
        if group.get("fused"):
            moments = [state["exp_avg"] for state in optimizer.state.values() if "exp_avg" in state]
            group["fused"] = _fusable([*group["params"], *moments])


def _fusable(tensors: Sequence[Tensor]) -> bool:
    """The fused kernels are silently wrong for a strided tensor, and refuse a complex one."""
    return all(
        not nn.parameter.is_lazy(tensor) and tensor.is_contiguous() and tensor.is_floating_point()
        for tensor in tensors
    )


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """Take one step, and leave no gradients behind."""
    try:
        loss.backward()
        if not isinstance(optimizer, torch.optim.SparseAdam):  # most others need dense gradients
            for parameter in _parameters(optimizer):
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
        optimizer.step()
    finally:
        _clear_gradients(optimizer)


def _clear_gradients(optimizer: Optimizer) -> None:
    """`zero_grad` without its profiler hooks, which weigh on a small network's step."""
    for parameter in _parameters(optimizer):
        parameter.grad = None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def snapshot(
    module: nn.Module, tensors: Iterable[Tensor] = (), optimizer: Optimizer | None = None
) -> Callable[[], None]:
    """A function that puts back what the module and the optimizer hold now.

    Counters and buffers that are replaced come back by themselves. Only `tensors` and the
    optimizer's are copied, so no others may change in place.
    """
    layers, tensors = [*module.modules()], [*tensors]
    tables: list[Any] = [layer._buffers for layer in layers]
    tables += [vars(layer) for layer in layers if isinstance(layer, Stateful)]
    if optimizer is not None:
        states = optimizer.state.values()
        tables += [optimizer.state, *states, *optimizer.param_groups]
        tensors += [slot for state in states for slot in state.values() if isinstance(slot, Tensor)]
    with torch.no_grad():
        entries, copies = [dict(table) for table in tables], [tensor.clone() for tensor in tensors]

    @torch.no_grad()
    def restore() -> None:
        for table, before in zip(tables, entries, strict=True):
            table.clear()
            table.update(before)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    return restore
