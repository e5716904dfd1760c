"""Join rewards that come late to the decisions that earned them."""

import json
import logging
import math
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchcb import saving
from torchcb.agents import Agent
from torchcb.core import Context, Decision
from torchcb.core.checks import as_tensor, check_count, check_finite, check_number, check_shape
from torchcb.core.files import keep_previous, locking, remove_abandoned
from torchcb.core.inputs import build_context, check_context
from torchcb.logs import journal
from torchcb.logs.pending import Pending

CHECKPOINT, PREVIOUS, LOG = "checkpoint.pt", "previous.pt", "log.jsonl"
SETTINGS = ("window", "default", "hold", "capacity", "checkpoint_every")
#: The most decisions that are unpacked and learned from at once.
BATCH = 4096


class Ledger:
    """Hands out an agent's decisions under ids, and has it learn from each exactly once.

    Time is the number `now`, in any unit. The ledger's clock is the largest `now` so far, and
    every call first settles the decisions whose windows have closed. Threads may share a ledger.

    Args:
        agent: Acts and learns.
        window: How long a decision waits for its reward.
        folder: Where the log and the checkpoint go. Without one, nothing is written.
        default: The reward of a decision that gets none in its window.
        hold: Learn from a reward only once its window closes. Otherwise clicks are learned at
            once and silences a window later, which flatters whatever was played of late.
        capacity: The most pending decisions. Beyond it, `act` refuses.
        checkpoint_every: Seconds of wall-clock time between checkpoints; 0 for one each call.

    Attributes:
        counts: The decisions "rewarded" and "defaulted"; those of them that the agent "refused"
            to learn from; and the rewards "ignored" as repeats, too late or unknown.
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
        if not isinstance(agent, Agent):
            raise ValueError(f"agent: expected a torchcb.Agent, got {type(agent).__name__}")
        self.agent, self.hold = agent, bool(hold)
        self.window = check_number("window", window, above=True)
        self.default = check_number("default", default, -math.inf)
        self.capacity = check_count("capacity", capacity)
        self.checkpoint_every = check_number("checkpoint_every", checkpoint_every)
        self.counts = dict.fromkeys(("rewarded", "defaulted", "refused", "ignored"), 0)
        self.clock, self.folder = -math.inf, None if folder is None else Path(folder).expanduser()
        self._pending = Pending()
        self._held: dict[str, float] = {}
        self._logged = 0
        self._mutex, self._stopped, self._saved = RLock(), "", time.monotonic()
        self._claim = ExitStack()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _claim(self.folder) as claim:
                log = self.folder / LOG  # a start that failed leaves an empty one
                if (self.folder / CHECKPOINT).exists() or (log.exists() and log.stat().st_size):
                    raise ValueError(
                        f"folder: {folder} is in use; to continue it, call Ledger.load"
                    )
                self.save()
                self._claim = claim.pop_all()

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        module: nn.Module | None = None,
        *,
        short_log: bool = False,
        **own: Any,
    ) -> Self:
        """Put the agent, the ledger and the log back as they were at the last checkpoint.

        `module` and `own` are as for `torchcb.load`. A log that has lost lines since then is
        refused, unless `short_log`: then it goes on from its last whole line.
        """
        folder = Path(folder).expanduser()
        if not (folder / CHECKPOINT).is_file():
            raise ValueError(f"folder: there is no ledger in {folder}")
        with _claim(folder) as claim:
            saved = saving.read(folder / CHECKPOINT, folder / PREVIOUS)
            if "ledger" not in saved:
                raise ValueError(f"folder: {folder} holds an agent, but no ledger")
            agent = saving.rebuild(saved, folder / CHECKPOINT, module, own)
            ledger = cls(agent, **saved["settings"])
            ledger.load_state_dict(saved["ledger"])
            ledger.folder = folder
            remove_abandoned(folder, CHECKPOINT, locked=True)
            if short_log:
                ledger._logged = min(ledger._logged, journal.whole_lines(folder / LOG))
                ledger.save()
            journal.write_at(folder / LOG, ledger._logged)
            ledger._claim = claim.pop_all()
        return ledger

    def __len__(self) -> int:
        """The number of pending decisions."""
        return len(self._pending)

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
        now: float,
        ids: Any = None,
    ) -> tuple[list[str], Decision]:
        """Decide as `Agent.act` does. Returns an id for each round, and the decision.

        Your own `ids` are texts or whole numbers, which you must never use twice.
        """
        parts = x, action_features, mask, choices
        if not isinstance(context := x, Context):
            context = build_context(*parts, first_round=0, device=self.agent.device)
        check_context(context, self.agent.spec)
        size = len(context)
        ids = _new_ids(size) if ids is None else _as_ids(ids)
        with self._running():
            self._check_new(ids, size)
            self._pass_time(now)
            if len(self) + size > self.capacity:
                raise ValueError(
                    f"capacity: expected at most {self.capacity:,} pending decisions, got "
                    f"{len(self):,} and {size:,} more; raise it, or shorten the window"
                )
            self._pending.add(ids, decision := self.agent.act(*parts), self.clock)
            try:
                self._save_if_due()
            except BaseException:  # nobody will play these, so they must not earn the default
                self._pending.remove(ids)
                raise
        return ids, decision

    def reward(self, ids: Any, reward: Any, *, now: float) -> list[bool]:
        """Take the reward of one id, or of each of many. Returns whether each one counts.

        Only a decision's first reward counts, and only before its window closes.
        """
        ids, rewards = _as_ids(ids), torch.atleast_1d(as_tensor("reward", reward, "cpu").double())
        check_shape("reward", rewards, (len(ids),))
        check_finite("reward", rewards)
        with self._running():
            self._pass_time(now)
            counted = []
            for id, value in zip(ids, rewards.tolist(), strict=True):
                counted.append(first := id in self._pending and id not in self._held)
                if first:
                    self._held[id] = value
            self.counts["ignored"] += counted.count(False)
            if not self.hold:
                self._settle([id for id, first in zip(ids, counted, strict=True) if first])
            self._save_if_due()
        return counted

    def advance(self, now: float) -> None:
        """Let time pass, with no decision and no reward."""
        with self._running():
            self._pass_time(now)
            self._save_if_due()

    def save(self) -> None:
        """Write a checkpoint now. A crash loses nothing that came before it."""
        with self._running():
            if self.folder is None:
                raise ValueError("folder: this ledger has none to save in")
            journal.write_at(self.folder / LOG, self._logged, sync=True)
            settings = {name: getattr(self, name) for name in SETTINGS}
            keep_previous(path := self.folder / CHECKPOINT, self.folder / PREVIOUS)
            saving.write(path, self.agent, settings=settings, ledger=self.state_dict())
            self._saved = time.monotonic()

    def close(self) -> None:
        """Write a checkpoint, and let go of the folder. Pending decisions stay pending.

        If the checkpoint cannot be written, the ledger stays open for another try.
        """
        with self._mutex:
            if self.folder is not None and not self._stopped:
                self.save()
            self._release()

    def state_dict(self) -> dict[str, Any]:
        """All but the agent, which has its own."""
        rewards = torch.from_numpy(np.fromiter(self._held.values(), np.float64, len(self._held)))
        return {
            "clock": self.clock,
            "logged": self._logged,
            "counts": dict(self.counts),
            "pending": self._pending.state_dict(),
            "held": json.dumps(list(self._held)),
            "rewards": rewards,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending.load_state_dict(state["pending"])
        self._held, self.counts = json.loads(state["held"]), dict(state["counts"])
        if "rewards" in state:  # format 1 has them beside their ids, in "held"
            self._held = dict(zip(self._held, state["rewards"].tolist(), strict=True))
        self.clock, self._logged = state["clock"], state["logged"]

    def _release(self) -> None:
        with self._mutex:
            self._claim.close()
            self._stopped = "is closed"

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._mutex:
            if self._stopped:
                raise ValueError(f"ledger: it {self._stopped}; to continue, call Ledger.load")
            yield

    def _pass_time(self, now: float) -> None:
        """Settle the decisions whose windows have closed."""
        self.clock = max(self.clock, check_number("now", now, -math.inf))
        while due := self._pending.older(self.window, self.clock, BATCH):
            self._settle(due)

    def _save_if_due(self) -> None:
        if self.folder and time.monotonic() - self._saved >= self.checkpoint_every:
            self.save()

    def _settle(self, ids: Sequence[str]) -> None:
        """Log these decisions, learn from them and forget them."""
        for batch, times, decision in self._pending.batches(ids):
            values = [self._held.get(id, self.default) for id in batch]
            reward, logged = torch.tensor(values, dtype=torch.float64, device="cpu"), 0
            if self.folder is not None:
                text = journal.lines(batch, times, decision, reward, self.agent.schema)
                logged = journal.write_at(self.folder / LOG, self._logged, text)
            # If this is cut short the agent may have learned in part, and must not be saved.
            self._stopped = "was interrupted while the agent learned"
            self._learn(decision, reward)
            self._pending.remove(batch)
            rewarded = sum(self._held.pop(id, None) is not None for id in batch)
            self.counts["rewarded"] += rewarded
            self.counts["defaulted"] += len(batch) - rewarded
            self._logged, self._stopped = logged, ""

    def _learn(self, decision: Decision, reward: Tensor) -> None:
        """Learn from every row that the agent accepts, so that one bad row cannot block all."""
        try:
            self.agent.learn(decision, reward)
        except ValueError as error:
            if half := len(decision) // 2:
                for rows in (slice(half), slice(half, None)):
                    self._learn(decision[rows], reward[rows])
            else:
                self.counts["refused"] += 1
                logging.getLogger(__name__).warning("The agent refused a decision. %s", error)

    def _check_new(self, ids: Sequence[str], size: int) -> None:
        if len(ids) != size:
            raise ValueError(f"ids: expected one for each of {size} rounds, got {len(ids)}")
        seen: set[str] = set()
        for id in ids:
            if id in seen or id in self._pending:
                raise ValueError(f"ids: expected new ones, got {id!r} again")
            seen.add(id)


def _claim(folder: Path) -> ExitStack:
    """The folder's lock, which a `with` block lets go of unless it is popped."""
    claim = ExitStack()
    claim.enter_context(locking(folder, f"folder: another ledger is open in {folder}"))
    return claim


def _new_ids(count: int) -> list[str]:
    """Ids that no seed or count decides, since a restart or a twin server would repeat those."""
    token = secrets.token_hex(8)
    return [f"{token}-{row}" for row in range(count)]


def _as_ids(ids: Any) -> list[str]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids = ids if isinstance(ids, list | tuple | range) else [ids]
    for id in ids:
        if not isinstance(id, str | Integral):
            raise ValueError(f"ids: expected texts or whole numbers, got {id!r:.60}")
    return list(map(str, ids))
