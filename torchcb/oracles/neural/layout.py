"""Where the rounds and the actions are in a tensor from inside a module.

Two small calls show it, one on 3 rounds of 2 actions and one on 2 rounds of 1.
"""

from typing import Literal

import torch
from torch import Tensor

from torchcb.oracles.neural.calling import Parts, count_rows, of_actions

#: (B, ...), (B, K, ...) and (B K, ...).
Layout = Literal["rounds", "actions", "pairs"]


def probes(parts: Parts) -> tuple[Parts, Parts]:
    """The inputs of those two calls, from a batch's first rows and actions."""

    def sample(part: Tensor, rounds: int, actions: int | None) -> Tensor:
        part = part[torch.arange(rounds, device=part.device) % count_rows(parts)]
        if actions is None:
            return part
        return part[:, torch.arange(actions, device=part.device) % part.shape[1]]

    large, small = (
        {
            name: sample(p, rounds, actions if of_actions(name) else None)
            for name, p in parts.items()
        }
        for rounds, actions in ((3, 2), (2, 1))
    )
    return large, small


def layout_of(large: Tensor, small: Tensor) -> Layout | None:
    """From the same tensor in both calls. None if it does not start with the rounds."""
    if (large.shape[:2], small.shape[:2]) == ((3, 2), (2, 1)):
        return "actions" if large.shape[2:] == small.shape[2:] else None
    if large.shape[1:] != small.shape[1:] or small.shape[:1] != (2,):
        return None
    return "rounds" if len(large) == 3 else "pairs" if len(large) == 6 else None
