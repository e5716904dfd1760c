"""A log as agents read it: its rows under a schema, and its actions in that schema's order."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchcb.agents.continuous import offering_cells
from torchcb.core import Context, Requests, Spec
from torchcb.core.tensor_dict import is_structured, numbers_in
from torchcb.data import Schema, parse
from torchcb.data.columns import factorise, read_numbers
from torchcb.data.kinds import holds_lists, text_kind
from torchcb.logs.actions import renamed, spread
from torchcb.logs.contexts import Fitting
from torchcb.logs.fields import MATRICES, listed, numbered
from torchcb.logs.raw import padded

if TYPE_CHECKING:
    from torchcb.logs.log import Log

AnyLog = TypeVar("AnyLog", bound="Log")
#: Requests that offer up to this many plain names in all are read as a log of those actions.
FEW_ACTIONS = 256
#: The parts that follow the order of the actions.
ORDERED = ("action", "chosen", *MATRICES)


def changed(log: AnyLog, **parts: Any) -> AnyLog:
    """A copy with these attributes."""
    vars(log := copy.copy(log)).update(parts)
    return log


def parts_of(log: "Log", names: Sequence[str]) -> dict[str, Tensor]:
    return {name: part for name in names if (part := getattr(log, name)) is not None}


def encoded(log: AnyLog, schema: Schema | None, options: Fitting) -> AnyLog:
    """A new log with its columns encoded by `schema`, or by one that suits them."""
    contexts = log.contexts
    if contexts.raw:
        if contexts.raw.has_few_names(FEW_ACTIONS):
            log = _in_catalogue(log, [])
            if not schema and (table := log.contexts.as_table(log.action_names, options)):
                return changed(log, contexts=table)
        return under(log, schema or options.open_schema())
    if schema and (schema.open or schema.columns or contexts.table):
        return changed(log, contexts=contexts.under(schema, _catalogue(log)))
    log = changed(log, contexts=contexts.fitted(_catalogue(log), options))
    # Tokens stand for everything, so the actions' features have to become tokens too.
    beside_tokens = log.spec.tokens and log.action_features is not None
    return under(log, options.open_schema()) if beside_tokens else log


def under(log: AnyLog, schema: Schema) -> AnyLog:
    contexts, names = log.contexts, log.action_names
    if schema.tokens and contexts.hidden:  # if it has an x, that came from one of these
        log = changed(log, contexts=(contexts := replace(contexts, x=None)))
    if schema.open or schema.candidates:
        _refuse_encoded(log)
        return changed(log, contexts=contexts.under(schema, []))
    if log.schema and schema.digest == log.schema.digest:
        return changed(log, contexts=replace(contexts, schema=schema))
    if log.digest not in (None, schema.digest):
        raise ValueError(
            f"log: expected rows encoded with the agent's schema ({schema.digest}), got a "
            f"ledger's with another ({log.digest}); train the agent on a Log or Table made "
            "with schema=torchcb.load('FOLDER/checkpoint.pt').schema, from the ledger's folder"
        )
    unnamed = not (contexts.table or contexts.raw) and names == numbered(len(names))
    if unnamed and (contexts.x is not None or not schema.columns):
        return log  # it holds x and indices, as a ledger's log may
    if contexts.raw:
        log = _in_catalogue(log, schema.actions)
    elif names != schema.actions and (log.action_features is None or {*names} == {*schema.actions}):
        moved = renamed(parts_of(log, ORDERED), log.action_column, names, schema.actions)
        log = changed(log, **moved, action_names=schema.actions)
    if contexts.x is not None:
        return log
    return changed(log, contexts=log.contexts.under(schema, _catalogue(log)))


def readings(log: AnyLog) -> Iterator[AnyLog]:
    """The log, and the other forms in which an agent that takes any column may have met its rows.

    An index or a decision's id is often added as a row is logged, and its time may have been in it.
    """
    yield log
    contexts = log.contexts
    if contexts.raw or not (log.schema and log.schema.open):
        return
    fewer = {name: cells for name, cells in contexts.table.items() if not _is_serial(name, cells)}
    tables = [contexts.table, fewer] if len(fewer) < len(contexts.table) else [contexts.table]
    if contexts.aside.keys() - {*contexts.hidden, *contexts.table}:
        tables += [table | contexts.aside for table in tables]
    for table in tables[1:]:
        yield changed(log, contexts=replace(contexts, table=table))


def spec_of(log: "Log") -> Spec:
    schema, x = log.schema, log.contexts.x
    if log.interval:
        size = (schema.size if schema else 0,) if x is None else tuple(x.shape[1:])
        tokens = bool(schema and schema.tokens)
        return Spec(size if size[1:] else size[0], None, tokens=tokens, interval=log.interval)
    if schema and (schema.tokens or schema.candidates):
        return schema.spec()
    if is_structured(x) or is_structured(log.action_features):
        actions = len(log.action_names) if log.action_features is None else None
        return Spec(numbers_in(x, 1), actions, numbers_in(log.action_features, 2), structured=True)
    shape = (schema.size if schema else 0,) if x is None else x.shape[1:]
    features = shape[0] if len(shape) == 1 else tuple(shape)
    if log.action_features is None:
        return Spec(features, len(log.action_names))
    return Spec(features, None, log.action_features.shape[2])


def requests_of(log: "Log") -> Requests:
    """An action's features are its column "features"."""
    _refuse_encoded(log)
    if log.contexts.raw and log.has_candidates:
        return log.contexts.raw.requests()
    offers: list[list[Any]] = [list(log.action_names)] * len(log)
    if log.action_features is not None:
        named = [{"id": name} for name in _catalogue(log)] or [{}] * len(log.action_names)
        offers = [
            [name | {"features": vector} for name, vector in zip(named, row, strict=True)]
            for row in log.action_features.double().tolist()
        ]
    return Requests(log.contexts.rows(len(log)), offers)


def context_of(log: "Log") -> Context:
    context, cells = _rows_of(log), len(log.action_names)
    return offering_cells(context, cells, log.interval) if log.interval and cells else context


def _rows_of(log: "Log") -> Context:
    contexts, schema, rounds = log.contexts, log.schema, torch.arange(len(log), device="cpu")
    if schema and contexts.by_request:
        context = schema.context(requests := log.requests)
        if log.mask is not None:
            context.mask = log.mask[:, : max(map(len, requests.actions))]
        return context
    if contexts.encoded is None:
        return Context(contexts.x, log.action_features, log.mask, rounds)
    context = contexts.encoded.context(rounds.numpy(), schema)
    return replace(context, action_features=log.action_features, mask=log.mask)


def offered(log: "Log") -> Tensor:
    """(n, K) False for the padding after a request's own actions."""
    sizes, count = log.contexts.raw.sizes if log.contexts.raw else None, len(log.action_names)
    if sizes is None or (sizes == count).all():
        return torch.ones(count, dtype=torch.bool, device="cpu").expand(len(log), -1)
    return torch.from_numpy(padded("log", np.array(True), sizes, count))


def _is_serial(name: str, cells: np.ndarray) -> bool:
    """Whether it holds whole numbers or ids, of which no two are equal."""
    if holds_lists(cells) or len(factorise(cells)[1]) < len(cells):
        return False
    if (numbers := read_numbers(cells)) is not None:
        return not (numbers > np.floor(numbers)).any()
    return text_kind(parse(name, cells, categorical=True)) == "id"


def _refuse_encoded(log: "Log") -> None:
    if log.contexts.x is not None and not log.contexts.hidden:
        raise ValueError(
            "log: expected named columns, got rows that are already encoded, as those of an array "
            "are, or of a ledger that was given no actions by name"
        )


def _catalogue(log: "Log") -> list[str]:
    """The names that an agent has to keep. It needs none for places that have features."""
    names = log.action_names
    return [] if log.action_features is not None and names == numbered(len(names)) else names


def _in_catalogue(log: AnyLog, known: list[str]) -> AnyLog:
    """A log of requests, with the known names and then any others as its actions."""
    raw, on_offer = log.contexts.raw, offered(log)
    assert raw is not None
    if raw.sizes is None:
        index = {name: place for place, name in enumerate(known)}
        row = [index.setdefault(name, len(index)) for name in log.action_names]
        names, places = list(index), torch.tensor(row, device="cpu").expand_as(on_offer)
    else:
        names, flat = raw.catalogue(known)
        places = torch.from_numpy(padded("log", flat, raw.sizes, on_offer.shape[1]))
    if known and places[on_offer].min() >= len(known):
        raise ValueError(
            f"log: expected some of the agent's actions {listed(known)}, got "
            f"{listed(names[len(known) :])}; torchcb.Bandit() takes any"
        )
    moved: dict[str, Any] = spread(parts_of(log, ORDERED), places, on_offer, len(names))
    moved["mask"] = None if moved["mask"].all() else moved["mask"]
    contexts = replace(log.contexts, raw=replace(raw, sizes=None))
    return changed(log, **moved, action_names=names, contexts=contexts)
