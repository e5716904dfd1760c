"""Calling a user's module on the parts of a context, and telling when what it gives is wrong."""

import inspect
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchcb.core import Context, pick
from torchcb.core.checks import check_rows
from torchcb.core.tensor_dict import TensorDict, nested

#: (B, ...) tensors by name, as in `Context.tensors`. The names of (B, K, ...) ones start "action_".
Parts = dict[str, Tensor]

POSITIONAL = ("x", "action_features")
#: A module gets each of these that its `forward` names.
KEYWORDS = ("tokens", "token_values", "action_tokens", "action_token_values", "text", "action_text")
#: Training has diverged once a typical output is this many times the inputs and the targets.
RUNAWAY = 1e4


def argument_names(module: nn.Module) -> list[str]:
    try:
        return [*inspect.signature(module.forward).parameters]
    except ValueError:  # TorchScript gives no signature
        return []


def wanted_parts(context: Context, names: list[str], dtype: torch.dtype) -> Parts:
    """What a module with these argument names gets of a context, with floats in `dtype`."""
    given = context.tensors()
    keywords = [name for name in KEYWORDS if name in names and name in given]
    wanted = keywords if names and names[0] in keywords else [*POSITIONAL, *keywords]
    parts = {
        n: _checked_cast(n, part, dtype)
        for n, part in given.items()
        if n.partition(".")[0] in wanted
    }
    if not parts:
        raise ValueError(
            "x: expected x or action_features for the module, or tokens that its forward names, "
            "got none of them"
        )
    return parts


def cast(part: Tensor, dtype: torch.dtype) -> Tensor:
    return part if part.dtype == dtype or not part.is_floating_point() else part.to(dtype)


def _checked_cast(name: str, part: Tensor, dtype: torch.dtype) -> Tensor:
    if (rounded := cast(part, dtype)) is part:
        return part
    if (
        name.partition(".")[0] in POSITIONAL
        and torch.finfo(dtype).eps > torch.finfo(part.dtype).eps
    ):
        expected = (
            f"whole numbers that the module's {dtype} can hold (pass ids as integers, as in "
            "{'id': ids, 'dense': floats}, and scale or cast large measurements)"
        )
        check_rows(name, part, (rounded == part) | (part.frac() != 0), expected)
    return rounded


def of_actions(name: str) -> bool:
    return name.startswith("action_")


def count_scored(parts: Parts) -> int | None:
    """K, where the module scores actions by what it is given of them."""
    return next((part.shape[1] for name, part in parts.items() if of_actions(name)), None)


def count_rows(parts: Parts) -> int:
    return next(iter(parts.values())).shape[0]


def rows_of(parts: Parts, rows: Tensor | slice) -> Parts:
    if isinstance(rows, slice) and not rows.start and rows.stop >= count_rows(parts):
        return parts
    return {name: part[rows] for name, part in parts.items()}


def copied(parts: Parts) -> Parts:
    """What a module may be given, since it may change its inputs in place."""
    return {name: part.clone() for name, part in parts.items()}


def played_parts(parts: Parts, action: Tensor) -> Parts:
    """The parts with (B, 1, ...) for the played action in place of (B, K, ...)."""
    return {n: pick(p, action).unsqueeze(1) if of_actions(n) else p for n, p in parts.items()}


def call(module: nn.Module, parts: Parts, names: Sequence[str] = ()) -> Tensor:
    """`module(x)` or `module(x, action_features)`, and any keywords. Dotted names make dicts."""
    arguments = {n: p.tensors if isinstance(p, TensorDict) else p for n, p in nested(parts).items()}
    keywords = {name: arguments[name] for name in KEYWORDS if name in arguments}
    if "action_features" in arguments:
        outputs = module(arguments.get("x"), arguments["action_features"], **keywords)
    elif names and names[0] in keywords:
        outputs = module(**keywords)
    else:
        outputs = module(arguments.get("x"), **keywords)
    if not isinstance(outputs, Tensor):
        raise ValueError(f"the module's output: expected a tensor, got a {type(outputs).__name__}")
    return outputs


def check_apart(alone: Tensor, together: Tensor) -> None:
    """Refuse (B,) scores that change when the other actions are left out."""
    if not agree(alone, together):
        raise ValueError(
            "module: expected each action's score to depend on its own features alone, "
            "got another score when the other actions were left out"
        )


def agree(one: Tensor, other: Tensor) -> bool:
    """Whether two outputs differ by no more than rounding."""
    slack = max(1e-2, 4 * torch.finfo(one.dtype).eps)
    size = other.abs().max().item()
    return one.shape == other.shape and torch.allclose(one, other, rtol=0, atol=slack * size + 1e-6)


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
