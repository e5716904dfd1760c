"""Dicts of tensors in a ledger's log, which has a column for each tensor, such as "x.user"."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcb.core.memory import check_memory
from torchcb.core.tensor_dict import STRUCTURED, TensorDict, nested
from torchcb.logs.fields import dense, holds_lists


def is_tensor(name: str) -> bool:
    role, dot, _ = name.partition(".")
    return bool(dot) and role in STRUCTURED


def take_dicts(columns: dict[str, np.ndarray]) -> dict[str, TensorDict]:
    """Take such columns out, as the arguments `features` and `action_features` of `Log`."""
    tensors = {name: _padded(name, columns.pop(name)) for name in [*filter(is_tensor, columns)]}
    return {"features" if role == "x" else role: part for role, part in nested(tensors).items()}


def _padded(name: str, cells: np.ndarray) -> Tensor:
    """(n, ...) with zeros after each row, up to the largest along every axis."""
    try:
        rows = [*map(dense, cells)] if holds_lists(cells) else [*dense(cells)]
        shapes = np.array([*{row.shape for row in rows}], np.int64)
        kind = np.result_type(*{row.dtype for row in rows if row.size} or [float])
        if kind.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise ValueError(f"column {name!r}: expected numbers, with the same axes a row") from None
    shape = len(rows), *shapes.max(0).tolist()
    check_memory(f"column {name!r}", f"rows padded to {shape}", math.prod(shape) * kind.itemsize)
    padded = np.zeros(shape, kind)
    for index, row in enumerate(rows):
        padded[index : index + 1, *map(slice, row.shape)] = row
    return torch.from_numpy(padded)
