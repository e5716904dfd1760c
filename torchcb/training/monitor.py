"""The base of the callbacks that log against the round number."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core.checks import check_count
from torchcb.training.dashboard import log
from torchcb.training.module import BanditModule, Step

#: A sum or a mean: one number, or one for each action.
Values = dict[str, Any]


class Monitor(Callback):
    """Adds up what `measure` finds in each batch, and now and then logs what `report` makes of it.

    Args:
        every: The least number of rounds between points. By default, points start dense and
            thin out to 1/100 of the run.
    """

    def __init__(self, every: int | None = None) -> None:
        self.every = None if every is None else check_count("every", every)
        self.logged = 0
        self.recent: Values = {}
        self.total: Values = {}

    def measure(self, step: Step, module: BanditModule) -> Values:
        """Sums over the batch's rounds, each a single number or a vector."""
        return {}

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        """Values by tag, from each measure's mean since the last point and its sum over the run.

        A number is logged as a scalar, and a vector as a histogram over its indices.
        """
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        now, end = module.stream.position, module.stream.rounds
        spacing = self.every or min(max(now // 8, end // 2000), end // 100)
        with harmless(self):
            for name, value in self.measure(outputs["step"], module).items():
                _accumulate(self.recent, name, value)
            if now - self.logged < spacing and now < end:
                return
            for name, value in self.recent.items():
                _accumulate(self.total, name, value)
            means = {name: value / (now - self.logged) for name, value in self.recent.items()}
            self.logged, self.recent = now, {}
            log(trainer.loggers, self.report(means, self.total, module), now)

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self.logged, "recent": dict(self.recent), "total": dict(self.total)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logged = state_dict["logged"]
        self.recent, self.total = dict(state_dict["recent"]), dict(state_dict["total"])


@contextmanager
def harmless(logger: object) -> Iterator[None]:
    """Turn a failure to log into a warning: it must not end the run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{type(logger).__name__} could not log: {error}", stacklevel=1)


def _accumulate(sums: Values, name: str, value: Any) -> None:
    before = sums.get(name, 0)
    if isinstance(value, Tensor):
        value = value.cpu() if value.ndim else value.item()
    if isinstance(before, Tensor) and len(before) != len(value):  # K has changed
        before, value = (
            pad(v, (0, max(len(before), len(value)) - len(v))) for v in (before, value)
        )
    sums[name] = before + value
