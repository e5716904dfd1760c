"""Taking an update back. Each function adds to an `ExitStack`, which a failure unwinds."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor


def keep_entries(undo: ExitStack, *tables: Any) -> None:
    """Have `undo` give these dicts back the entries that they have now."""

    def restore(entries: list[dict]) -> None:
        for table, before in zip(tables, entries, strict=True):
            table.clear()
            table.update(before)

    undo.callback(restore, [dict(table) for table in tables])


def keep_values(undo: ExitStack, tensors: Sequence[Tensor]) -> None:
    """Have `undo` give these tensors back the values that they have now."""
    if tensors := [tensor.detach() for tensor in tensors]:
        undo.callback(torch._foreach_copy_, tensors, [tensor.clone() for tensor in tensors])
