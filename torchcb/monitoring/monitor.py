"""The base of the monitors, which turn batches of rounds into points on the dashboard."""

import warnings
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.agents import Agent
from torchcb.core import Decision

#: A sum or a mean: one number, or one for each action.
Values = dict[str, Any]
Rows = dict[str, Tensor]
#: A `RowMonitor` measures what is waiting once there is this much.
WAITING_ROWS, WAITING_ENTRIES = 512, 2**15


class Played(Protocol):
    """A batch of rounds: a run's `Step`, or some of a ledger's decisions.

    Attributes:
        sums: Those of its total "regret", "reward" and "loss" that are known.
        rounds: What the environment drew, or None where there is no environment.
    """

    decision: Decision
    sums: dict[str, float]
    rounds: Any


class Player(Protocol):
    """A run's module, or a ledger."""

    @property
    def agent(self) -> Agent: ...


class Monitor:
    """Adds up what `measure` finds in each batch, and makes a point of it with `report`.

    Attributes:
        first: The round at which it began.
        logged: The round of its latest point.
    """

    first: int
    logged: int
    recent: Values
    total: Values

    def __init__(self) -> None:
        self.begin_at(0)

    def measure(self, step: Any, module: Any) -> Values:
        """Sums over the batch's rounds, each a single number or a vector."""
        return {}

    def report(self, recent: Values, total: Values, module: Any) -> Values:
        """Values by tag, from each measure's mean since the last point and its sum over the run.

        A number is logged as a scalar, and a vector as a histogram over its indices.
        """
        raise NotImplementedError

    def begin_at(self, round: int) -> None:
        self.first = self.logged = round
        self.recent, self.total = {}, {}

    def take(self, step: Played, module: Player) -> None:
        _accumulate(self.recent, self.measure(step, module))

    def point(self, round: int, module: Player) -> Values:
        """What to log, by tag, now that it has taken the rounds before `round`."""
        _accumulate(self.total, self.recent)
        means = {name: value / (round - self.logged) for name, value in self.recent.items()}
        self.logged, self.recent = round, {}
        return self.report(means, self.total, module)

    def state_dict(self) -> dict[str, Any]:
        sums = {"recent": dict(self.recent), "total": dict(self.total)}
        return {"first": self.first, "logged": self.logged} | sums

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.logged = state_dict.get("first", 0), state_dict["logged"]
        self.recent, self.total = dict(state_dict["recent"]), dict(state_dict["total"])


class RowMonitor(Monitor):
    """A monitor that measures many small batches at once: an operation costs more than its rows.

    Subclasses write `rows` and `add_up`, whose sums join those of `measure`.
    """

    waiting: list[Rows]

    def rows(self, step: Played) -> Rows:
        """The (B, ...) tensors that it needs of a batch, a (B, K) one first; or none."""
        raise NotImplementedError

    def add_up(self, rows: Rows, module: Player) -> Values:
        """Sums over the rows of one batch or of several."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waiting": [_join(self.waiting)] if self.waiting else []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.waiting = list(state_dict.get("waiting", ()))
        self.count = sum(_shape(rows)[0] for rows in self.waiting)

    def begin_at(self, round: int) -> None:
        super().begin_at(round)
        self.waiting, self.count = [], 0

    def take(self, step: Played, module: Player) -> None:
        super().take(step, module)
        if rows := self.rows(step):
            count, width = _shape(rows)
            last = self.waiting[-1] if self.waiting else rows
            if last.keys() != rows.keys() or _shape(last)[1] != width:
                self._settle(module)
            self.waiting.append(rows)
            self.count += count
            if self.count >= WAITING_ROWS or self.count * width >= WAITING_ENTRIES:
                self._settle(module)

    def point(self, round: int, module: Player) -> Values:
        if self.waiting:
            self._settle(module)
        return super().point(round, module)

    def _settle(self, module: Player) -> None:
        waiting, self.waiting, self.count = self.waiting, [], 0
        device = next(iter(waiting[-1].values())).device  # a checkpoint's are read onto the CPU
        waiting[0] = {name: column.to(device) for name, column in waiting[0].items()}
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
