"""What a ledger does around its calls: take its folder, close windows, learn, and save.

A call does that itself, unless a worker does it in turns between the calls.
"""

import math
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Decision
from torchcb.core.checks import check_count, check_number
from torchcb.core.files import locking
from torchcb.serving import database, forking, journal
from torchcb.serving.clock import Clock
from torchcb.serving.folder import DATABASE, LOG
from torchcb.serving.pace import Pace
from torchcb.serving.peers import Peer
from torchcb.serving.replay import Replay
from torchcb.serving.store import Store
from torchcb.serving.worker import Worker

if TYPE_CHECKING:
    from torchcb.monitoring.live import LiveDashboard

SETTINGS = ("window", "default", "hold", "capacity", "checkpoint_every", "explore")
#: The most decisions that are unpacked and learned from at once.
BATCH = 4096


class Upkeep:
    """The base of `Ledger`."""

    _replay: Replay

    @property
    def agent(self) -> Agent:
        raise NotImplementedError

    @property
    def status(self) -> dict[str, float]:
        raise NotImplementedError

    def _configure(
        self,
        window: float,
        default: float,
        hold: bool,
        capacity: int,
        checkpoint_every: float,
        explore: float = 0.0,
    ) -> None:
        self.window, self.default, self.capacity, self.checkpoint_every, self.explore = (
            check_number("window", window, above=True),
            check_number("default", default, -math.inf),
            check_count("capacity", capacity),
            check_number("checkpoint_every", checkpoint_every),
            check_number("explore", explore, high=1),
        )
        self.hold = bool(hold)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    @contextmanager
    def _opening(self, folder: Path | None) -> Iterator[ExitStack]:
        """Take the folder. Yields what `close` lets go of, as does a block that raises."""
        self.folder, self._process, self._mutex = folder, os.getpid(), RLock()
        self._overdue, self._path = False, folder and folder / DATABASE
        self.dashboard: LiveDashboard | None = None
        self._worker: Worker | None = None
        self._peers: list[Peer] = []
        self._backlog = 0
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

    def _open_dashboard(self, wanted: bool, claim: ExitStack) -> None:
        if wanted and self.folder:
            from torchcb.monitoring.live import LiveDashboard  # and so TensorBoard

            self.dashboard = LiveDashboard(self.folder, self.status)
            claim.callback(self.dashboard.close)

    def _release(self, save: bool = False) -> None:
        if os.getpid() != self._process:
            return
        if self._worker:
            self._worker.stop()
        with self._mutex:
            self._worker = None
            if save and self.folder and self._close.alive and not self._replay.torn:
                with self._running():
                    self._catch_up()
                    self._checkpoint()
                    self._draw(always=True)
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
            self._mend()
            yield
            if self._worker:
                return
            # Whatever fails here is tried again by the next call, before it changes anything.
            with suppress(OSError):
                self._catch_up()
            self._draw()
            if self._is_due():
                with suppress(OSError, ValueError):
                    self._checkpoint()

    def _mend(self) -> None:
        """Do what an earlier call could not, and save any change that no event records."""
        self._catch_up()
        changed = self._replay.has_diverged() or self._settings() != self._saved_settings
        if self._overdue or changed:
            self._checkpoint()

    def _catch_up(self) -> None:
        self._replay.catch_up(self._watch)

    def _watch(self, decision: Decision, reward: Tensor) -> None:
        if self.dashboard:
            self.dashboard.add_settled(decision, reward, self)

    def _draw(self, always: bool = False) -> None:
        if self.dashboard and (always or self.dashboard.is_due()):
            self.dashboard.write(self.status, self)

    def _is_due(self) -> bool:
        return self._replay.is_due(self.checkpoint_every if self.folder else 0)

    def _checkpoint(self) -> None:
        self._overdue = True
        self._replay.checkpoint(settings := self._settings())
        self._overdue, self._saved_settings = False, settings

    def _moved(self, now: float | None) -> Clock:
        if self._worker and now is not None:
            raise ValueError("now: a ledger that has been started follows the wall clock")
        state = self._store.state
        return state.clock.moved(now, self.window, in_use=state.decisions > 0)

    def _present(self) -> Clock:
        """The wall clock's time if the ledger follows that, or else the latest `now`."""
        try:
            return self._moved(None)
        except ValueError:
            return self._store.state.clock

    def _pass_time(self, now: float | None) -> Clock:
        """Settle what is due, unless the worker will. Returns the clock, for the commit."""
        clock = self._moved(now)
        if not self._worker:
            self._settle(clock)
        return clock

    def _settle(self, clock: Clock) -> None:
        while self._store.has_due(self.window, clock.time):
            self._settle_some(clock, BATCH)

    def _settle_some(self, clock: Clock, limit: int) -> None:
        # The next call's commit syncs this too, and all that it holds could be derived again.
        with (store := self._store).transaction(sync=False):
            store.settle(store.take_due(self.window, clock.time, limit), self.default, clock.time)
        self._catch_up()

    def _start(self, peers: list[Peer]) -> None:
        self._peers, self._pace = peers, Pace(self._store.state.decisions)
        self._worker = Worker(self, self._take_turn)

    def _take_turn(self) -> bool:
        """Returns whether work is left."""
        with self._running():
            self._mend()
            store, clock = self._store, self._moved(None)
            limit = min(self._pace.limit(store.state.decisions), BATCH)
            start, learned = time.thread_time(), self.agent.learned
            self._backlog = len(store.due(self.window, clock.time))
            if self._backlog:
                self._settle_some(clock, limit)
                self._backlog = len(store.due(self.window, clock.time))
            unread = [peer.read(store, limit, self.agent.rounds) for peer in self._peers]
            self._catch_up()
            behind = self._backlog > 0 or any(unread)
            self._pace.note(self.agent.learned - learned, time.thread_time() - start, behind)
            self._draw()
            due = self._replay.has_news() and self._is_due()
        if due:
            self._save_aside()
        return behind

    def _save_aside(self) -> None:
        """A checkpoint during which calls go on, except while the agent's state is copied."""
        try:
            if self.folder:  # the bulk of it, so that little is left to sync within the turn
                journal.write_at(self.folder / LOG, 0, sync=True)
            with self._running():
                self._mend()
                finish = self._replay.start_checkpoint(self._settings())
            needless = finish()
            with self._running():
                self._replay.trim(needless)
        except Exception:
            self._overdue = True
            raise
