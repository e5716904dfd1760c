"""Find the column that says when each row of a log happened, and read it."""

import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from torchcb.data import Column, find, parse

_TIME = r"time( ?stamp)?|date( ?time)?|ts|dt|epoch|when"
_EVENT = r"event|log(ged)?|request(ed)?|decision|decided|impression|served|shown|sent|unix"
#: Names that mean the row's own time, such as time, eventTime or date_utc.
OWN_TIME = re.compile(rf"(({_EVENT}) ?)?({_TIME})( (utc|[mun]?s))?|({_EVENT}|created) (at|on)")
#: Names that may mean it, such as day, order_date or updated_at, but not time_left.
ANY_TIME = re.compile(rf"(.* )?({_TIME}|day|week|month|year|round|step|created|at|t)( utc)?")
#: Numbers from here up are dates such as 20240131 or Unix times, and not durations.
LEAST_STAMP = 10**7
#: A column runs with the rows, or against them, if its correlation with their order is this.
TREND = 0.9
IN_ORDER = "if the rows are already in order, pass time=False (--time none)"


class Times(NamedTuple):
    """When a log's rows happened.

    Attributes:
        column: The name of the column that the times came from, if it is no feature.
        values: (n,) the times, if there are any.
        doubt: Why the rows cannot be put in order without being told how, if they cannot.
    """

    column: str | None = None
    values: np.ndarray | None = None
    doubt: str | None = None


def is_timestamp(name: str) -> bool:
    return _words(name) == "timestamp"


def may_be_time(name: str) -> bool:
    """Whether a column of this name is worth reading in search of the time."""
    return _is_own(name) or bool(ANY_TIME.fullmatch(_words(name)))


def as_times(time: Any, columns: Mapping[str, np.ndarray]) -> Times:
    """A log's argument `time`: None to find it, a column's name, False, or the times."""
    if time is None:
        return find_times(columns)
    if isinstance(time, str):
        name = find(time, columns, "time")
        return Times(name, read_times(name, columns[name]))
    return time if isinstance(time, Times) else Times(values=None if time is False else time)


def find_times(columns: Mapping[str, np.ndarray], dropped: Collection[str] = ()) -> Times:
    """The column of times among these. In order of preference, that is

    1. "timestamp";
    2. a column named as the row's own time, of dates or Unix times, or that runs with the rows;
    3. any other that runs with the rows, and holds dates or has a name that speaks of time.

    Of two alike, it is the one with more different times. One of the last kind that holds small
    numbers, such as a month, stays a feature. A "timestamp" must be readable unless `dropped`.
    """
    found: dict[str, np.ndarray] = {}
    doubt = None
    for name, cells in columns.items():
        if not (may_be_time(name) or _starts_with_a_date(cells)):
            continue
        try:
            times = read_times(name, cells)
        except ValueError as error:
            if is_timestamp(name) and name not in dropped:
                raise
            if _is_own(name) and any(re.search(r"\d", str(cell)) for cell in cells[:100]):
                doubt = str(error)
            continue
        if is_timestamp(name):
            return Times(name, times)
        if _has_trend(times) or (_is_own(name) and times.min() >= LEAST_STAMP):
            found[name] = times
        elif _is_own(name) and times.min() < times.max():
            doubt = (
                f"column {name!r}: it may say when each row happened, or be a quantity such as a "
                f"duration; to order the rows by it pass time={name!r} (--time), or {IN_ORDER}"
            )
    if not found:
        return Times(doubt=doubt)
    name = max(found, key=lambda name: (_is_own(name), len(np.unique(found[name]))))
    return Times(name if _is_own(name) or found[name].min() >= LEAST_STAMP else None, found[name])


def read_times(name: str, cells: np.ndarray) -> np.ndarray:
    """Numbers as they are, and dates as seconds. A date with no zone is taken as UTC."""
    if cells.dtype.kind == "M":
        cells = (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if cells.dtype.kind in "iuf" and cells.ndim == 1:
        seconds = np.ma.filled(cells.astype(np.float64), np.nan)
        column = Column(name, seconds, cells=cells)
    else:
        column = parse(name, cells, categorical=True)
        seconds = np.array([_seconds(text) for text in column.categories or ()])[column.values]
    expected = "a number, or a date such as 2024-01-31 23:59:00"
    column.refuse(~np.isfinite(seconds), expected, f"; {IN_ORDER}")
    return seconds


def _is_own(name: str) -> bool:
    return bool(OWN_TIME.fullmatch(_words(name)))


def _words(name: str) -> str:
    return " ".join(re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)).strip().casefold()


def _starts_with_a_date(cells: np.ndarray) -> bool:
    return cells.dtype.kind in "MOU" and bool(re.match(r"\s*\d{4}-\d\d-\d\d", str(cells[0])))


def _has_trend(times: np.ndarray) -> bool:
    """Whether they rise or fall through the rows: all the way, or apart from some jitter."""
    steps = np.diff(times)
    if not steps.any():
        return False
    if (steps >= 0).all() or (steps <= 0).all():
        return True
    return bool(abs(np.corrcoef(times, np.arange(len(times)))[0, 1]) >= TREND)


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
