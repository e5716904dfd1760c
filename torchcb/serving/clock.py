"""A ledger's clock, which refuses a time that is too far from the earlier ones to be believed."""

import math
import time
from dataclasses import dataclass, replace

from torchcb.core.checks import check_number

#: Today's timestamps are above this, in seconds and in every finer unit.
TIMESTAMP = 1e9
#: A jump ahead is believed up to so many windows, so many usual steps, or this share of the clock.
#: That share of a timestamp is nearly three years.
WINDOWS, STEPS, SHARE = 10_000, 100, 0.05
#: A time may be this many windows behind; or this many seconds, if the clock follows the wall's.
WINDOWS_BEHIND, SECONDS_BEHIND = 10, 86_400
#: Times within this many seconds of the wall clock, or within a window, are taken to follow it.
SKEW = 60.0
#: A second, in the finer units that a real clock may count in.
FINE_UNITS = (1e3, 1e6, 1e9)


@dataclass(frozen=True)
class Clock:
    """The largest time so far.

    Attributes:
        lag: How far the wall clock was ahead of it when it was last moved.
        step: Its usual step, a geometric mean that favours the latest; 0 before the first.
    """

    time: float = -math.inf
    lag: float = 0.0
    step: float = 0.0

    def set_to(self, now: float | None) -> "Clock":
        """The clock once it shows `now`, or by default the wall clock's time."""
        wall = time.time()
        now = wall if now is None else check_number("now", now, -math.inf)
        new, jump = Clock(now, wall - now, self.step), now - self.time
        if 0 < jump < math.inf:
            return replace(new, step=math.sqrt(self.step) * math.sqrt(jump) or jump)
        return new

    def moved(self, now: float | None, window: float, in_use: bool) -> "Clock":
        """The clock after a call at `now`. Until it is `in_use`, any jump starts it again."""
        new = self.set_to(now)
        if self.time == -math.inf:
            return new
        unit = "check its unit, such as milliseconds for seconds"
        if now is None and self._differs_from_wall(new.time, window):
            cause = "pass `now`"
        elif self.time - new.time > self._reach_back(window):
            cause = f"no window closes until it catches up, so {unit}"
        elif new.time - self.time > self._reach_ahead(window) and not self._waited(new, window):
            cause = f"that much time has not passed, so {unit}"
        else:
            return new if new.time > self.time else self
        if not in_use:
            return replace(new, step=0.0)
        got = "none, and the wall clock says " * (now is None) + f"{new.time:.15g}"
        raise ValueError(
            f"now: expected a time near the ledger's clock, {self.time:.15g}, got {got}; {cause}. "
            f"If this time is right, call ledger.set_clock({'' if now is None else 'now'}) first"
        )

    def _differs_from_wall(self, wall: float, window: float) -> bool:
        """An outage leaves `lag` as it was, and so does a wall clock that is corrected."""
        slack = max(SKEW, window)
        return self.lag >= slack or min(-self.lag, self.time - wall) >= slack

    def _reach_back(self, window: float) -> float:
        return max(WINDOWS_BEHIND * window, SECONDS_BEHIND * (abs(self.lag) < SKEW))

    def _reach_ahead(self, window: float) -> float:
        """The largest jump that needs no time to have passed on the wall clock."""
        if abs(self.lag) < SKEW:
            return window + SHARE * self.time
        # At 0 a clock has no scale yet, and only a timestamp is out of place.
        scale = SHARE * abs(self.time) if self.time else TIMESTAMP
        return max(WINDOWS * window, STEPS * self.step, scale)

    def _waited(self, new: "Clock", window: float) -> bool:
        """Whether the wall clock moved as far, in seconds or in a unit that suits the window."""
        jump = new.time - self.time
        seconds = jump + new.lag - self.lag
        units = (unit for unit in FINE_UNITS if window / unit >= 0.01)
        return jump <= 1.01 * seconds or any(abs(u * seconds / jump - 1) < 0.01 for u in units)
