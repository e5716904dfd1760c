"""A slate in a ledger: each place waits for its own reward, under the slate's id and its number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Decision
from torchcb.core.checks import as_tensor, check_count, check_finite, check_shape
from torchcb.serving.errors import BadRequest
from torchcb.serving.store import Store

SEPARATOR = "#"


def place_id(id: str, place: int | None) -> str:
    return id if place is None else f"{id}{SEPARATOR}{place}"


def place_ids(ids: Sequence[str], slots: int | None) -> list[str]:
    """The ids of all the places of these rounds, slate after slate."""
    if slots is None:
        return list(ids)
    return [place_id(id, place) for id in ids for place in range(slots)]


def slate_of(id: str) -> str:
    return id.rpartition(SEPARATOR)[0]


def rounds_of(places: Decision) -> tuple[Decision, int | None]:
    """Of the rows that one call decided: a row for each round, and the call's `slots`."""
    if (place := places.extras.get("place")) is None:
        return places, None
    return places[place == 0], int(place.max()) + 1


def by_place(ids: list[str], reward: Any, place: Any) -> tuple[list[str], Tensor]:
    """The ids that rewards are for, and those rewards. Only a place's may be NaN, for not seen."""
    given = [reward] if reward is None else reward
    rewards = torch.atleast_1d(as_tensor("reward", given, "cpu", dtype=torch.float64))
    places = list(place) if isinstance(place, list | tuple) else [place] * len(ids)
    if len(places) != len(ids):
        raise ValueError(
            f"place: expected one, or one for each of {len(ids)} ids, got {len(places)}"
        )
    if place is None and (rewards.ndim == 2 or len(ids) == 1 < len(rewards)):
        check_shape("reward", rewards := torch.atleast_2d(rewards), (len(ids), "m"))
        places = [*range(rewards.shape[1])] * len(ids)
        ids, rewards = [id for id in ids for _ in range(rewards.shape[1])], rewards.flatten()
    check_shape("reward", rewards, (len(ids),))
    placed = rewards.new_tensor([each is not None for each in places], dtype=torch.bool)
    check_finite("reward", rewards.masked_fill(placed & rewards.isnan(), 0))
    numbers = (None if each is None else check_count("place", each, minimum=0) for each in places)
    return list(map(place_id, ids, numbers)), rewards


def check_kinds(ignored: list[str], store: Store) -> None:
    """Refuse a reward that would be lost only because it names a place, or names none."""
    for id in ignored:
        if store.is_open(place_id(id, 0)):
            raise BadRequest(f"reward: {id!r:.80} is a slate; expected the place that earned it")
        if SEPARATOR in id and store.is_open(slate := slate_of(id)):
            raise BadRequest(
                f"reward: {slate!r:.80} is no slate; expected one number, and no place"
            )
