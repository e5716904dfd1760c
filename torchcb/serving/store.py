"""A ledger's tables: its pending decisions, and the events that its checkpoints may lack."""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, filterfalse, groupby, islice, repeat, takewhile
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from torchcb.serving import database
from torchcb.serving.clock import Clock
from torchcb.serving.pending import Batch, split

#: Kept as SQLite's `user_version`, which is 0 until the tables are made.
FORMAT = 1
TABLES = (
    "state (json TEXT)",
    "layouts (number INTEGER PRIMARY KEY, json TEXT UNIQUE)",
    "pending (number INTEGER PRIMARY KEY, id BLOB UNIQUE, time, layout, record, reward, paid)",
    "answers (number INTEGER PRIMARY KEY, id BLOB UNIQUE, request BLOB, answer TEXT)",
    "events (number INTEGER PRIMARY KEY, layout TEXT, settled TEXT, records BLOB)",
)
ROWS = "SELECT layout, number, id, time, record, reward, paid FROM pending"
#: All that a place has been paid, if it was not seen. SQLite cannot hold a NaN.
UNSEEN = "?"
#: Once the decisions that are taken at one time have so many bytes, no more join them.
MOST_BYTES = 2**25


@dataclass
class State:
    """What is committed with every change. Its fields are part of the format.

    Attributes:
        identity: Ties the database to its checkpoints.
        decisions: How many were ever made. Each has its place in that order as its number.
        late: Those of the `ignored` rewards whose decisions were closed or unknown.
        reward: The sum over the settled decisions.
        followed: How many decisions came from other ledgers' logs, and `places` the bytes read.
        events: How many there ever were.
        trimmed: The last event that has been deleted.
        logged: The last event whose lines are synced to disk, and `log_size` the bytes they end at.
        shifts: For each setting of the clock, the last decision before it and the two times.
    """

    identity: str
    clock: Clock = field(default_factory=Clock)
    pending: int = 0
    decisions: int = 0
    rewarded: int = 0
    defaulted: int = 0
    ignored: int = 0
    late: int = 0
    reward: float = 0.0
    followed: int = 0
    places: dict[str, int] = field(default_factory=dict)
    events: int = 0
    trimmed: int = 0
    logged: int = 0
    log_size: int = 0
    shifts: list[tuple[int, float, float]] = field(default_factory=list)


class Event(NamedTuple):
    """A batch that the agent decided, or if it has `settled` ids, times and rewards, learned.

    The time at which they were settled comes last. Another ledger's decisions have no ids or
    times here, and are not logged.
    """

    number: int
    layout: str
    settled: tuple[list[str], list[float], list[float], float | None] | None
    records: bytes


class Store:
    """The tables, in a file or in memory. Change them, and `state`, only in a `transaction`."""

    state: State

    def __init__(self, path: Path | None) -> None:
        self.path, self.connection = path, database.connect(path)
        self._execute = self.connection.execute

    def open(self) -> bool:
        """Read the state. Returns False if the tables were never made."""
        with database.explaining(self.path):
            (found,) = self._execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise ValueError(
                    f"folder: {self.path} has format {found}; it needs a newer torchcb"
                )
            if found:
                self._read_state()
        return bool(found)

    def has_decisions(self) -> bool:
        """Whether any was ever made."""
        return self.open() and self.state.decisions > 0

    @contextmanager
    def creating(self, state: State) -> Iterator[None]:
        """A transaction that starts by making empty tables."""
        self.state = state
        with self.transaction():
            for table in TABLES:
                self._execute(f"DROP TABLE IF EXISTS {table.split()[0]}")
                self._execute(f"CREATE TABLE {table}")
            self._execute("INSERT INTO state VALUES (NULL)")
            self._execute(f"PRAGMA user_version = {FORMAT}")
            yield

    @contextmanager
    def transaction(self, sync: bool = True) -> Iterator[State]:
        """When the block ends, all of its changes are on disk. If it raises, none is made.

        Without `sync`, a power cut may undo them, whole, until a later change is synced.
        """
        with database.explaining(self.path):
            try:
                self._execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._execute("BEGIN")
                yield self.state
                text = json.dumps(vars(self.state) | {"clock": vars(self.state.clock)})
                self._execute("UPDATE state SET json = ?1 WHERE json IS NOT ?1", (text,))
                self._execute("COMMIT")
            except BaseException:
                self.connection.rollback()
                self.open()
                raise

    def add(self, batch: Batch) -> None:
        """Make these decisions pending, with no rewards. They are no older than any other."""
        self._execute("INSERT OR IGNORE INTO layouts (json) VALUES (?)", (batch.layout,))
        query = "SELECT number FROM layouts WHERE json = ?"
        (kind,), state = self._execute(query, (batch.layout,)).fetchone(), self.state
        keys, records = map(_key, batch.ids), map(bytearray, batch.records)
        rows = zip(count(state.decisions + 1), keys, batch.times, repeat(kind), records)
        self.connection.executemany("INSERT INTO pending VALUES (?, ?, ?, ?, ?, NULL, '')", rows)
        state.decisions += len(batch.ids)
        state.pending += len(batch.ids)

    def reward(self, id: str, reward: float, event: str | None = None, closed: int = 0) -> bool:
        """Add to the reward of a decision after number `closed`, unless it has had this event.

        NaN marks one that has no reward as not seen, until it gets one.
        """
        if math.isnan(reward):
            query = "UPDATE pending SET paid = ? WHERE id = ? AND number > ? AND paid = ''"
            return self._execute(query, (UNSEEN, _key(id), closed)).rowcount == 1
        query = (
            "UPDATE pending SET reward = coalesce(reward + ?1, ?1), paid = paid || ?2 "
            "WHERE id = ?3 AND number > ?4 AND NOT instr(paid, ?2)"
        )
        mark = "-" if event is None else "," + hashlib.sha256(_key(event)).hexdigest()[:16]
        return self._execute(query, (reward, mark, _key(id), closed)).rowcount == 1

    def is_open(self, id: str, closed: int = 0) -> bool:
        """Whether a decision with this id is pending, and comes after number `closed`."""
        query = "SELECT 1 FROM pending WHERE id = ? AND number > ?"
        return bool(self._execute(query, (_key(id), closed)).fetchone())

    def answer(self, id: str) -> tuple[bytes, str] | None:
        """The digest of the request that had this id, and what it was answered."""
        query = "SELECT request, answer FROM answers WHERE id = ?"
        return self._execute(query, (_key(id),)).fetchone()

    def add_answers(self, answers: Iterable[tuple[str, bytes, str]], most: int) -> None:
        """Keep these, and forget all but the latest `most`."""
        rows = ((_key(id), *rest) for id, *rest in answers)
        self.connection.executemany("INSERT INTO answers VALUES (NULL, ?, ?, ?)", rows)
        query = "DELETE FROM answers WHERE number <= (SELECT max(number) FROM answers) - ?"
        self._execute(query, (most,))

    def take(self, ids: Iterable[str]) -> list[Batch]:
        """Remove those of these different ids that are pending, and return them in this order."""
        rows = (self._execute(f"{ROWS} WHERE id = ?", (_key(id),)).fetchone() for id in ids)
        found = list(filter(None, rows))
        self.connection.executemany("DELETE FROM pending WHERE number = ?", [r[1:2] for r in found])
        self.state.pending -= len(found)
        return list(self._batches(found))

    def take_due(self, window: float, now: float, limit: int) -> list[Batch]:
        """Remove and return the oldest `limit` decisions that have waited for at least `window`."""
        found, size = [], 0
        with closing(self._due(window, now)) as due:
            for row in islice(due, limit):
                found.append(row)
                if (size := size + len(row[4])) >= MOST_BYTES:
                    break
        self._execute("DELETE FROM pending WHERE number <= ?", (found[-1][1] if found else 0,))
        self.state.pending -= len(found)
        return list(self._batches(found))

    def samples(self) -> list[Batch]:
        """The oldest pending decision of each layout."""
        query = f"{ROWS} WHERE number IN (SELECT min(number) FROM pending GROUP BY layout)"
        return list(self._batches(self._execute(query).fetchall()))

    def has_due(self, window: float, now: float) -> bool:
        return any(self._due(window, now))

    def due(self, window: float, now: float) -> range:
        """The numbers from the oldest pending decision to the last whose window has closed."""
        if not self.has_due(window, now):
            return range(1, 1)
        query = "SELECT number, time FROM pending WHERE number >= ? ORDER BY number LIMIT 1"

        def closes(number: int) -> float:
            row = self._execute(query, (number,)).fetchone()
            return self._time(*row) + window if row else math.inf

        numbers = range(self._execute(query, (0,)).fetchone()[0], self.state.decisions + 1)
        return numbers[: bisect_right(numbers, now, key=closes)]

    def set_clock(self, clock: Clock) -> None:
        """Move the clock, and with it the times of the pending decisions, as they are read."""
        state, (oldest,) = self.state, self._execute("SELECT min(number) FROM pending").fetchone()
        shifts = [*state.shifts, (state.decisions, state.clock.time, clock.time)]
        state.shifts = [shift for shift in shifts if oldest and shift[0] >= oldest]
        state.clock = clock

    def settle(self, batches: Iterable[Batch], default: float, now: float) -> None:
        """Append an event for each batch, in which it is logged and learned from."""
        for layout, ids, times, records, held in chain.from_iterable(map(split, batches)):
            rewards = [default if reward is None else reward for reward in held]
            self.record(layout, records, json.dumps([ids, times, rewards, now]))
            self.state.defaulted += (unpaid := held.count(None))
            self.state.rewarded += len(held) - unpaid
            self.state.reward += sum(filterfalse(math.isnan, rewards))

    def teach(self, batches: Iterable[Batch]) -> None:
        """Append an event for each batch of another ledger's, in which it is only learned from."""
        for batch in chain.from_iterable(map(split, batches)):
            self.record(batch.layout, batch.records, json.dumps([[], [], batch.rewards, None]))
            self.state.followed += len(batch.records)

    def record(self, layout: str, records: Sequence[bytes], settled: str | None = None) -> None:
        """Append an event."""
        self.state.events += 1
        values = self.state.events, layout, settled, b"".join(records)
        self._execute("INSERT INTO events VALUES (?, ?, ?, ?)", values)

    def event(self, number: int) -> Event:
        query = "SELECT layout, settled, records FROM events WHERE number = ?"
        layout, settled, records = self._execute(query, (number,)).fetchone()
        return Event(number, layout, settled and json.loads(settled), records)

    def trim(self, last: int) -> None:
        """Delete the events up to this one. SQLite uses their pages again."""
        self._execute("DELETE FROM events WHERE number <= ?", (last,))
        self.state.trimmed = max(self.state.trimmed, last)

    def _read_state(self) -> None:
        saved = json.loads(self._execute("SELECT json FROM state").fetchone()[0])
        self.state = State(**saved | {"clock": Clock(**saved["clock"])})

    def _due(self, window: float, now: float) -> Generator[tuple]:
        with closing(self._execute(f"{ROWS} ORDER BY number")) as rows:
            yield from takewhile(lambda row: self._time(row[1], row[3]) + window <= now, rows)

    def _time(self, number: int, time: float) -> float:
        for last, old, new in self.state.shifts:
            if number <= last:
                time = time - old + new
        return time

    def _batches(self, rows: list[tuple]) -> Iterator[Batch]:
        for kind, run in groupby(rows, itemgetter(0)):
            _, numbers, keys, times, records, held, paid = zip(*run, strict=True)
            rewards = [math.nan if p == UNSEEN else r for r, p in zip(held, paid, strict=True)]
            query = "SELECT json FROM layouts WHERE number = ?"
            (layout,) = self._execute(query, (kind,)).fetchone()
            ids = [key.decode("utf-8", "surrogatepass") for key in keys]
            yield Batch(layout, ids, list(map(self._time, numbers, times)), records, rewards)


def _key(id: str) -> bytearray:
    """Any text at all, with NULs or lone surrogates too, which SQLite's own text cannot hold."""
    return bytearray(id, "utf-8", "surrogatepass")  # sqlite3 binds this faster than bytes
