"""What was answered to requests that came with the caller's own id, for when they come again."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from torchcb.core import Requests
from torchcb.serving.errors import Conflict
from torchcb.serving.named import DefaultOffer
from torchcb.serving.store import Store


class Answer(NamedTuple):
    """A decision's id, the name of its action, and the probability with which that was drawn.

    A slate has a list of each.
    """

    id: str
    action: str | int | list[str | int]
    propensity: float | list[float]


class Retries:
    """Tells the new among some requests from those that have had their answer.

    Attributes:
        answers: Each request's, or None if it is new.
        new: The places of the new ones. Of several with one id, only the first is new.
    """

    def __init__(
        self, store: Store, requests: Requests, ids: Sequence[str | None], slots: int | None
    ) -> None:
        self.store, self.digests = store, {}
        self.answers: list[Answer | None] = [None] * len(ids)
        self.repeats: dict[int, int] = {}
        firsts: dict[str, int] = {}
        for place, id in enumerate(ids):
            if id is None:
                continue
            digest = _digest(requests.rows[place], requests.actions[place], slots)
            self.digests[place] = digest
            first, known = firsts.setdefault(id, place), store.answer(id)
            if digest != (known[0] if known else self.digests[first]):
                raise Conflict(f"id: {id!r:.80} was used for another context or other actions")
            if known:
                self.answers[place] = Answer(id, *json.loads(known[1]))
            elif first != place:
                self.repeats[place] = first
        unanswered = (place for place, answer in enumerate(self.answers) if answer is None)
        self.new = [place for place in unanswered if place not in self.repeats]

    def remember(self, answers: Sequence[Answer], most: int) -> None:
        """Take the answers to the new requests, within the transaction that makes them pending."""
        own = []
        for place, answer in zip(self.new, answers, strict=True):
            self.answers[place] = answer
            if place in self.digests:
                own.append((answer.id, self.digests[place], json.dumps(answer[1:])))
        for place, first in self.repeats.items():
            self.answers[place] = self.answers[first]
        if own:
            self.store.add_answers(own, most)


def _digest(row: object, offer: object, slots: int | None) -> bytes:
    request = row, None if isinstance(offer, DefaultOffer) else offer
    text = json.dumps((*request, slots) if slots else request, sort_keys=True, check_circular=False)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()
