"""Named actions, for an agent that knows its actions by their index in a catalogue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchcb.agents.growth import with_more_actions
from torchcb.core import Context, Decision, pick
from torchcb.core.requests import Action, name_key, name_of

Answers = dict[str, Tensor]


def needs_view(schema: Any, context: Context, catalogue: list[str] | None = None) -> bool:
    """Whether the rounds name their own actions, or were played under another catalogue."""
    if not (schema and schema.actions):
        return False
    return context.requests is not None or bool(catalogue and catalogue != schema.actions)


@contextmanager
def admitting(
    agent: Any, context: Context, catalogue: list[str] | None = None
) -> Iterator["CatalogueView"]:
    """Take the new names into the agent's catalogue, unless what follows fails."""
    if (grown := _knowing(agent, context, catalogue)) is agent:
        yield CatalogueView(context, agent.schema, catalogue)
        return
    before = dict(vars(agent))
    vars(agent).update(vars(grown) | {"mutex": agent.mutex})
    try:
        yield CatalogueView(context, agent.schema, catalogue)
    except BaseException:
        vars(agent).update(before)
        raise


def ask(agent: Any, context: Context, question: Callable[[Any, Context], Answers]) -> Answers:
    """(B, K, ...) answers in the context's order of actions. A copy takes any new names."""
    if not needs_view(agent.schema, context):
        return question(agent, context)
    agent = _knowing(agent, context, None)
    view = CatalogueView(context, agent.schema)
    return {name: view.offered(part) for name, part in question(agent, view.context).items()}


class CatalogueView:
    """Rounds that offer some of a schema's actions, in any order, as its agent sees them.

    Attributes:
        context: The same rows with all the catalogue's actions, and a mask.
        places: (B, K) each offered action's index in the catalogue. Padding repeats the first.
    """

    def __init__(self, context: Context, schema: Any, catalogue: list[str] | None = None) -> None:
        index = {name: place for place, name in enumerate(schema.actions)}
        offers = _offers(context, catalogue)
        distinct = {id(offer): offer for offer in offers}
        most = max(map(len, offers)) if context.mask is None else context.mask.shape[1]
        rows = {key: [index[name] for name in _names(offer)] for key, offer in distinct.items()}
        rows = {key: row + row[:1] * (most - len(row)) for key, row in rows.items()}
        self.places = torch.tensor([rows[id(offer)] for offer in offers], device=context.device)
        self.given, self.size = context, len(index)
        mask = torch.ones_like(self.places) if context.mask is None else context.mask.long()
        allowed = self._spread(mask).bool()
        self.context = schema.catalogued(context, None if allowed.all() else allowed)

    def offered(self, values: Tensor) -> Tensor:
        """(B, catalogue, ...) -> (B, K, ...), with 0 for padding."""
        taken = values[torch.arange(len(values), device=values.device)[:, None], self.places]
        if (mask := self.given.mask) is None:
            return taken
        return taken * mask.view(*mask.shape, *[1] * (taken.ndim - 2))

    def as_offered(self, own: Decision) -> Decision:
        """The agent's decision, with the actions in the order of the offers."""
        shape = len(own), self.size
        extras = {n: self.offered(e) if e.shape == shape else e for n, e in own.extras.items()}
        matches = self.places.unsqueeze(2) == own.action.view(len(own), 1, -1)
        action = matches.byte().argmax(1).view_as(own.action)
        probs = self.offered(own.probs.movedim(-1, 1)).movedim(1, -1)  # a slate's are (B, m, K)
        return Decision(self.given, action, own.propensity, probs, extras)

    def own(self, offered: Decision) -> Decision:
        """The inverse of `as_offered`."""
        shape = self.places.shape
        extras = {n: self._spread(e) if e.shape == shape else e for n, e in offered.extras.items()}
        action, probs = pick(self.places, offered.action), self._spread(offered.probs)
        return Decision(self.context, action, offered.propensity, probs, extras)

    def _spread(self, values: Tensor) -> Tensor:
        values = values if self.given.mask is None else values.where(self.given.mask, 0)
        return values.new_zeros(len(values), self.size).scatter_add_(1, self.places, values)


def _knowing(agent: Any, context: Context, catalogue: list[str] | None) -> Any:
    """The agent if it knows every name on offer, or else a copy that does."""
    known = set(agent.schema.actions)
    new: dict[str, Action] = {}
    for offer in {id(offer): offer for offer in _offers(context, catalogue)}.values():
        new |= {n: action for n, action in zip(_names(offer), offer, strict=True) if n not in known}
    if not new:
        return agent
    original = len(agent.schema.own_actions)
    schema = replace(agent.schema, actions=[*agent.schema.actions, *new], original=original)
    grown = with_more_actions(agent, len(schema.actions), next(iter(new))).to(agent.device)
    grown.schema = schema
    return grown


def _offers(context: Context, catalogue: list[str] | None) -> list[list[Any]]:
    return (
        [catalogue or []] * len(context) if context.requests is None else context.requests.actions
    )


def _names(offer: list[Action]) -> list[str]:
    for action in offer:
        if isinstance(action, dict) and not name_key(action):
            raise ValueError(f"actions: expected a name under 'id' or 'name', got {action!r:.60}")
    return [str(name_of(action, place)) for place, action in enumerate(offer)]
