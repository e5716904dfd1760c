"""DSJSON, which Vowpal Wabbit reads with --dsjson: one decision a line, joined to its reward.

The labels are read at once, and every line must be whole JSON. Features are parsed as they are
asked for.
"""

import math
from array import array
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from torchcb.core import Requests
from torchcb.core.inputs import LARGEST
from torchcb.core.requests import MAX_ACTIONS, plain
from torchcb.logs.formats.lines import Lines
from torchcb.logs.formats.namespaces import as_action, from_json
from torchcb.logs.raw import RawRows, padded
from torchcb.logs.times import as_seconds

Place = Annotated[int, msgspec.Meta(ge=0, le=MAX_ACTIONS)]


class Unread(msgspec.Struct, gc=False):
    """An object, whatever its keys."""


class Offer(msgspec.Struct, gc=False):
    actions: Annotated[list[Unread], msgspec.Meta(max_length=MAX_ACTIONS)] = msgspec.field(
        name="_multi", default_factory=list
    )
    slots: Any = msgspec.field(name="_slots", default=None)


class Event(msgspec.Struct, gc=False):
    """A line, without its features. `a` ranks the actions from 1, and `p` has their chances."""

    c: Offer = msgspec.field(default_factory=Offer)
    a: list[Place] = []
    p: list[float] = []
    pdrop: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    time: str | None = msgspec.field(name="Timestamp", default=None)
    cost: Annotated[float, msgspec.Meta(ge=-LARGEST, le=LARGEST)] | None = msgspec.field(
        name="_label_cost", default=None
    )
    probability: float | None = msgspec.field(name="_label_probability", default=None)
    index: Place | None = msgspec.field(name="_labelIndex", default=None)
    action: Place | None = msgspec.field(name="_label_Action", default=None)
    skipped: bool | None = msgspec.field(name="_skipLearn", default=None)
    continuous: Any = msgspec.field(name="_label_ca", default=None)

    def played(self) -> tuple[int, float]:
        """The place of the action among `_multi`, and its probability."""
        count, ranked = len(self.c.actions), self.action or (self.a[0] if self.a else 0)
        place = ranked - 1 if self.index is None else self.index
        if not 0 <= place < count:
            got = place if place >= 0 else "none"
            raise ValueError(
                f"expected a _labelIndex below the {count} actions in c._multi, got {got}"
            )
        chance = self.probability
        if chance is None and place + 1 in self.a[: len(self.p)]:
            chance = self.p[self.a.index(place + 1)]
        if chance is None or not 1e-37 < chance <= 1:
            raise ValueError(f"expected a _label_probability above 0 and at most 1, got {chance}")
        return place, chance


class Features(msgspec.Struct):
    """A line's features, in parts that are still text, so that equal actions are parsed once."""

    c: dict[str, msgspec.Raw]


FEATURES, ACTIONS = msgspec.json.Decoder(Features), msgspec.json.Decoder(list[msgspec.Raw])


def read(lines: Lines) -> dict[str, Any]:
    """The arguments of `Log`. An event with no cost, or with `_skipLearn`, is unlabelled."""
    decode, unlabelled = msgspec.json.Decoder(Event).decode, 0
    found, ranks, chances = array("d"), array("q"), array("d")
    for first, stop in lines.blocks():
        for number, line in enumerate(lines.span(first, stop).split(b"\n"), first):
            if not line or line.isspace():
                continue
            try:
                event = decode(line)
                if event.c.slots or event.continuous:
                    raise ValueError("expected one action of a list, got slots or a continuous one")
                if event.cost is None or event.skipped:
                    unlabelled += 1
                    continue
                count, (place, chance) = len(event.c.actions), event.played()
            except (ValueError, RecursionError) as error:
                raise lines.error(number, error) from None
            time = as_seconds(event.time) if event.time else math.nan
            found.fromlist([number, count, place, event.cost, chance, event.pdrop or 0, time])
            if len(event.a) == len(event.p) == count:
                ranks.fromlist(event.a)
                chances.fromlist(event.p)
    if not found:
        raise ValueError(f"{lines.path}: expected a _label_cost on some line, got none")
    *whole, cost, propensity, pdrop, times = np.array(found).reshape(-1, 7).T.copy()
    numbers, sizes, action = np.array(whole, np.int64)
    return {
        "features": RawRows(_Events(lines, numbers), np.arange(len(numbers)), sizes),
        "action": action,
        "reward": 0.0 - cost,
        "propensity": propensity,
        "probs": _probs(np.array(ranks) - 1, np.array(chances), sizes, action, propensity),
        "pdrop": pdrop if pdrop.any() else None,
        "time": times if np.isfinite(times).all() else None,
        "unlabelled": unlabelled,
    }


def _probs(
    places: np.ndarray,
    chances: np.ndarray,
    sizes: np.ndarray,
    action: np.ndarray,
    propensity: np.ndarray,
) -> np.ndarray | None:
    """(n, K) the logger's distributions, if every event has one that agrees with its label."""
    rows = np.arange(len(sizes))
    if len(places) != sizes.sum() or not ((places >= 0) & (places < sizes.repeat(sizes))).all():
        return None
    ordered = np.zeros(len(places))
    ordered[(sizes.cumsum() - sizes).repeat(sizes) + places] = chances
    probs = padded("probs", ordered, sizes)
    agree = np.allclose(probs[rows, action], propensity, rtol=0.005, atol=0)
    return probs if agree and np.allclose(probs.sum(1), 1, atol=0.01) else None


@dataclass(eq=False)
class _Events:
    """Parses the events on the lines `numbers`. Tags that tell the actions apart name them."""

    lines: Lines
    numbers: np.ndarray

    def __call__(self, events: np.ndarray) -> Requests:
        requests, known = Requests([], []), dict[bytes, Any]()
        for number in self.numbers[events].tolist():
            try:
                context = FEATURES.decode(self.lines.span(number, number + 1)).c
                texts = list(map(bytes, ACTIONS.decode(context.pop("_multi"))))
                shared = {key: msgspec.json.decode(value) for key, value in context.items()}
                requests.rows.append(plain(from_json(shared), "its features"))
                known |= {text: _action(text) for text in texts if text not in known}
            except (ValueError, RecursionError, OverflowError) as error:
                raise self.lines.error(number, error) from None
            tags, unnamed, named = zip(*map(known.__getitem__, texts), strict=True)
            requests.actions.append(list(named if len({*tags} - {""}) == len(tags) else unnamed))
        return requests


def _action(text: bytes) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """An action's tag or "", its columns, and those with the tag as its name."""
    features = msgspec.json.decode(text)
    columns = plain(as_action(from_json(features)), "an action")
    tag = features["_tag"] if isinstance(features.get("_tag"), str) else ""
    return tag, columns, {"id": tag} | columns
