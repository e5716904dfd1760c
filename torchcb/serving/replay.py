"""An agent and a log that follow a store's events, alike when live and after a restart."""

import copy
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Decision
from torchcb.core.files import keep_previous
from torchcb.oracles.adapter import undone_on_error
from torchcb.serving import journal, named
from torchcb.serving.folder import CHECKPOINT, LOG, PREVIOUS, sync_folder
from torchcb.serving.pending import encoded, unpack
from torchcb.serving.slates import rounds_of
from torchcb.serving.store import Event, Store
from torchcb.storage import saving

#: So many bytes of events make a checkpoint due, unless a checkpoint is larger than that itself.
BACKLOG = 2**25


class Replay:
    """Applies each committed event once to the agent and once to the log, and takes checkpoints.

    Args:
        applied: The last event that the agent has had.
        refused: How many decisions it has refused to learn from.
        skip_errors: Take any error in learning for a refusal, and undo what came before it.

    Attributes:
        torn: The agent was interrupted, so it may have learned in part and must not be saved.
        logged: The last event whose lines are written, and `log_size` the bytes they end at.
    """

    def __init__(
        self,
        store: Store,
        agent: Agent,
        folder: Path | None,
        applied: int = 0,
        refused: int = 0,
        skip_errors: bool = False,
    ) -> None:
        self.store, self.agent, self.folder = store, agent, folder
        self.applied, self.refused, self.torn = applied, refused, False
        self.logged, self.log_size = store.state.logged, store.state.log_size
        self._saved, self._saved_at = applied, time.monotonic()
        self._backlog, self._backlog_limit = 0, BACKLOG
        self._writing, self._skip_errors = RLock(), skip_errors
        self._expect_agent_as_it_is()

    def catch_up(self, watch: Callable[[Decision, Tensor], None] | None = None) -> None:
        """Apply the events that the log or the agent lacks. After a full disk, call it again.

        `watch` is shown the ledger's own decisions and their rewards, once they are learned.
        """
        for number in range(min(self.applied, self.logged) + 1, self.store.state.events + 1):
            event = self.store.event(number)
            decision = unpack(event.layout, [event.records])
            if number > self.logged:
                self.logged, self.log_size = number, self._log(event, decision)
            if number > self.applied:
                self.torn = True
                if event.settled:
                    reward = _as_reward(event.settled[2])
                    if not (seen := ~reward.isnan()).all():
                        decision, reward = decision[seen], reward[seen]
                    if len(decision):
                        self._learn(decision, reward)
                else:  # acting moves the agent's streams, and some agents keep what they see
                    rounds, slots = rounds_of(decision)
                    context = encoded(rounds, self.agent).context
                    self.agent.act(context, **{"slots": slots} if slots else {})
                    self._rounds += len(rounds)
                self._follow_growth()
                self._backlog += len(event.records)
                self.applied, self.torn = number, False
                if watch and event.settled and event.settled[0] and len(decision):
                    watch(decision, reward)

    def acted(self, rounds: int, records: list[bytes]) -> None:
        """Pass over the latest event, whose decisions the agent has just made."""
        self.applied = self.logged = self.store.state.events
        self._rounds += rounds
        self._backlog += sum(map(len, records))
        self._follow_growth()

    def has_diverged(self) -> bool:
        """Whether the agent changed in a way that no event records.

        That may be an `act` whose commit failed, a new `floor`, or another agent in its place.
        """
        counted = (self.agent.rounds, self.agent.learned) == (self._rounds, self._learned)
        return not (counted and all(_holds(*setting) for setting in self._settings))

    def has_news(self) -> bool:
        """Whether the agent has had an event since its checkpoint."""
        return self._backlog > 0

    def is_due(self, seconds: float) -> bool:
        """Whether it is time for a checkpoint."""
        waited = time.monotonic() - self._saved_at
        return self._backlog >= self._backlog_limit or waited >= seconds

    def checkpoint(self, settings: dict[str, Any], diverged: bool = False) -> None:
        """Save the agent, and delete the events that neither checkpoint nor the log needs.

        No replay leads to an agent that has diverged, so that one becomes the previous one too.
        """
        with self.agent.mutex:
            diverged = diverged or self.has_diverged()
            for _ in range(1 + diverged):
                needless = self.start_checkpoint(settings, later=False)()
            if diverged:
                self._expect_agent_as_it_is()
        self.trim(needless)

    def start_checkpoint(self, settings: dict[str, Any], later: bool = True) -> Callable[[], int]:
        """The rest of a checkpoint, which must be called, and needs neither store nor agent.

        That writes the file, and returns the last event that the previous checkpoint has had.
        """
        applied, self._saved_at, self._backlog = self.applied, time.monotonic(), 0
        if (folder := self.folder) is None:
            return lambda: applied
        journal.write_at(folder / LOG, self.log_size, sync=True)
        with self.store.transaction() as state:  # which also syncs every event that the agent had
            state.logged, state.log_size = self.logged, self.log_size
        place = {"identity": state.identity, "applied": applied, "refused": self.refused}
        with self.agent.mutex:
            contents = saving.contents_of(self.agent) | {"settings": settings, "ledger": place}
            contents = copy.deepcopy(contents) if later else contents

        def finish() -> int:
            try:
                keep_previous(path := folder / CHECKPOINT, folder / PREVIOUS)
                saving.write_contents(path, contents)
                sync_folder(folder)
                self._backlog_limit = max(BACKLOG, path.stat().st_size)
                previous, self._saved = self._saved, applied
                return previous
            finally:
                self._writing.release()

        self._writing.acquire()  # checkpoints reach the disk in the order that they were started
        return finish

    def trim(self, needless: int) -> None:
        with self.store.transaction():
            self.store.trim(min(needless, self.logged))

    def _follow_growth(self) -> None:
        """A new name replaces the agent's schema and spec, and would do so again in a replay."""
        if self.agent.schema is not self._schema:
            self._expect_agent_as_it_is()

    def _expect_agent_as_it_is(self) -> None:
        self._schema = self.agent.schema
        places = [(self, "agent"), (self.agent, "schema"), *_places_of_settings(self.agent)]
        self._settings = [(owner, name, getattr(owner, name)) for owner, name in places]
        self._rounds, self._learned = self.agent.rounds, self.agent.learned

    def _log(self, event: Event, decision: Decision) -> int:
        """Write the event's lines, unsynced: until a checkpoint, they can be written again."""
        if not (self.folder and event.settled and event.settled[0]):
            return self.log_size
        ids, decided, rewards, settled = event.settled
        times: dict[str, list[Any]] = {"time": decided, journal.SETTLED: [settled] * len(ids)}
        if named.is_named(event.layout):
            stored = named.fields(event.layout, event.records)
            text = journal.named_lines(ids, times, decision, _as_reward(rewards), stored)
        else:
            interval = self.agent.spec.interval if self.agent.spec else None
            text = journal.lines(ids, times, decision, _as_reward(rewards), self._schema, interval)
        return journal.write_at(self.folder / LOG, self.log_size, text)

    def _learn(self, decision: Decision, reward: Tensor) -> None:
        """Learn from every row that the agent accepts, so that one bad row cannot block all."""
        refusal = Exception if self._skip_errors else ValueError
        try:
            with undone_on_error(self.agent) if self._skip_errors else nullcontext():
                self.agent.learn(encoded(decision, self.agent), reward)
            self._learned += len(decision)
        except refusal as error:
            if half := len(decision) // 2:
                for rows in (slice(half), slice(half, None)):
                    self._learn(decision[rows], reward[rows])
            else:
                self.refused += 1
                logging.getLogger(__name__).warning("The agent refused a decision. %s", error)


def _places_of_settings(agent: Agent) -> Iterator[tuple[object, str]]:
    for part in agent.modules():
        kind: type = type(part)
        yield from ((part, name) for name in _arguments(kind) if hasattr(part, name))


@cache
def _arguments(kind: type) -> set[str]:
    """Those of torchcb's constructors. A user's own may name state, which changes in every call."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torchcb.")]
    return {name for base in ours for name in inspect.signature(base).parameters}


def _holds(owner: object, name: str, value: object) -> bool:
    now = getattr(owner, name)
    return now is value or (isinstance(now, int | float | str) and now == value)


def _as_reward(rewards: list[float]) -> Tensor:
    return torch.tensor(rewards, dtype=torch.float64, device="cpu")
