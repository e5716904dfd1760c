"""Join rewards that come late to the decisions that earned them."""

import copy
import math
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from numbers import Integral
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, Self

import torch
from torch import nn

from torchcb.agents import Agent
from torchcb.core import Context, Decision
from torchcb.core.checks import as_tensor, check_count, check_finite, check_number, check_shape
from torchcb.core.files import locking, remove_abandoned
from torchcb.core.memory import check_memory
from torchcb.core.state import check_savable
from torchcb.serving import database, forking, journal
from torchcb.serving.clock import Clock
from torchcb.serving.pending import Batch, joined, pack, unpack
from torchcb.serving.recovery import recover_tail
from torchcb.serving.replay import CHECKPOINT, LOG, PREVIOUS, Replay, sync_folder
from torchcb.serving.store import State, Store
from torchcb.storage import saving
from torchcb.storage.migrations import ledger as migration

DATABASE = "ledger.sqlite"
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
        _check_agent(agent)
        self._configure(window, default, hold, capacity, checkpoint_every)
        path = None if folder is None else Path(folder).expanduser().absolute()
        if path is not None:
            _make_folder(path)
        with self._opening(path) as claim:
            if (path is not None and _has_files(path)) or self._connect(claim).has_decisions():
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
            raise ValueError(f"folder: {_without_checkpoint(folder)}")
        ledger = cls.__new__(cls)
        with ledger._opening(folder) as claim:
            saved = _read_checkpoint(folder)
            ledger._configure(**saved["settings"])
            ledger._connect(claim)
            ledger._resume(folder, saved, module, own, short_log)
        return ledger

    @property
    def agent(self) -> Agent:
        """The agent that acts and learns. One that replaces it learns the pending decisions."""
        return self._replay.agent

    @agent.setter
    def agent(self, agent: Agent) -> None:
        _check_agent(agent)
        with self._running():
            self._replay.catch_up()
            if self.folder:
                check_savable(agent)
            for pending in self._store.oldest():
                _check_successor(self.agent, agent, pending, self.default)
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
        now: float | None = None,
        ids: Any = None,
    ) -> tuple[list[str], Decision]:
        """Decide as `Agent.act` does. Returns an id for each round, and the decision.

        Your own `ids` are texts or whole numbers, which you must never use twice.
        """
        with self._call():
            context = self.agent.as_context(x, action_features, mask, choices)
            size, store = len(context), self._store
            ids = _new_ids(store.state.decisions, size) if ids is None else self._unused(ids, size)
            if self.folder and not store.state.decisions:
                _rehearse(self.agent, context, self.default)
            if not self.agent.rounds:  # a reduction's warm start shows in none of its counts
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
                needed = count * (len(records[0]) + OVERHEAD)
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
        ids, rewards = _as_ids(ids), torch.atleast_1d(as_tensor("reward", reward, "cpu").double())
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

    def _resume(
        self,
        folder: Path,
        saved: dict[str, Any],
        module: nn.Module | None,
        own: dict[str, Any],
        short_log: bool,
    ) -> None:
        path, log, store = folder / CHECKPOINT, folder / LOG, self._store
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
        self._replay = Replay(store, agent, folder, place["applied"], place["refused"])
        self._replay.catch_up()
        recover_tail(self._replay, log, self._settings())
        if len(parts) < len(own) or migration.is_old(saved["ledger"]):
            self._checkpoint()
            self._replay.agent = saving.rebuild(saving.read(path), path, module, own)
            self._checkpoint()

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

    def _unused(self, given: Any, size: int) -> list[str]:
        if len(ids := _as_ids(given)) != size:
            raise ValueError(f"ids: expected one for each of {size} rounds, got {len(ids)}")
        seen: set[str] = set()
        for id in ids:
            if id in seen or id in self._store:
                raise ValueError(f"ids: expected new ones, got {id!r} again")
            seen.add(id)
        return ids


def _check_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise ValueError(f"agent: expected a torchcb.Agent, got {type(agent).__name__}")


def _check_successor(old: Agent, new: Agent, pending: Batch, reward: float) -> None:
    """Refuse an agent that would misread the pending decisions, or could not learn from them."""
    advice = "settle them first, with ledger.advance(ledger.clock + ledger.window)"
    if old.schema and new.schema and old.schema.digest != new.schema.digest:
        raise ValueError(
            f"agent: the pending decisions were encoded with another schema; {advice}, or train "
            "it on a Log or Table made with schema=ledger.agent.schema"
        )
    try:
        copy.deepcopy(new).learn(unpack(pending.layout, pending.records), [reward])
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"agent: it cannot learn from the pending decisions ({error}); {advice}"
        ) from error


def _rehearse(agent: Agent, context: Context, reward: float) -> None:
    """Refuse now what a checkpoint would refuse a window from now, once the agent has learned."""
    if agent._all_built_in:
        return
    with suppress(Exception):  # a copy that cannot be made, or cannot learn this, shows nothing
        agent = copy.deepcopy(agent)
        agent.learn(agent.act(context), [reward] * len(context))
    check_savable(agent)


def _make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def _has_files(folder: Path) -> bool:
    """A start that failed leaves an empty log and empty tables, which do not count."""
    log = folder / LOG
    return (folder / CHECKPOINT).exists() or (log.exists() and log.stat().st_size > 0)


def _without_checkpoint(folder: Path) -> str:
    """What to say of a folder that has no checkpoint."""
    if (folder / PREVIOUS).exists():
        return f"{folder} lacks its {CHECKPOINT}; rename {PREVIOUS} to it, which loses nothing"
    advice = f"; if there was one, put its {CHECKPOINT} back" * (folder / DATABASE).exists()
    return f"there is no ledger in {folder}{advice}"


def _read_checkpoint(folder: Path) -> dict[str, Any]:
    saved = saving.read(folder / CHECKPOINT, folder / PREVIOUS)
    if "ledger" not in saved:
        raise ValueError(f"folder: {folder} holds an agent, but no ledger")
    if not (migration.is_old(saved["ledger"]) or (folder / DATABASE).exists()):
        raise ValueError(f"folder: {folder} lacks its {DATABASE}; put it back")
    return saved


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


def _new_ids(first: int, count: int) -> list[str]:
    """Random, so that no twin server repeats them, and in order, which keeps their index cheap."""
    token = f"{first:010x}{secrets.token_hex(8)}"
    return [f"{token}-{row}" for row in range(count)]


def _as_ids(ids: Any) -> list[str]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids = ids if isinstance(ids, list | tuple | range) else [ids]
    for id in ids:
        if not isinstance(id, str | Integral):
            raise ValueError(f"ids: expected texts or whole numbers, got {id!r:.60}")
    return list(map(str, ids))
