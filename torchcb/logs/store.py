"""A ledger's tables: its pending decisions, and the events that its checkpoints may lack."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from torchcb.logs import database
from torchcb.logs.clock import Clock
from torchcb.logs.pending import Row

#: Kept as SQLite's `user_version`, which is 0 until the tables are made.
FORMAT = 1
TABLES = (
    "state (json TEXT)",
    "layouts (number INTEGER PRIMARY KEY, json TEXT UNIQUE)",
    "pending (number INTEGER PRIMARY KEY, id BLOB UNIQUE, time, layout INTEGER, record, reward)",
    "events (number INTEGER PRIMARY KEY, layout TEXT, settled TEXT, records BLOB)",
)
ROWS = (
    "SELECT pending.number, id, time, json, record, reward "
    "FROM pending CROSS JOIN layouts ON layout = layouts.number"
)


@dataclass
class State:
    """What is committed with every change. Its fields are part of the format.

    Attributes:
        identity: Ties the database to its checkpoints.
        decisions: How many were ever made. Each has its place in that order as its number.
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
    events: int = 0
    trimmed: int = 0
    logged: int = 0
    log_size: int = 0
    shifts: list[tuple[int, float, float]] = field(default_factory=list)


class Event(NamedTuple):
    """A batch that the agent decided, or if it has `settled` ids, times and rewards, learned."""

    number: int
    layout: str
    settled: tuple[list[str], list[float], list[float]] | None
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
    def transaction(self) -> Iterator[State]:
        """When the block ends, all of its changes are on disk. If it raises, none is."""
        with database.explaining(self.path):
            try:
                self._execute("BEGIN")
                yield self.state
                text = json.dumps(vars(self.state) | {"clock": vars(self.state.clock)})
                self._execute("UPDATE state SET json = ?1 WHERE json IS NOT ?1", (text,))
                self._execute("COMMIT")
            except BaseException:
                self.connection.rollback()
                self.open()
                raise

    def add(self, rows: Sequence[Row]) -> None:
        """Make these decisions pending. They are no older than any other."""
        state = self.state
        for layout, run in groupby(rows, attrgetter("layout")):
            kind = self._layout_number(layout)
            values = [
                (number, _key(row.id), row.time, kind, row.record, row.reward)
                for number, row in enumerate(run, state.decisions + 1)
            ]
            self.connection.executemany("INSERT INTO pending VALUES (?, ?, ?, ?, ?, ?)", values)
            state.decisions += len(values)
            state.pending += len(values)

    def find(self, id: str) -> Row | None:
        """The pending decision with this id, if there is one."""
        found = self._execute(f"{ROWS} WHERE id = ?", (_key(id),)).fetchone()
        return found and self._row(*found)

    def reward(self, id: str, reward: float) -> bool:
        """Give a pending decision its first reward. Returns whether this was one."""
        query = "UPDATE pending SET reward = ? WHERE id = ? AND reward IS NULL"
        return self._execute(query, (reward, _key(id))).rowcount == 1

    def due(self, window: float, now: float, limit: int) -> list[Row]:
        """The oldest `limit` decisions that have waited for at least `window`."""
        with closing(self._execute(f"{ROWS} ORDER BY pending.number")) as cursor:
            rows = (self._row(*found) for found in cursor)
            return list(islice(takewhile(lambda row: row.time + window <= now, rows), limit))

    def set_clock(self, clock: Clock) -> None:
        """Move the clock, and with it the times of the pending decisions, as they are read."""
        state, (oldest,) = self.state, self._execute("SELECT min(number) FROM pending").fetchone()
        shifts = [*state.shifts, (state.decisions, state.clock.time, clock.time)]
        state.shifts = [shift for shift in shifts if oldest and shift[0] >= oldest]
        state.clock = clock

    def settle(self, rows: Sequence[Row], default: float) -> None:
        """Take decisions out of the pending ones, into an event for each run of one shape."""
        keys = [(_key(row.id),) for row in rows]
        removed = self.connection.executemany("DELETE FROM pending WHERE id = ?", keys).rowcount
        self.state.pending -= removed
        for layout, run in groupby(rows, attrgetter("layout")):
            ids, times, _, records, held = zip(*run, strict=True)
            rewards = [default if reward is None else reward for reward in held]
            self.record(layout, records, json.dumps([ids, times, rewards]))
            self.state.defaulted += (unpaid := held.count(None))
            self.state.rewarded += len(held) - unpaid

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

    def _layout_number(self, layout: str) -> int:
        self._execute("INSERT OR IGNORE INTO layouts (json) VALUES (?)", (layout,))
        return self._execute("SELECT number FROM layouts WHERE json = ?", (layout,)).fetchone()[0]

    def _row(self, number: int, key: bytes, time: float, *rest: Any) -> Row:
        for last, old, new in self.state.shifts:
            if number <= last:
                time = time - old + new
        return Row(key.decode(errors="surrogatepass"), time, *rest)


def _key(id: str) -> bytes:
    """Any text at all, with NULs or lone surrogates too, which SQLite's own text cannot hold."""
    return id.encode(errors="surrogatepass")
