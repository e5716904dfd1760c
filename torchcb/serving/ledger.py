"""Join rewards that come late to the decisions that earned them."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from torchcb.agents import Agent
from torchcb.core import Context, Decision, Requests
from torchcb.core.checks import check_count, check_number, check_range
from torchcb.core.memory import check_memory
from torchcb.core.requests import MAX_ACTIONS
from torchcb.core.state import check_savable
from torchcb.serving.admission import check_agent, check_successor, check_teachable, rehearse
from torchcb.serving.answers import Answer, Retries
from torchcb.serving.errors import blaming_request
from torchcb.serving.exploring import explored
from torchcb.serving.folder import (
    CHECKPOINT,
    LOG,
    has_files,
    make_folder,
    read_checkpoint,
    without_checkpoint,
)
from torchcb.serving.ids import as_ids, check_unused, new_ids, one_each
from torchcb.serving.named import offering_all
from torchcb.serving.peers import Peer
from torchcb.serving.pending import Batch, pack
from torchcb.serving.recovery import resume
from torchcb.serving.replay import Replay
from torchcb.serving.slates import by_place, check_kinds, place_ids
from torchcb.serving.store import State
from torchcb.serving.upkeep import Upkeep

#: About how many bytes the database adds to a decision, with its id and its reward.
OVERHEAD = 150
#: Rewards that add up are at most this large, so that their sum is finite.
MAX_REWARD = 1e50


class Ledger(Upkeep):
    """Hands out an agent's decisions under ids, and has it learn from each exactly once.

    With a folder, what `act` or `reward` has returned for survives a kill or a power cut.

    Time is the number `now`: by default the wall clock, in seconds, or else your own, in any unit.
    The ledger's clock is the largest `now` so far, and every call first settles the decisions whose
    windows have closed, unless `start` has left that to a thread. Threads may share a ledger; a
    forked process may not.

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
        explore: The share of decisions that are drawn uniformly from the actions on offer, so
            that the log can judge other policies. The logged probabilities include it.
        dashboard: Write TensorBoard's events into the folder.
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
        explore: float = 0.0,
        dashboard: bool = False,
    ) -> None:
        check_agent(agent)
        self._configure(window, default, hold, capacity, checkpoint_every, explore)
        check_teachable("explore", explore, agent)
        if dashboard and folder is None:
            raise ValueError("dashboard: expected a folder to write it in, got none")
        path = None if folder is None else Path(folder).expanduser().absolute()
        if path is not None:
            make_folder(path)
        with self._opening(path) as claim:
            if (path is not None and has_files(path)) or self._connect(claim).has_decisions():
                raise ValueError(f"folder: {folder} is in use; to continue it, call Ledger.load")
            with self._store.creating(State(secrets.token_hex(16))):
                self._replay = Replay(self._store, agent, path)
            self._checkpoint()
            self._open_dashboard(dashboard, claim)

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        module: nn.Module | None = None,
        *,
        short_log: bool = False,
        skip_errors: bool = False,
        dashboard: bool = False,
        **own: Any,
    ) -> Self:
        """Continue from the last call that returned, however the ledger was stopped.

        `module` and `own` are as for `torchcb.load`; a new `seed` or exploration setting is kept
        for later loads. A log that has lost lines is refused, unless `short_log`: then it goes on
        from its last whole line. With `skip_errors`, until it is closed, a decision whose learning
        raises any error is logged and counted as refused, and the agent stays as it was.
        """
        folder = Path(folder).expanduser().absolute()
        if not (folder / CHECKPOINT).is_file():
            raise ValueError(f"folder: {without_checkpoint(folder)}")
        ledger = cls.__new__(cls)
        with ledger._opening(folder) as claim:
            saved = read_checkpoint(folder)
            ledger._configure(**saved["settings"])
            store = ledger._connect(claim)
            ledger._replay = resume(store, folder, saved, module, own, short_log, skip_errors)
            ledger._saved_settings = ledger._settings()
            ledger._open_dashboard(dashboard, claim)
        return ledger

    @property
    def agent(self) -> Agent:
        """The agent that acts and learns. One that replaces it learns the pending decisions."""
        return self._replay.agent

    @agent.setter
    def agent(self, agent: Agent) -> None:
        check_agent(agent)
        check_teachable("explore", self.explore or self._peers, agent)
        with self._running():
            self._catch_up()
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

    @property
    def status(self) -> dict[str, float]:
        """The `counts` and more, without waiting for a call in progress.

        The "decisions" ever made; those "pending", and the "backlog" among them whose windows have
        closed; the ignored rewards that were "late" or unknown; the sum of the settled "reward";
        the decisions "followed" in other logs; and the rewards that the agent has "learned".
        """
        state = self._store.state
        names = ("decisions", "pending", "late", "reward", "followed")
        more = {"backlog": self._backlog, "learned": self.agent.learned}
        return {name: getattr(state, name) for name in names} | self.counts | more

    @property
    def error(self) -> str | None:
        """Why the thread of `start` cannot go on, such as a full disk. It keeps trying."""
        return self._worker.error if self._worker else None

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
        slots: int | None = None,
        now: float | None = None,
        ids: Any = None,
    ) -> tuple[list[str], Decision]:
        """Decide as `Agent.act` does. Returns an id for each round, and the decision.

        Raw rows are kept and logged as they came, with their actions' names.
        Your own `ids` are texts or whole numbers, which you must never use twice.
        """
        start = time.perf_counter()
        with self._call():
            if all(part is None for part in (action_features, mask, choices, actions)):
                x = offering_all(x, self.agent.schema)
            context = self.agent.as_context(x, action_features, mask, choices, actions=actions)
            given = None if ids is None else as_ids(ids)
            made = self._decide(context, one_each("ids", given, len(context)), now, slots)
        if self.dashboard:
            self.dashboard.timings.append(time.perf_counter() - start)
        return made

    def decide(
        self,
        rows: Any,
        actions: Any = None,
        *,
        slots: int | None = None,
        now: float | None = None,
        ids: Any = None,
    ) -> list[Answer]:
        """As `act` for raw rows, but safe to retry. Returns each one's id, action and propensity.

        A request that comes again with your own id gets the answer that it got before, if it is
        among the latest `capacity` that had one. An id of None asks for a new one.
        """
        with self._call():
            with blaming_request():
                if self.agent.spec and self.agent.spec.interval:
                    raise ValueError(
                        "agent: its action is a number, which decide cannot give; use act"
                    )
                given = offering_all(rows, self.agent.schema) if actions is None else rows
                requests = given if isinstance(given, Requests) else Requests.of(given, actions)
                ids = one_each("ids", ids, len(requests))
            retries = Retries(self._store, requests, ids, slots)

            def remember(ids: list[str], decision: Decision) -> None:
                answers = map(Answer, ids, decision.names, decision.propensity.tolist())
                retries.remember(list(answers), self.capacity)

            if new := retries.new:
                requests = requests if len(new) == len(requests) else requests[new]
                self._decide(requests, [ids[place] for place in new], now, slots, remember)
        return list(filter(None, retries.answers))

    def reward(
        self,
        ids: Any,
        reward: Any,
        *,
        now: float | None = None,
        event: Any = None,
        place: Any = None,
    ) -> list[bool]:
        """Take the reward of one id, or of each of many. Returns whether each one counts.

        A reward counts only before its decision's window closes. Those of different events add
        up, such as a "click" and a "purchase", and a repeat of an event does not count. `event` is
        one name, or one for each id. No name is an event too.

        For slates, give the `place` that the rewards are for, or one for each id; or else a reward
        for each place, and the answer has an entry for each. NaN or None says that a place was not
        seen, so that it teaches nothing unless it gets a reward after all.
        """
        ids, rewards = by_place(as_ids(ids), reward, place)
        event = [event] * len(ids) if isinstance(event, str) else event
        events = one_each("event", event, len(ids))
        if any(name is not None for name in events):
            if not self.hold:
                raise ValueError("event: rewards add up only with hold=True")
            check_range(
                "reward", rewards.nan_to_num(0), -MAX_REWARD, MAX_REWARD, "a size of at most 1e50"
            )
        with self._call():
            clock, store = self._pass_time(now), self._store
            closed = store.due(self.window, clock.time).stop - 1 if self._worker else 0
            with store.transaction() as state:
                paid = zip(ids, rewards.tolist(), events, strict=True)
                counted = [store.reward(*each, closed) for each in paid]
                ignored = [id for id, counts in zip(ids, counted, strict=True) if not counts]
                check_kinds(ignored, store)
                state.clock = clock
                state.ignored += len(ignored)
                state.late += sum(not store.is_open(id, closed) for id in ignored)
                if not self.hold:
                    store.settle(store.take(compress(ids, counted)), self.default, clock.time)
        return counted

    def start(self, follow: Iterable[str | PathLike[str]] = ()) -> Self:
        """From now on, close windows, learn and write checkpoints in a thread, by the wall clock.

        The thread works in short turns between the calls. It also learns from the logs that it is
        to `follow`, which other ledgers write, and reads each line once, also across restarts.
        """
        logs = [follow] if isinstance(follow, str | PathLike) else list(follow)
        with self._running():
            check_teachable("follow", logs, self.agent)
            if self._worker or not self.hold:
                why = "has been started already" if self._worker else "needs hold=True to start"
                raise ValueError(f"ledger: it {why}")
            self._moved(None)
            own = self.folder and self.folder / LOG
            self._start([Peer(Path(log).expanduser().absolute(), own) for log in logs])
        return self

    def configure(self, **settings: Any) -> None:
        """Check and change the constructor's settings, such as `window` or `explore`.

        Decisions whose windows have closed keep the old `window` and `default`. The other pending
        ones get the new.
        """
        with self._call():
            check_teachable("explore", settings.get("explore"), self.agent)
            if self._worker and not settings.get("hold", True):
                raise ValueError("hold: a ledger that has been started needs it")
            old = self._settings()
            if any(settings.get(name, old[name]) != old[name] for name in ("window", "default")):
                self._settle(self._present())
            self._configure(**old | settings)

    def advance(self, now: float | None = None) -> None:
        """Let time pass, with no decision and no reward."""
        with self._call():
            self._settle(clock := self._moved(now))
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
            self._catch_up()
            self._checkpoint()

    def close(self) -> None:
        """Write a checkpoint, and let go of the folder. Pending decisions stay pending.

        If the checkpoint cannot be written, the ledger stays open for another try.
        """
        self._release(save=True)

    def _decide(
        self,
        context: Context | Requests,
        given: Sequence[str | None],
        now: float | None,
        slots: int | None,
        within_commit: Callable[[list[str], Decision], None] | None = None,
    ) -> tuple[list[str], Decision]:
        store = self._store
        with blaming_request():
            check_number(
                "slots", 1 if slots is None else check_count("slots", slots), 1, MAX_ACTIONS
            )
            own = [id for id in given if id is not None]
            check_unused(own + place_ids(own, slots) if slots else own, store)
        fresh, size = new_ids(store.state.decisions, len(context)), len(context) * (slots or 1)
        ids = [new if id is None else id for id, new in zip(given, fresh, strict=True)]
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
        with blaming_request():
            decision = self.agent.act(context, **{"slots": slots} if slots else {})
            decision = explored(decision, self.explore, self.agent)
        layout, records = pack(places := decision.places())
        if self.folder is None:
            count, advice = len(self) + size, "shorten the window, or give the ledger a folder"
            needed = count * (sum(map(len, records)) // size + OVERHEAD)
            check_memory("ledger", f"{count:,} pending decisions", needed, advice)
        with store.transaction() as state:
            state.clock = clock
            store.add(
                Batch(layout, place_ids(ids, slots), [clock.time] * size, records, [None] * size)
            )
            store.record(layout, records)
            if within_commit:
                within_commit(ids, decision)
        self._replay.acted(len(decision), records)
        if self.dashboard:
            self.dashboard.add_decided(places, self)
        return ids, decision
