"""Join rewards that come late to the decisions that earned them."""

import math
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, Self

import torch
from torch import nn

from torchcb.agents import Agent
from torchcb.core import Decision
from torchcb.core.checks import as_tensor, check_count, check_finite, check_number, check_shape
from torchcb.core.files import locking
from torchcb.core.memory import check_memory
from torchcb.core.state import check_savable
from torchcb.serving import database, forking
from torchcb.serving.admission import check_agent, check_successor, rehearse
from torchcb.serving.clock import Clock
from torchcb.serving.folder import (
    CHECKPOINT,
    DATABASE,
    has_files,
    make_folder,
    read_checkpoint,
    without_checkpoint,
)
from torchcb.serving.ids import as_ids, new_ids, unused
from torchcb.serving.named import offering_all
from torchcb.serving.pending import Batch, pack
from torchcb.serving.recovery import resume
from torchcb.serving.replay import Replay
from torchcb.serving.store import State, Store

SETTINGS = ("window", "default", "hold", "capacity", "checkpoint_every")
#: The most decisions that are unpacked and learned from at once.
BATCH = 4096
#: About how many bytes the database adds to a decision, with its id and its reward.
OVERHEAD = 150


class Ledger:
    """Hands out an agent's decisions under ids, and has it learn from each exactly once.

    With a folder, what `act` or `reward` has returned for survives a kill or a power cut.

    Time is the number `now`: by default the wall clock, in seconds, or else your own, in any unit.
    The ledger's clock is the largest `now` so far, and every call first settles the decisions whose
    windows have closed. Threads may share a ledger; a forked process may not.

    Args:
        agent: Acts and learns.
        window: How long a decision waits for its reward.
        folder: Where the database, the log and the checkpoint go. Without one, nothing is written.
        default: The reward of a decision that gets none in its window.
        hold: Learn from a reward only once its window closes. Otherwise clicks are learned at
            once and silences a window later, which flatters whatever was played of late.
        capacity: The most pending decisions. Beyond it, `act` refuses.
        checkpoint_every: Seconds of wall-clock time between checkpoints of the agent; 0 for one
            each call. Loading replays what came after the last.
    """

    def __init__(
        self,
        agent: Agent,
        window: float,
        folder: str | PathLike[str] | None = None,
        default: float = 0.0,
        hold: bool = True,
        capacity: int = 1_000_000,
        checkpoint_every: float = 30.0,
    ) -> None:
        check_agent(agent)
        self._configure(window, default, hold, capacity, checkpoint_every)
        path = None if folder is None else Path(folder).expanduser().absolute()
        if path is not None:
            make_folder(path)
        with self._opening(path) as claim:
            if (path is not None and has_files(path)) or self._connect(claim).has_decisions():
                raise ValueError(f"folder: {folder} is in use; to continue it, call Ledger.load")
            with self._store.creating(State(secrets.token_hex(16))):
                self._replay = Replay(self._store, agent, path)
            self._checkpoint()

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        module: nn.Module | None = None,
        *,
        short_log: bool = False,
        **own: Any,
    ) -> Self:
        """Continue from the last call that returned, however the ledger was stopped.

        `module` and `own` are as for `torchcb.load`; a new `seed` or exploration setting is kept
        for later loads. A log that has lost lines is refused, unless `short_log`: then it goes on
        from its last whole line.
        """
        folder = Path(folder).expanduser().absolute()
        if not (folder / CHECKPOINT).is_file():
            raise ValueError(f"folder: {without_checkpoint(folder)}")
        ledger = cls.__new__(cls)
        with ledger._opening(folder) as claim:
            saved = read_checkpoint(folder)
            ledger._configure(**saved["settings"])
            ledger._replay = resume(ledger._connect(claim), folder, saved, module, own, short_log)
        return ledger

    @property
    def agent(self) -> Agent:
        """The agent that acts and learns. One that replaces it learns the pending decisions."""
        return self._replay.agent

    @agent.setter
    def agent(self, agent: Agent) -> None:
        check_agent(agent)
        with self._running():
            self._replay.catch_up()
            if self.folder:
                check_savable(agent)
            check_successor(self.agent, agent, self._store.samples(), self.default)
            self._replay.agent = agent
            self._checkpoint()

    @property
    def clock(self) -> float:
        """The largest `now` so far."""
        return self._store.state.clock.time

    @property
    def counts(self) -> dict[str, int]:
        """How many decisions and rewards met each end.

        The decisions "rewarded" and "defaulted"; those of them that the agent "refused" to learn
        from; and the rewards "ignored" as repeats, too late or unknown.
        """
        state = self._store.state
        settled = {"rewarded": state.rewarded, "defaulted": state.defaulted}
        return settled | {"refused": self._replay.refused, "ignored": state.ignored}

    def __len__(self) -> int:
        """The number of pending decisions."""
        return self._store.state.pending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self._release()

    def act(
        self,
        x: Any = None,
        action_features: Any = None,
        mask: Any = None,
        choices: Any = None,
        *,
        actions: Any = None,
        now: float | None = None,
        ids: Any = None,
    ) -> tuple[list[str], Decision]:
        """Decide as `Agent.act` does. Returns an id for each round, and the decision.

        Raw rows are kept and logged as they came, with their actions' names.
        Your own `ids` are texts or whole numbers, which you must never use twice.
        """
        with self._call():
            if all(part is None for part in (action_features, mask, choices, actions)):
                x = offering_all(x, self.agent.schema)
            context = self.agent.as_context(x, action_features, mask, choices, actions=actions)
            size, store = len(context), self._store
            ids = new_ids(store.state.decisions, size) if ids is None else unused(ids, size, store)
            if self.folder and not store.state.decisions:
                rehearse(self.agent, context, self.default)
            # A reduction's warm start shows in none of its counts.
            if not self.agent.rounds and hasattr(self.agent, "warm_start"):
                self._replay.checkpoint(self._settings(), diverged=True)
            clock = self._pass_time(now)
            if len(self) + size > self.capacity:
                raise ValueError(
                    f"capacity: expected at most {self.capacity:,} pending decisions, got "
                    f"{len(self):,} and {size:,} more; raise it, or shorten the window"
                )
            layout, records = pack(decision := self.agent.act(context))
            if self.folder is None:
                count, advice = len(self) + size, "shorten the window, or give the ledger a folder"
                needed = count * (sum(map(len, records)) // size + OVERHEAD)
                check_memory("ledger", f"{count:,} pending decisions", needed, advice)
            with store.transaction() as state:
                state.clock = clock
                store.add(Batch(layout, ids, [clock.time] * size, records, [None] * size))
                store.record(layout, records)
            self._replay.acted(records)
        return ids, decision

    def reward(self, ids: Any, reward: Any, *, now: float | None = None) -> list[bool]:
        """Take the reward of one id, or of each of many. Returns whether each one counts.

        Only a decision's first reward counts, and only before its window closes.
        """
        ids, rewards = as_ids(ids), torch.atleast_1d(as_tensor("reward", reward, "cpu").double())
        check_shape("reward", rewards, (len(ids),))
        check_finite("reward", rewards)
        with self._call():
            clock, store = self._pass_time(now), self._store
            with store.transaction() as state:
                counted = list(map(store.reward, ids, rewards.tolist()))
                state.clock = clock
                state.ignored += counted.count(False)
                if not self.hold:
                    store.settle(store.take(compress(ids, counted)), self.default)
        return counted

    def advance(self, now: float | None = None) -> None:
        """Let time pass, with no decision and no reward."""
        with self._call():
            clock = self._pass_time(now)
            with self._store.transaction() as state:
                state.clock = clock

    def set_clock(self, now: float | None = None) -> None:
        """Make the clock show `now`, however far ahead or back that is, with no time passing.

        The times of pending decisions move with it, so each keeps the rest of its window.
        """
        with self._call(), self._store.transaction() as state:
            self._store.set_clock(state.clock.set_to(now))

    def save(self) -> None:
        """Write a checkpoint now, so that `checkpoint.pt` holds the agent as it is."""
        with self._running():
            if self.folder is None:
                raise ValueError("folder: this ledger has none to save in")
            self._replay.catch_up()
            self._checkpoint()

    def close(self) -> None:
        """Write a checkpoint, and let go of the folder. Pending decisions stay pending.

        If the checkpoint cannot be written, the ledger stays open for another try.
        """
        if os.getpid() == self._process:
            with self._mutex:
                if self.folder is not None and self._close.alive and not self._replay.torn:
                    self.save()
                self._release()

    def _configure(
        self, window: float, default: float, hold: bool, capacity: int, checkpoint_every: float
    ) -> None:
        self.window, self.hold = check_number("window", window, above=True), bool(hold)
        self.default = check_number("default", default, -math.inf)
        self.capacity = check_count("capacity", capacity)
        self.checkpoint_every = check_number("checkpoint_every", checkpoint_every)
        self._saved_settings = self._settings()

    @contextmanager
    def _opening(self, folder: Path | None) -> Iterator[ExitStack]:
        """Take the folder. Yields what `close` lets go of, as does a block that raises."""
        self.folder, self._process, self._mutex = folder, os.getpid(), RLock()
        self._overdue, self._path = False, folder and folder / DATABASE
        forking.guard(self)
        with ExitStack() as claim, database.explaining(self._path):
            if folder is not None:
                claim.enter_context(locking(folder, f"folder: another ledger is open in {folder}"))
            yield claim
            self._close = weakref.finalize(self, claim.pop_all().close)
            self._close.atexit = False  # a user's own exit handler may still call the ledger

    def _connect(self, claim: ExitStack) -> Store:
        self._store = Store(self._path)
        claim.callback(self._store.connection.close)
        return self._store

    def _release(self) -> None:
        if os.getpid() == self._process:
            with self._mutex:
                self._close()

    @contextmanager
    def _running(self) -> Iterator[None]:
        if os.getpid() != self._process:  # checked first, since the mutex may have been held
            raise ValueError(
                f"ledger: process {self._process} opened it, and this is a forked child "
                f"({os.getpid()}); open a ledger after the fork, with a folder for each process"
            )
        with self._mutex, database.explaining(self._path):
            if not self._close.alive or self._replay.torn:
                why = (
                    "was interrupted while the agent learned" if self._close.alive else "is closed"
                )
                raise ValueError(f"ledger: it {why}; to continue, call Ledger.load")
            yield

    @contextmanager
    def _call(self) -> Iterator[None]:
        """A call that ends with a commit. It raises a disk's error only before that commit."""
        with self._running():
            replay = self._replay
            replay.catch_up()
            if self._overdue or replay.has_diverged() or self._settings() != self._saved_settings:
                self._checkpoint()
            yield
            # Whatever fails here is tried again by the next call, before it changes anything.
            with suppress(OSError):
                replay.catch_up()
            self._overdue = replay.is_due(self.checkpoint_every if self.folder else 0)
            if self._overdue:
                with suppress(OSError, ValueError):
                    self._checkpoint()

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def _checkpoint(self) -> None:
        self._replay.checkpoint(settings := self._settings())
        self._overdue, self._saved_settings = False, settings

    def _pass_time(self, now: float | None) -> Clock:
        """Settle the decisions whose windows have closed. Returns the clock, for the commit."""
        store = self._store
        clock = store.state.clock.moved(now, self.window, in_use=store.state.decisions > 0)
        while store.has_due(self.window, clock.time):
            # The call's own commit syncs this too, and all that it holds could be derived again.
            with store.transaction(sync=False):
                store.settle(store.take_due(self.window, clock.time, BATCH), self.default)
            self._replay.catch_up()
        return clock
