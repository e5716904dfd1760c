"""Find the column that says when each row of a log happened, and read it."""

import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from torchcb.data import Column, find, parse
from torchcb.data.columns import DATE, read_number

_TIME = r"time( ?stamp)?|date( ?time)?|ts|dt|epoch|when"
_EVENT = r"event|log(ged)?|request(ed)?|decision|decided|impression|served|shown|sent|unix"
#: Names that mean the row's own time, such as time, eventTime or date_utc.
OWN_TIME = re.compile(rf"(({_EVENT}) ?)?({_TIME})( (utc|[mun]?s))?|({_EVENT}|created) (at|on)")
#: Names that count time, as long as no other word comes before them.
PERIOD = re.compile(r"day|week|month|year|round|step|t")
#: Names that may mean it, such as day, order_date or updated_at, but not time_left.
ANY_TIME = re.compile(rf"(.* )?({_TIME}|{PERIOD.pattern}|created|at)( utc)?")
#: Numbers from here up are dates such as 20240131 or Unix times, and not durations.
LEAST_STAMP = 10**7
#: A column runs with the rows, or against them, if its correlation with their order is this.
TREND = 0.9
IN_ORDER = "if the rows are already in order, pass time=False (--time none)"


class Times(NamedTuple):
    """When a log's rows happened.

    Attributes:
        columns: The names of the columns that are no features, since they hold times.
        values: (n,) the times, if there are any.
        doubt: Why the rows cannot be put in order without being told how, if they cannot.
    """

    columns: tuple[str, ...] = ()
    values: np.ndarray | None = None
    doubt: str | None = None


def is_timestamp(name: str) -> bool:
    return _words(name) == "timestamp"


def may_be_time(name: str) -> bool:
    """Whether a column of this name is worth reading in search of the time."""
    return _is_own(name) or bool(ANY_TIME.fullmatch(_words(name)))


def as_times(time: Any, columns: Mapping[str, np.ndarray], dropped: Collection[str] = ()) -> Times:
    """A log's argument `time`: None to find it, a column's name, False, or the times.

    Whichever it is, dates under a name such as `time` are set aside: they cannot be a feature.
    """
    if isinstance(time, Times):
        return time
    if time is None:
        times = _find_times(columns, dropped)
    elif isinstance(time, str):
        name = find(time, columns, "time")
        times = Times((name,), read_times(name, columns[name]))
    else:
        times = Times(values=None if time is False else time)
    dates = (name for name, cells in columns.items() if _is_own(name) and _is_date(cells[0]))
    return times._replace(columns=(*times.columns, *dates))


def _find_times(columns: Mapping[str, np.ndarray], dropped: Collection[str]) -> Times:
    """The times in "timestamp", which must be readable unless `dropped`; or else in the clocks.

    A clock runs with or against the rows, and holds dates or has a name such as `time` or `day`;
    or it holds dates, in any order, under a name for the row's own time. Any other column that
    speaks of time and would change the order is a doubt.
    """
    clocks: dict[str, np.ndarray] = {}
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
            return Times((name,), times)
        own, dated, trend = _is_own(name), times.min() >= LEAST_STAMP, _trend(times)
        if (own and dated) or (trend and (own or dated or PERIOD.fullmatch(_words(name)))):
            clocks[name] = times
        elif (own or trend) and (np.diff(times) < 0).any():
            doubt = (
                f"column {name!r}: it may say when each row happened, or be a quantity such as a "
                f"duration; to order the rows by it pass time={name!r} (--time), or {IN_ORDER}"
            )
    return _agreed(clocks, doubt) if clocks else Times(doubt=doubt)


def _agreed(clocks: Mapping[str, np.ndarray], doubt: str | None) -> Times:
    """The finest clock, if the others agree. The file's order must bear it out against a doubt."""
    name = max(clocks, key=lambda name: (_is_own(name), len(np.unique(clocks[name]))))
    times, order = clocks[name], np.argsort(clocks[name], kind="stable")
    aside = (name,) if _is_own(name) or times.min() >= LEAST_STAMP else ()
    for other, values in clocks.items():
        if np.ptp(values) and _trend(values[order]) != 1:
            doubt = (
                f"columns {name!r} and {other!r}: they put the rows in different orders; pass the "
                f"one that says when each decision was made as time (--time), or {IN_ORDER}"
            )
            return Times(aside, doubt=doubt)
    return Times(aside, doubt=doubt) if doubt and not _trend(times) else Times(aside, times)


def read_times(name: str, cells: np.ndarray) -> np.ndarray:
    """Numbers as they are, and dates as seconds. A date with no zone is taken as UTC."""
    if cells.dtype.kind == "M":
        cells = (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if cells.dtype.kind in "iuf" and cells.ndim == 1:
        seconds = np.ma.filled(cells.astype(np.float64), np.nan)
        column = Column(name, seconds, cells=cells)
    else:
        column = parse(name, cells, categorical=True)
        seconds = np.array([as_seconds(text) for text in column.categories or ()])[column.values]
    expected = "a number, or a date such as 2024-01-31 23:59:00"
    column.refuse(~np.isfinite(seconds), expected, f"; {IN_ORDER}")
    return seconds


def _is_own(name: str) -> bool:
    return bool(OWN_TIME.fullmatch(_words(name)))


def _words(name: str) -> str:
    return " ".join(re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)).strip().casefold()


def _starts_with_a_date(cells: np.ndarray) -> bool:
    return cells.dtype.kind in "MOU" and bool(re.match(r"\s*\d{4}-\d\d-\d\d", str(cells[0])))


def _is_date(cell: Any) -> bool:
    """Whether it is a date in any country's form."""
    return bool(DATE.fullmatch(str(cell).strip()))


def _trend(times: np.ndarray) -> int:
    """1 if they rise through the rows and -1 if they fall, apart from some jitter; or else 0."""
    steps = np.diff(times)
    if (steps >= 0).all() or (steps <= 0).all():
        return int(np.sign(times[-1] - times[0]))
    correlation = np.corrcoef(times, np.arange(len(times)))[0, 1]
    return int(np.sign(correlation)) if abs(correlation) >= TREND else 0


def as_seconds(text: str) -> float:
    """A number, or an ISO date as a Unix time; NaN for any other text."""
    try:
        if ":" not in text and (number := read_number(text)) is not None:
            return number
        moment = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
