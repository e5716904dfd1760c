"""A ledger's clock, which refuses a time that cannot be in the unit of the earlier ones."""

import math
import time
from dataclasses import dataclass

from torchcb.core.checks import check_number

#: Today's timestamps are above this, in seconds and in every finer unit.
TIMESTAMP = 1e9
#: A jump of fewer windows than this is always believed.
WINDOWS = 10_000
#: Times within this many seconds of the wall clock, or within a window, are taken to follow it.
SKEW = 60.0


@dataclass(frozen=True)
class Clock:
    """The largest time so far.

    Attributes:
        lag: How far the wall clock was ahead of it when it was last moved.
    """

    time: float = -math.inf
    lag: float = 0.0

    @classmethod
    def at(cls, now: float | None) -> "Clock":
        """A clock that shows `now`, or by default the wall clock's time."""
        wall = time.time()
        now = wall if now is None else check_number("now", now, -math.inf)
        return cls(now, wall - now)

    def moved(self, now: float | None, window: float, in_use: bool) -> "Clock":
        """The clock after a call at `now`. Until it is `in_use`, any jump starts it again."""
        new = Clock.at(now)
        if self.time == -math.inf:
            return new
        if now is None and self._differs_from_wall(new.time, window):
            got, cause = f"none, and the wall clock says {new.time:.15g}", "pass `now`"
        elif _changes_unit(self.time, new.time, window):
            got, cause = f"{new.time:.15g}", "check its unit, such as milliseconds for seconds"
        else:
            return new if new.time > self.time else self
        if not in_use:
            return new
        raise ValueError(
            f"now: expected a time near the ledger's clock, {self.time:.15g}, got {got}; {cause}. "
            f"If this time is right, call ledger.set_clock({'' if now is None else 'now'}) first"
        )

    def _differs_from_wall(self, wall: float, window: float) -> bool:
        """An outage leaves `lag` as it was, and so does a wall clock that is corrected."""
        slack = max(SKEW, window)
        return self.lag >= slack or min(-self.lag, self.time - wall) >= slack


def _changes_unit(old: float, new: float, window: float) -> bool:
    """Whether one is a timestamp, more than twice the other, and many windows away from it."""
    small, large = sorted((abs(old), abs(new)))
    return large > max(TIMESTAMP, 2 * small) and abs(new - old) > WINDOWS * window
