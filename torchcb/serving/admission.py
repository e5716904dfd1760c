"""What a ledger asks of an agent before it trusts it with decisions."""

import copy
from contextlib import suppress
from typing import Any

from torchcb.agents import Agent
from torchcb.core import Context, Requests
from torchcb.core.state import check_savable
from torchcb.serving.named import is_named
from torchcb.serving.pending import Batch, encoded, unpack


def check_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise ValueError(f"agent: expected a torchcb.Agent, got {type(agent).__name__}")


def check_teachable(name: str, wanted: object, agent: Agent) -> None:
    """Refuse the option `name` for a reduction, which learns only from actions that it chose."""
    if wanted and hasattr(agent, "warm_start"):
        raise ValueError(f"{name}: {type(agent).__name__} learns only from its own choices")


def check_successor(old: Agent, new: Agent, pending: list[Batch], reward: float) -> None:
    """Refuse an agent that would misread the pending decisions, or could not learn from them."""
    advice = "settle them first, with ledger.advance(ledger.clock + ledger.window)"
    tensors = not all(is_named(batch.layout) for batch in pending)
    if tensors and old.schema and new.schema and old.schema.digest != new.schema.digest:
        raise ValueError(
            f"agent: the pending decisions were encoded with another schema; {advice}, or train "
            "it on a Log or Table made with schema=ledger.agent.schema"
        )
    if pending and (old.spec and old.spec.interval) != (new.spec and new.spec.interval):
        raise ValueError(f"agent: the pending decisions are from another interval; {advice}")
    try:
        trial = copy.deepcopy(new) if pending else new
        for batch in pending:
            trial.learn(encoded(unpack(batch.layout, batch.records), trial), [reward])
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"agent: it cannot learn from the pending decisions ({error}); {advice}"
        ) from error


def rehearse(agent: Agent, context: Context | Requests, reward: float) -> None:
    """Refuse now what a checkpoint would refuse a window from now, once the agent has learned."""
    if agent._all_built_in:
        return
    with suppress(Exception):  # a copy that cannot be made, or cannot learn this, shows nothing
        agent = copy.deepcopy(agent)
        agent.learn(agent.act(context), [reward] * len(context))
    check_savable(agent)
