"""State that a user's class keeps in plain attributes, which nn.Module would leave unsaved."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

#: Begins their keys in a `state_dict`.
PREFIX = "_loose."


def is_array(value: Any) -> bool:
    return type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def pack(value: Any) -> tuple[str, Tensor]:
    """The kind of an array or a number, and its value as a tensor."""
    if isinstance(value, Tensor):
        return "tensor", value.detach()
    return "array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))


def unpack(kind: str, saved: Tensor, present: Any) -> Any:
    """What `pack` was given. Weights are filled in place, since an optimizer refers to them."""
    if kind != "tensor":
        return saved.item() if kind == "number" else saved.cpu().numpy().copy()
    if not isinstance(present, Tensor):
        return saved.clone()
    if present.requires_grad and present.is_leaf and present.shape == saved.shape:
        present.detach().copy_(saved)
        return present
    return saved.to(present.device, copy=True)
