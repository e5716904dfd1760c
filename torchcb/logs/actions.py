"""A log's K axis: which action each place stands for, and moves from one order to another."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchcb.core import pick
from torchcb.core.checks import check_count, check_shape
from torchcb.core.memory import check_memory
from torchcb.core.records import is_shared
from torchcb.data import Column
from torchcb.data.columns import counted
from torchcb.logs.fields import MAX_ACTIONS, name_actions, numbered, refuse_strays, rename


def read_actions(
    played: Column,
    actions: int | Sequence[object] | None,
    matrices: Mapping[str, Tensor],
    propensity: Tensor | None,
    rows: int,
) -> tuple[list[str], Tensor]:
    """The names of the actions, and each row's index into them. The matrices must have K."""
    if len(played.values) != rows:
        raise ValueError(f"action: expected {counted(rows, 'row')}, got {len(played.values)}")
    known, count = None, next((matrix.shape[1] for matrix in matrices.values()), None)
    if isinstance(actions, int | np.integer):
        known = numbered(min(check_count("actions", actions), MAX_ACTIONS + 1))
    elif actions is not None and len(set(known := list(map(str, actions)))) < len(known):
        raise ValueError(f"actions: expected different names, got {known!r:.60}")
    names = name_actions(played, count) if known is None else known
    if known is None and count != len(names) and propensity is not None:
        refuse_strays(played, propensity.numpy(force=True))
    if known is None and count is None and len(names) == 1:
        raise ValueError(
            f"column {played.name!r}: expected 2 or more actions, got only "
            f"{names[0]!r}; pass actions (--actions) to name them all"
        )
    if len(names) > MAX_ACTIONS:
        raise ValueError(f"column {played.name!r}: expected at most {MAX_ACTIONS:,} actions")
    action = torch.from_numpy(rename(played, names))
    for name, matrix in matrices.items():
        check_shape(name, matrix, (rows, len(names), *["d'"] * (matrix.ndim - 2)))
    return names, action


def renamed(
    parts: Mapping[str, Tensor], column: str, old: list[str], new: list[str]
) -> dict[str, Tensor]:
    """A log's (n,) indices and (n, K, ...) matrices, for other names that cover those played."""
    moved, places = {}, {action: place for place, action in enumerate(old)}
    for name, part in parts.items():
        if part.ndim == 1:
            indices = Column(column if name == "action" else "target", part.numpy(), old)
            moved[name] = torch.from_numpy(rename(indices, new))
        elif set(new) != set(old):
            raise ValueError(f"{name}: expected an entry for each of {new}")
        else:
            rows = part[:1] if is_shared(part) else part
            moved[name] = rows[:, [places[action] for action in new]].expand(part.shape)
    return moved


def spread(
    parts: Mapping[str, Tensor], places: Tensor, offered: Tensor, count: int
) -> dict[str, Tensor]:
    """The same for a catalogue of `count` actions, with a mask for those that are not on offer.

    Args:
        places: (n, K) the index in the catalogue of each row's actions.
        offered: (n, K) False for padding.
    """
    request = f"{len(places):,} rows of {count:,} actions"
    check_memory("log", request, 8 * len(places) * count * len(parts), "use torchcb.Bandit()")
    moved, where = {}, (offered.nonzero()[:, 0], places[offered])
    for name, part in ({"mask": offered} | dict(parts)).items():
        if part.ndim == 1:
            moved[name] = pick(places, part)
        else:
            moved[name] = part.new_zeros(len(part), count, *part.shape[2:])
            moved[name][where] = part[offered]
    return moved
