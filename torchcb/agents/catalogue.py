"""Named actions, for an agent that knows its actions by their index in a catalogue."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcb.core import Context, Decision, Spec, Stateful, pick
from torchcb.core.requests import MAX_ACTIONS, Action, name_of
from torchcb.oracles import Oracle


def new_names(context: Context, schema: Any, catalogue: list[str] | None = None) -> list[str]:
    """The names on offer that the schema lacks."""
    known, offers = set(schema.actions), {id(o): o for o in _offers(context, catalogue)}
    names = (name for offer in offers.values() for name in _names(offer))
    return [name for name in dict.fromkeys(names) if name not in known]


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
        extras = {
            n: self.offered(e) if e.shape == own.probs.shape else e for n, e in own.extras.items()
        }
        action = (self.places == own.action.unsqueeze(1)).byte().argmax(1)
        return Decision(self.given, action, own.propensity, self.offered(own.probs), extras)

    def own(self, offered: Decision) -> Decision:
        """The inverse of `as_offered`."""
        shape = self.places.shape
        extras = {n: self._spread(e) if e.shape == shape else e for n, e in offered.extras.items()}
        action, probs = pick(self.places, offered.action), self._spread(offered.probs)
        return Decision(self.context, action, offered.propensity, probs, extras)

    def _spread(self, values: Tensor) -> Tensor:
        values = values if self.given.mask is None else values.where(self.given.mask, 0)
        return values.new_zeros(len(values), self.size).scatter_add_(1, self.places, values)


def with_more_actions(module: Any, actions: int, name: str) -> Any:
    """A built-in agent like this one for more actions, with all that it has learned."""
    if not (module._all_built_in and module.spec) or module.spec.action_features:
        raise ValueError(_cannot_grow(module, name))
    if actions > MAX_ACTIONS:
        raise ValueError(f"actions: expected at most {MAX_ACTIONS:,} names; use torchcb.Bandit()")
    with torch.inference_mode(False):
        grown = _rebuilt(module, actions, name)
        state, old = grown.state_dict(), module.state_dict()
        optimizers = tuple(
            f"{place}.{key}.".lstrip(".")
            for place, part in module.named_modules()
            for key, value in vars(part).items()
            if isinstance(value, Optimizer)
        )
        for key, learned in old.items():
            if key in state and _fits_within(learned, state[key]):
                state[key] = state[key].to(learned, copy=True)
                state[key][tuple(map(slice, learned.shape))] = learned
            elif key in state or not key.startswith(optimizers):  # those start their moments anew
                state[key] = learned
        try:
            grown.load_state_dict(state)
        except ValueError as error:
            raise ValueError(_cannot_grow(module, name)) from error
    for part in grown.modules():
        if isinstance(part, Oracle):
            part.after_growth()
    return grown


def _rebuilt(value: Any, actions: int, name: str) -> Any:
    """As its constructor leaves it, with every spec within it changed."""
    if isinstance(value, Spec):
        return replace(value, actions=actions)
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(part, actions, name) for part in value)
    if isinstance(value, Stateful):
        names = inspect.signature(type(value)).parameters
        kept = {key: getattr(value, key) for key in names if hasattr(value, key)}
        return type(value)(**{key: _rebuilt(part, actions, name) for key, part in kept.items()})
    if isinstance(value, nn.Module):
        raise ValueError(_cannot_grow(value, name))
    return value


def _fits_within(small: Tensor, large: Tensor) -> bool:
    same_axes = small.ndim == large.ndim and small.shape != large.shape
    return same_axes and all(a <= b for a, b in zip(small.shape, large.shape, strict=True))


def _cannot_grow(module: nn.Module, name: str) -> str:
    return (
        f"actions: {name!r} is new, and this {type(module).__name__} has a fixed number of "
        "actions; use one of torchcb's own oracles, or torchcb.Bandit()"
    )


def _offers(context: Context, catalogue: list[str] | None) -> list[list[Any]]:
    return (
        [catalogue or []] * len(context) if context.requests is None else context.requests.actions
    )


def _names(offer: list[Action]) -> list[str]:
    return [str(name_of(action, place)) for place, action in enumerate(offer)]
