"""A monitor as a Lightning callback, which logs against the round number."""

from typing import Any

from lightning import Callback, Trainer

from torchcb.core.checks import check_count
from torchcb.monitoring import monitor
from torchcb.monitoring.monitor import warn_on_error
from torchcb.training.controls import publish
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
                publish(trainer, values := self.point(now, module))
                log(trainer.loggers, values, now)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._restored = True
