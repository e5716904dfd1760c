"""The end of a log on loading: a torn line, and lines that the database does not know.

An old ledger's log runs on beyond its checkpoint. A power cut in the middle of a call can leave
the log ahead of the database too, and so can copying a folder that is in use.
"""

import copy
import json
import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcb.agents import Agent
from torchcb.serving import journal
from torchcb.serving.pending import Batch, from_columns, joined, pack, unpack
from torchcb.serving.replay import Replay

NOT_DECISION = ("id", "time", "reward", journal.MARK, journal.DIGEST)
#: The most lines that are held and learned from at once.
BATCH = 4096


def recover_tail(replay: Replay, log: Path, settings: dict[str, Any]) -> None:
    """Settle each whole line after the known ones with its reward, and cut off a torn one."""
    while lines := list(islice(journal.whole_lines(log, replay.log_size), BATCH)):
        try:
            logged = [_parse(line) for line in lines]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{log}: expected a ledger's lines after byte {replay.log_size:,}, got something "
                "else; remove it"
            ) from error
        _settle(replay, logged, sum(map(len, lines)), settings)
    if log.stat().st_size > replay.log_size:
        os.truncate(log, replay.log_size)


def _settle(
    replay: Replay, logged: list[tuple[Batch, int]], size: int, settings: dict[str, Any]
) -> None:
    agent, store, default = replay.agent, replay.store, settings["default"]
    if (rounds := 1 + max(round for _, round in logged)) > agent.rounds:
        agent.rounds = rounds
        agent.reseed(agent.seed)  # its next draws were used for these
    replay.checkpoint(settings)
    teachable = _learns_from(agent, logged[0][0])
    with store.transaction() as state:
        settled = []
        for line, _ in logged:
            for batch in store.take(line.ids) or [line] * teachable:
                defaulted = line.rewards == [default] and (batch is line or None in batch.rewards)
                settled.append(batch._replace(rewards=[None] if defaulted else line.rewards))
        store.settle(joined(settled), default)
        state.logged, state.log_size = state.events, replay.log_size + size
    replay.logged, replay.log_size = state.logged, state.log_size
    replay.catch_up()


def _parse(line: bytes) -> tuple[Batch, int]:
    """The decision on a line, and its round."""
    fields = json.loads(line)
    names = [name for name in fields if name not in NOT_DECISION]
    columns = {name: torch.from_numpy(np.array([fields[name]])) for name in names}
    layout, records = pack(from_columns(columns))
    batch = Batch(layout, [fields["id"]], [fields["time"]], records, [fields["reward"]])
    return batch, fields["round"]


def _learns_from(agent: Agent, line: Batch) -> bool:
    """Whether the agent can learn from a line, which lacks its `extras`. A reduction cannot."""
    try:
        copy.deepcopy(agent).learn(unpack(line.layout, line.records), line.rewards)
    except KeyError:
        return False
    except ValueError:  # it refuses this row, which says nothing of the others
        pass
    return True
