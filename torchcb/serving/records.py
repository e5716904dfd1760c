"""Columns of tensors as rows of bytes, each of one size."""

import json
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def to_table(columns: Mapping[str, Tensor], axes: int = 1) -> tuple[str, np.ndarray]:
    """A layout, and a structured array with a record for each index of the first `axes`.

    The layout is JSON that lists the name, type and shape of each of a record's fields.
    """
    arrays = {name: _as_array(column) for name, column in columns.items()}
    layout = json.dumps([(name, a.dtype.str, a.shape[axes:]) for name, a in arrays.items()])
    table = np.empty(next(iter(arrays.values())).shape[:axes], record_type(layout))
    for name, part in arrays.items():
        table[name] = part
    return layout, table


def from_table(table: np.ndarray) -> dict[str, Tensor]:
    return {name: torch.from_numpy(table[name].copy()) for name in table.dtype.names or ()}


@lru_cache(maxsize=1024)
def record_type(layout: str) -> np.dtype:
    return np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(layout)])


def _as_array(column: Tensor) -> np.ndarray:
    return (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
