"""Encode requests, which are raw rows and named actions, as contexts."""

import json
import marshal
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Requests
from torchcb.core.memory import check_memory
from torchcb.core.requests import Action, name_key, name_of
from torchcb.core.tokens import FIELDS, token
from torchcb.data.columns import as_text
from torchcb.data.encoders import Encoder
from torchcb.data.tokens import DATE_PARTS, Bag, Bags, bag_of, joined, text_of

if TYPE_CHECKING:
    from torchcb.data.schema import Schema

#: The field of an action's name. An action with no name is known by all its columns.
NAME, CONTENT = "\0name", "\0content"


class Side(NamedTuple):
    """The encoding of (...) rows, or of (...) actions. `texts` is flat."""

    x: Tensor | None = None
    tokens: Tensor | None = None
    values: Tensor | None = None
    texts: Sequence[str] = ()


def assemble(
    encoder: Encoder, rows: Side, actions: Side, index: np.ndarray | None, mask: np.ndarray | None
) -> Context:
    """The context of B rows.

    Args:
        index: (B, K) which of the (n,) `actions` each round offers. With None, each offers them
            all; or they come as (B, K).
        mask: (B, K) False for padding.
    """
    size = len(next(part for part in (rows.x, rows.tokens, mask) if part is not None))

    def offered(part: Tensor | None) -> Tensor | None:
        if part is None or part.ndim == 3:
            return part
        if index is None:
            return part.expand(size, *part.shape)
        request = f"{size:,} rounds of {index.shape[1]:,} actions"
        check_memory("actions", request, 4 * index.size * part[0].nbytes, "act on fewer at a time")
        return part[torch.from_numpy(index)]

    context = Context(
        rows.x,
        offered(actions.x),
        None if mask is None or (mask.all() and _shows_k(actions)) else torch.from_numpy(mask),
        torch.arange(size, device="cpu"),
        tokens=rows.tokens,
        token_values=rows.values,
        action_tokens=offered(actions.tokens),
        action_token_values=offered(actions.values),
    )
    if any(rows.texts):
        context.text = encoder(rows.texts)
        if any(actions.texts) and actions.tokens is not None:
            context.action_text = offered(
                encoder(actions.texts).view(*actions.tokens.shape[:-1], -1)
            )
    return context


def encode_requests(schema: "Schema", requests: Requests) -> Context:
    """K follows each request's own list. A schema with a catalogue leaves the actions to that."""
    if column := (schema.candidates or schema).name:
        requests = _named_by(column, requests)
    offers = list({id(offer): offer for offer in requests.actions}.values())
    sizes = np.array(list(map(len, requests.actions)))[:, None]
    mask, index = np.arange(sizes.max()) < sizes, None
    flat = list(chain.from_iterable(offers))
    if len(offers) > 1:
        ends = dict(zip(map(id, offers), np.cumsum(list(map(len, offers))).tolist(), strict=True))
        starts = np.array([ends[id(offer)] for offer in requests.actions])[:, None] - sizes
        # An action that several lists share is encoded once.
        known: dict[int, int] = {}
        places = np.array([known.setdefault(id(action), len(known)) for action in flat])
        flat = list({id(action): action for action in flat}.values())
        index = places[starts + np.arange(sizes.max()) * mask]
    if schema.open:
        rows = _open_side([_row(row, schema.kinds) for row in requests.rows], "rows")
        actions = open_actions(flat, schema.kinds)
    else:
        rows, actions = schema.side(requests.rows), Side()
        if of := schema.candidates:
            actions = of.side([_with_column(action, of.name) for action in flat])
    context = assemble(schema.encoder, rows, actions, index, mask)
    context.requests = requests
    return context


def open_actions(actions: Sequence[Action], kinds: dict[str, str]) -> Side:
    """The tokens and texts of (n,) actions, from their names and all their columns."""
    # marshal gives each a key that tells 1 from 1.0 and True, far faster than it could be encoded.
    places: dict[bytes, int] = {}
    index = [places.setdefault(marshal.dumps(action, 2), len(places)) for action in actions]
    given = tuple(kinds.items())
    encoded = [(_short_action if len(key) < 512 else _action)(key, given) for key in places]
    return _open_side(encoded, "actions", index)


def _action(key: bytes, kinds: tuple[tuple[str, str], ...]) -> tuple[Bag, str]:
    action = marshal.loads(key)
    columns = action if isinstance(action, dict) else {"id": action}
    name = columns.pop(column) if (column := name_key(columns)) else None
    bag, text = _row(columns, dict(kinds))
    if name is None:
        first = token(CONTENT, json.dumps(columns, sort_keys=True))
    else:
        first, text = token(NAME, as_text(name)), joined([in_words(name), text])
    return [(first, 1.0), *bag], text


_short_action = lru_cache(2**14)(_action)


def columns_of_tokens(schema: "Schema", tokens: Tensor, requests: Requests | None) -> list[str]:
    """Tokens are traced by their fields. An action's name is the column "action"."""
    names = {*schema.columns, *(schema.candidates or schema).columns}
    fields = {
        field: name for name in names for field in (name, *(f"{name}.{p}" for p in DATE_PARTS))
    }
    columns = {token(field, "") % FIELDS: name for field, name in fields.items()}
    columns |= {token(field, "") % FIELDS: "action" for field in (NAME, CONTENT)}
    for row in chain(requests.rows, *requests.actions) if requests else ():
        for name, cell in row.items() if isinstance(row, dict) else ():
            with suppress(ValueError):  # in a column that the schema ignores
                bag = bag_of(name, cell, schema.kinds.get(name))
                columns |= {each % FIELDS: name for each, _ in bag}
    return [columns.get(each % FIELDS, "other") for each in tokens.tolist()]


def in_words(name: Any) -> str:
    """Such as "card arrival" for card_arrival or cardArrival. A number says nothing."""
    if not isinstance(name, str) or name.isdecimal():
        return ""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).strip()


def _row(row: dict[str, Any], kinds: dict[str, str]) -> tuple[Bag, str]:
    bag: list[tuple[int, float]] = []
    texts = []
    for column, cell in row.items():
        if isinstance(cell, dict):
            inner, text = _row({f"{column}.{key}": part for key, part in cell.items()}, kinds)
            bag += inner
            texts.append(text)
            continue
        bag += bag_of(column, cell, kind := kinds.get(column))
        if isinstance(cell, str):
            texts.append(text_of(column, cell, kind))
    return bag, joined(texts)


def _open_side(encoded: list[tuple[Bag, str]], place: str, index: list[int] | None = None) -> Side:
    bags, texts = zip(*encoded, strict=True)
    index = list(range(len(bags))) if index is None else index
    tokens, values = Bags.of(bags, place).take(np.array(index))
    return Side(None, torch.from_numpy(tokens), torch.from_numpy(values), [texts[i] for i in index])


def _shows_k(actions: Side) -> bool:
    return actions.x is not None or actions.tokens is not None


def _named_by(column: str | None, requests: Requests) -> Requests:
    """Candidates that have no "id" or "name" take it from the column that named them in a table."""

    def named(action: Action) -> Action:
        lacks = isinstance(action, dict) and column in action and not name_key(action)
        return {"id": action[column], **action} if lacks else action  # type: ignore[index,dict-item]

    offers = {id(offer): offer for offer in requests.actions}
    offers = {key: list(map(named, offer)) for key, offer in offers.items()}
    return Requests(requests.rows, [offers[id(offer)] for offer in requests.actions])


def _with_column(action: Action, column: str | None) -> dict[str, Any]:
    columns = action if isinstance(action, dict) else {"id": action}
    return {column: name_of(columns, 0), **columns} if column and name_key(columns) else columns
