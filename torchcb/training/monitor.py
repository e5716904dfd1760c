"""The base of the callbacks that log against the round number."""

import warnings
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core.checks import check_count
from torchcb.training.controls import publish
from torchcb.training.dashboard import log
from torchcb.training.module import BanditModule, Step

#: A sum or a mean: one number, or one for each action.
Values = dict[str, Any]
Rows = dict[str, Tensor]
#: A `RowMonitor` measures what is waiting once there is this much.
WAITING_ROWS, WAITING_ENTRIES = 512, 2**15


class Monitor(Callback):
    """Adds up what `measure` finds in each batch, and now and then logs what `report` makes of it.

    Args:
        every: The least number of rounds between points. By default, points start dense and
            thin out to 1/100 of the run.
    """

    logged: int
    recent: Values
    total: Values

    def __init__(self, every: int | None = None) -> None:
        self.every = None if every is None else check_count("every", every)
        self._restored = False
        self._begin_at(0)

    def measure(self, step: Step, module: BanditModule) -> Values:
        """Sums over the batch's rounds, each a single number or a vector."""
        return {}

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        """Values by tag, from each measure's mean since the last point and its sum over the run.

        A number is logged as a scalar, and a vector as a histogram over its indices.
        """
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # It may come from another run, or join one that is being resumed.
        if (now := module.stream.position) == 0 or not self._restored:
            self._begin_at(now)
        self._restored = False

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        now, end = module.stream.position, module.stream.rounds
        spacing = self.every or min(max(now // 8, end // 2000), end // 100)
        due = now - self.logged >= spacing or now >= end
        with warn_on_error(self):
            self._take(outputs["step"], module, due)
            if due:
                _accumulate(self.total, self.recent)
                means = {name: value / (now - self.logged) for name, value in self.recent.items()}
                self.logged, self.recent = now, {}
                publish(trainer, values := self.report(means, self.total, module))
                log(trainer.loggers, values, now)

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self.logged, "recent": dict(self.recent), "total": dict(self.total)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logged = state_dict["logged"]
        self.recent, self.total = dict(state_dict["recent"]), dict(state_dict["total"])
        self._restored = True

    def _begin_at(self, round: int) -> None:
        self.logged = round
        self.recent, self.total = {}, {}

    def _take(self, step: Step, module: BanditModule, due: bool) -> None:
        _accumulate(self.recent, self.measure(step, module))


class RowMonitor(Monitor):
    """A monitor that measures many small batches at once: an operation costs more than its rows.

    Subclasses write `rows` and `add_up`, whose sums join those of `measure`.
    """

    waiting: list[Rows]

    def rows(self, step: Step) -> Rows:
        """The (B, ...) tensors that it needs of a batch, a (B, K) one first; or none."""
        raise NotImplementedError

    def add_up(self, rows: Rows, module: BanditModule) -> Values:
        """Sums over the rows of one batch or of several."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        device = module.agent.device  # a checkpoint is read onto the CPU
        self.waiting = [{name: c.to(device) for name, c in rows.items()} for rows in self.waiting]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waiting": [_join(self.waiting)] if self.waiting else []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.waiting = list(state_dict.get("waiting", ()))
        self.count = sum(_shape(rows)[0] for rows in self.waiting)

    def _begin_at(self, round: int) -> None:
        super()._begin_at(round)
        self.waiting, self.count = [], 0

    def _take(self, step: Step, module: BanditModule, due: bool) -> None:
        super()._take(step, module, due)
        if rows := self.rows(step):
            count, width = _shape(rows)
            last = self.waiting[-1] if self.waiting else rows
            if last.keys() != rows.keys() or _shape(last)[1] != width:
                self._settle(module)
            self.waiting.append(rows)
            self.count += count
            due = due or self.count >= WAITING_ROWS or self.count * width >= WAITING_ENTRIES
        if due and self.waiting:
            self._settle(module)

    def _settle(self, module: BanditModule) -> None:
        waiting, self.waiting, self.count = self.waiting, [], 0
        _accumulate(self.recent, self.add_up(_join(waiting), module))


class warn_on_error:
    """Turn a failure to log into a warning: it must not end the run."""

    def __init__(self, logger: object) -> None:
        self.logger = logger

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if failed := isinstance(error, Exception):
            warnings.warn(f"{type(self.logger).__name__} could not log: {error}", stacklevel=1)
        return failed


def _shape(rows: Rows) -> torch.Size:
    return next(iter(rows.values())).shape


def _join(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _accumulate(sums: Values, values: Values) -> None:
    for name, value in values.items():
        before = sums.get(name, 0)
        if isinstance(value, Tensor):
            value = value.cpu() if value.ndim else value.item()
        if isinstance(before, Tensor) and before.shape != value.shape:  # K has changed
            size = max(len(before), len(value))
            before, value = (pad(v, (0, size - len(v))) for v in (before, value))
        sums[name] = before + value
