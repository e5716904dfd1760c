"""Continuing a folder: its checkpoint, the events after that, and the end of its log.

An old ledger's log runs on beyond its checkpoint. A power cut in the middle of a call can leave
the log ahead of the database too, and so can copying a folder that is in use.
"""

import copy
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from torchcb.agents import Agent
from torchcb.core.files import remove_abandoned
from torchcb.serving import journal
from torchcb.serving.clock import Clock
from torchcb.serving.folder import CHECKPOINT, DATABASE, LOG
from torchcb.serving.pending import Batch, encoded, joined, unpack
from torchcb.serving.replay import Replay
from torchcb.serving.store import State, Store
from torchcb.storage import saving
from torchcb.storage.migrations import ledger as migration

#: The most lines that are held and learned from at once.
BATCH = 4096


def resume(
    store: Store,
    folder: Path,
    saved: dict[str, Any],
    module: nn.Module | None,
    own: dict[str, Any],
    short_log: bool,
    skip_errors: bool,
) -> Replay:
    """The agent and the log as the last call left them. The arguments are `Ledger.load`'s."""
    path, log, settings = folder / CHECKPOINT, folder / LOG, saved["settings"]
    # Events are replayed by the agent that they came from, and then its settings change.
    parts = {name: part for name, part in own.items() if not _is_change(name, saved["recipe"])}
    agent = saving.rebuild(saved, path, module, parts)
    place = _find_place(saved["ledger"], store, path)
    remove_abandoned(folder, CHECKPOINT, locked=True)
    if short_log:
        with store.transaction() as state:
            state.log_size = min(state.log_size, sum(map(len, journal.whole_lines(log))))
    journal.write_at(log, store.state.log_size)
    if migration.is_old(saved["ledger"]):  # those versions let anyone read the log
        with suppress(PermissionError):  # only its owner can change that
            log.chmod(0o600)
    replay = Replay(store, agent, folder, place["applied"], place["refused"], skip_errors)
    try:
        replay.catch_up()
        _recover_tail(replay, log, settings)
    except Exception as error:
        if not replay.torn:
            raise
        raise ValueError(
            f"agent: it raised {error!r} as it caught up with {folder}. Nothing is lost: mend the "
            "cause and load again, or pass skip_errors=True (--skip-errors) to go on without "
            "learning the decisions that it fails on, which stay in the log"
        ) from error
    if len(parts) < len(own) or migration.is_old(saved["ledger"]):
        replay.checkpoint(settings)
        replay.agent = saving.rebuild(saving.read(path), path, module, own)
        replay.checkpoint(settings)
    return replay


def _is_change(name: str, recipe: dict[str, Any]) -> bool:
    """Whether this argument of `load` replaces a saved setting, and is not a part to pass again."""
    saved = recipe["settings"].get(name)
    return name in {"seed", *saving.EXPLORATION} and not isinstance(saved, dict)


def _find_place(ledger: dict[str, Any], store: Store, path: Path) -> dict[str, Any]:
    """Open the store, and check that its events go on from where this checkpoint stopped."""
    old = migration.is_old(ledger)
    if not store.open():
        if not old:
            raise ValueError(f"folder: {store.path} is empty; put the original back")
        clock = Clock(ledger["clock"], path.stat().st_mtime - ledger["clock"])
        with store.creating(State(clock=clock, **migration.state(ledger))):
            for batch in joined(map(Batch._make, migration.pending_rows(ledger))):
                store.add(batch)
                for id, reward in zip(batch.ids, batch.rewards, strict=True):
                    if reward is not None:
                        store.reward(id, reward)
    place, state = migration.place(ledger) if old else ledger, store.state
    if place["identity"] != state.identity or not state.trimmed <= place["applied"] <= state.events:
        raise ValueError(
            f"folder: {path} and {DATABASE} come from different ledgers or times; restore the "
            f"whole folder, with {DATABASE}-wal if it had one"
        )
    return place


def _recover_tail(replay: Replay, log: Path, settings: dict[str, Any]) -> None:
    """Settle each whole line after the known ones with its reward, and cut off a torn one."""
    while lines := list(islice(journal.whole_lines(log, replay.log_size), BATCH)):
        try:
            logged = [journal.parse_line(line, replay.agent.rounds) for line in lines]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{log}: expected a ledger's lines after byte {replay.log_size:,}, got something "
                "else; remove it"
            ) from error
        _settle(replay, logged, sum(map(len, lines)), settings)
    if log.stat().st_size > replay.log_size:
        os.truncate(log, replay.log_size)


def _settle(
    replay: Replay, logged: list[tuple[Batch, int | None]], size: int, settings: dict[str, Any]
) -> None:
    agent, store, default = replay.agent, replay.store, settings["default"]
    unknown = sum(round is None and not store.is_open(line.ids[0]) for line, round in logged)
    last = max((round for _, round in logged if round is not None), default=-1)
    if (rounds := max(agent.rounds, last + 1) + unknown) > agent.rounds:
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
        store.settle(joined(settled), default, state.clock.time)
        state.logged, state.log_size = state.events, replay.log_size + size
    replay.logged, replay.log_size = state.logged, state.log_size
    replay.catch_up()


def _learns_from(agent: Agent, line: Batch) -> bool:
    """Whether the agent can learn from a line, which lacks its `extras`. A reduction cannot."""
    try:
        trial = copy.deepcopy(agent)
        trial.learn(encoded(unpack(line.layout, line.records), trial), line.rewards)
    except KeyError:
        return False
    except ValueError:  # it refuses this row, which says nothing of the others
        pass
    return True
