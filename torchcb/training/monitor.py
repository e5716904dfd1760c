"""A monitor as a Lightning callback, which logs against the round number."""

import math
from typing import Any

from lightning import Callback, Trainer

from torchcb.core.checks import check_count
from torchcb.monitoring import monitor
from torchcb.monitoring.monitor import Values, warn_on_error
from torchcb.training.controls import MIN_ROUNDS, RECENT, publish
from torchcb.training.dashboard import log


class Monitor(monitor.Monitor, Callback):
    """Adds up what `measure` finds in each batch, and now and then logs what `report` makes of it.

    Args:
        every: The least number of rounds between points. By default, points start dense and
            thin out to 1/100 of the run.
    """

    # What a subclass writes.
    measure, report = monitor.Monitor.measure, monitor.Monitor.report

    def __init__(self, every: int | None = None) -> None:
        super().__init__()
        self.every = None if every is None else check_count("every", every)
        self._restored = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # It may come from another run, or join one that is being resumed.
        if (now := module.stream.position) == 0 or not self._restored:
            self.begin_at(now)
        self._restored = False

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        now, end = module.stream.position, module.stream.rounds
        spacing = self.every or min(max(now // 8, end // 2000), end // 100)
        with warn_on_error(self):
            self.take(outputs["step"], module)
            if now - self.logged >= spacing or now >= end:
                before, values = self.logged, self.point(now, module)
                publish(trainer, values | self._smooth(values, before, last=now >= end))
                log(trainer.loggers, values, now)

    def begin_at(self, round: int) -> None:
        super().begin_at(round)
        self.smoothed: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"smoothed": dict(self.smoothed)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.smoothed = dict(state_dict.get("smoothed", {}))
        self._restored = True

    def _smooth(self, values: Values, before: int, last: bool) -> Values:
        """The recent values as `monitor=` sees them: a mean in which round t weighs about t^2.

        One point has too few rounds to choose by. The least of many is only the luckiest.
        """
        rounds = self.logged - self.first
        kept = ((before - self.first) / rounds) ** 3
        for tag, value in values.items():
            if tag.endswith(RECENT) and not getattr(value, "ndim", 0):
                new = float(value)
                self.smoothed[tag] = new + kept * (self.smoothed.get(tag, new) - new)
        enough = rounds >= MIN_ROUNDS or last
        return self.smoothed if enough else dict.fromkeys(self.smoothed, math.nan)
