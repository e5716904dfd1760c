"""A ledger's dashboard: the monitors of a run, fed with its decisions and their rewards."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from torchcb.core import Decision
from torchcb.monitoring.events import EventWriter, scalars_in, write_histograms, write_scalars
from torchcb.monitoring.monitor import Monitor, Player, Values, warn_on_error
from torchcb.monitoring.monitors import (
    ActionDistribution,
    ActionShares,
    Examination,
    OracleLoss,
    Regret,
    oracle_loss,
)

#: Seconds between points: a hundredth of the time since the ledger was opened, within these.
SOONEST, LATEST = 1.0, 60.0
#: The latency's percentiles are those of at most so many of the latest calls.
TIMINGS = 2**16
GAUGES = {"pending": "pending", "backlog": "backlog", "late_rewards": "late"}


@dataclass
class Rounds:
    """Some decisions, as a monitor takes them."""

    decision: Decision
    sums: dict[str, float]
    rounds: None = None


class Series:
    """Monitors that are given the same rounds, and the count of those rounds."""

    def __init__(self, monitors: Sequence[Monitor], round: int) -> None:
        self.monitors, self.round = monitors, round
        for monitor in monitors:
            monitor.begin_at(round)

    def take(self, rounds: Rounds, ledger: Player) -> None:
        self.round += len(rounds.decision)
        for monitor in self.monitors:
            with warn_on_error(monitor):
                monitor.take(rounds, ledger)

    def point(self, ledger: Player) -> Values:
        values: Values = {}
        for monitor in self.monitors:
            if monitor.logged < self.round:
                with warn_on_error(monitor):
                    values |= monitor.point(self.round, ledger)
        return values


class LiveDashboard:
    """Logs play against the count of decisions made, and rewards against the count settled.

    Args:
        folder: Where the event file goes.
        status: The ledger's, as it opens.

    Attributes:
        timings: Seconds that recent calls took. Any thread may append to it.
    """

    def __init__(self, folder: Path, status: Mapping[str, float]) -> None:
        made, settled = int(status["decisions"]), int(status["rewarded"] + status["defaulted"])
        self.made = Series([ActionDistribution(), ActionShares()], made)
        self.settled = Series([Regret(), OracleLoss(), Examination()], settled)
        self.timings: deque[float] = deque(maxlen=TIMINGS)
        self._writer, self._status = EventWriter(folder, made + 1), dict(status)
        self._opened = self._written = time.monotonic()

    def add_decided(self, decision: Decision, ledger: Player) -> None:
        self.made.take(Rounds(decision, {}), ledger)

    def add_settled(self, decision: Decision, reward: Tensor, ledger: Player) -> None:
        sums = {"reward": reward.sum().item()} | oracle_loss(decision, reward)
        self.settled.take(Rounds(decision, sums), ledger)

    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._written >= min(max((now - self._opened) / 100, SOONEST), LATEST)

    def write(self, status: Mapping[str, float], ledger: Player) -> None:
        """A point for each series that has moved."""
        seconds, self._written = time.monotonic() - self._written, time.monotonic()
        if status == self._status:
            return
        serving = {tag: status[name] for tag, name in GAUGES.items()}
        made, self._status = status["decisions"] - self._status["decisions"], dict(status)
        serving["decisions_per_second"] = made / seconds
        if timings := [self.timings.popleft() for _ in range(len(self.timings))]:
            median, tail = 1e3 * np.percentile(timings, [50, 99])
            serving |= {"latency_ms_p50": median, "latency_ms_p99": tail}
        play = self.made.point(ledger) | {f"serving/{tag}": v for tag, v in serving.items()}
        # No reward is settled during the first window, and TensorBoard opens on this group.
        play["at_a_glance/waiting_for_reward"] = status["pending"]
        with warn_on_error(self):
            for series, values in ((self.made, play), (self.settled, self.settled.point(ledger))):
                if values:
                    write_scalars(self._writer, scalars_in(values), series.round)
                    write_histograms(self._writer, values, series.round)

    def close(self) -> None:
        self._writer.close()
