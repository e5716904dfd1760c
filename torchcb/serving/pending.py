"""Decisions that wait for their rewards, each packed into a few bytes of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Context, Decision, Requests
from torchcb.core.tensor_dict import nested
from torchcb.serving import named
from torchcb.serving.records import from_table, record_type, to_table

EXTRA = "extras."


class Batch(NamedTuple):
    """Decisions of one shape. Batches may differ in shape, as when K varies.

    Attributes:
        layout: Says how to read the records.
        rewards: None for a decision that has none yet, and NaN for a place that was not seen.
    """

    layout: str
    ids: Sequence[str]
    times: Sequence[float]
    records: Sequence[bytes]
    rewards: Sequence[float | None]


def to_columns(decision: Decision) -> dict[str, Tensor]:
    """Every (B, ...) tensor of a decision, by name, but none that its raw requests give again."""
    context = decision.context
    parts = context.tensors() if context.requests is None else {"round": context.round}
    parts |= {name: getattr(decision, name) for name in ("action", "propensity", "probs")}
    return parts | {EXTRA + name: extra for name, extra in decision.extras.items()}


def from_columns(columns: Mapping[str, Tensor], requests: Requests | None = None) -> Decision:
    """The decision that `to_columns` took apart."""
    parts: dict[str, Any] = dict(columns)
    extras = {n.removeprefix(EXTRA): parts.pop(n) for n in columns if n.startswith(EXTRA)}
    action, propensity, probs = parts.pop("action"), parts.pop("propensity"), parts.pop("probs")
    context = Context(**nested(parts), requests=requests)
    return Decision(context, action, propensity, probs, extras)


def joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Each run of batches with one layout, as one."""
    for layout, run in groupby(batches, lambda batch: batch.layout):
        _, *columns = zip(*run, strict=True)
        yield Batch(layout, *(list(chain.from_iterable(column)) for column in columns))


def split(batch: Batch) -> list[Batch]:
    """Parts that can each be learned at once."""
    if not named.is_named(batch.layout):
        return [batch]
    layout, ids, times, records, rewards = batch
    return [Batch(layout, ids[s], times[s], records[s], rewards[s]) for s in named.spans(records)]


def pack(decision: Decision) -> tuple[str, list[bytes]]:
    """The layout of a decision's rounds, and the record of each."""
    if (requests := decision.context.requests) is not None:
        return named.pack(to_columns(decision), requests)
    layout, table = to_table(to_columns(decision))
    return layout, table.view(f"V{table.itemsize}").tolist()


def unpack(layout: str, records: Iterable[bytes]) -> Decision:
    """The decision whose rounds are in these records, which may be joined."""
    if named.is_named(layout):
        return from_columns(*named.unpack(layout, b"".join(records)))
    return from_columns(from_table(np.frombuffer(b"".join(records), record_type(layout))))


def encoded(decision: Decision, agent: Agent) -> Decision:
    """An unpacked decision, with any raw requests as this agent encodes them now."""
    context, names = decision.context, None
    if context.requests is not None:
        context = agent.as_context(context.requests)
    elif agent.schema:  # its catalogue may have grown since, and new names go at the end
        names = agent.schema.actions[: decision.probs.shape[-1]] or None
    # A predecessor's rounds may lie in this agent's future, which would make its own look ancient.
    rounds = decision.context.round.clamp_max(agent.rounds).to(context.device)
    return replace(decision, context=replace(context, round=rounds), catalogue=names)
