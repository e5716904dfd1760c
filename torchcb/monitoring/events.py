"""TensorBoard's event file, written without a thread.

The stock writer's thread opens the file again for every event, and dies with a traceback, for
good, on the first write that fails.
"""

import os
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import FileWriter, SummaryWriter

PREFIX = "events.out.tfevents"
MAX_BUCKETS = 256


class EventWriter(SummaryWriter):
    """A `SummaryWriter` whose events are written at once, or else dropped with one warning."""

    def __init__(self, folder: Path, first_round: int) -> None:
        self._events = _Events(_EventFile(folder))
        super().__init__(str(folder))
        self._events.add_event(Event(file_version="brain.Event:2"))
        self._events.add_event(Event(session_log=SessionLog(status="START")), first_round)

    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:  # add_scalars keeps its own writers there, to use and close
            self.file_writer, self.all_writers = self._events, {self.log_dir: self._events}  # type: ignore[assignment]
        return self._events


class _Events(FileWriter):
    def __init__(self, file: "_EventFile") -> None:
        self.event_writer: Any = file


class _EventFile:
    """Stands in for TensorBoard's `EventFileWriter`."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads files in order of name, so a later attempt needs a later second.
        earlier = (path.name.split(".")[3] for path in folder.glob(f"{PREFIX}.*"))
        second = max([int(time.time()), *(int(text) + 1 for text in earlier if text.isdecimal())])
        self.path = folder.absolute() / f"{PREFIX}.{second:010d}.{os.getpid()}"
        self.records, self.size, self.warned = RecordWriter(self), 0, False
        self.file: Any = None

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def add_event(self, event: Event) -> None:
        try:
            self.records.write(event.SerializeToString())
        except OSError as error:
            with suppress(OSError):  # readers stop at half a record
                os.truncate(self.path, self.size)
            if not self.warned:
                self.warned = True
                warnings.warn(f"the dashboard will lack some points: {error}", stacklevel=1)

    def write(self, record: bytes) -> None:
        self.file = self.file or self.path.open("ab", buffering=0)
        written = 0
        while written < len(record):
            written += self.file.write(record[written:])
        self.size += written

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        if self.file:
            file, self.file = self.file, None
            with suppress(OSError):
                file.close()


def scalars_in(values: Mapping[str, Any]) -> dict[str, float]:
    return {tag: float(value) for tag, value in values.items() if not _is_vector(value)}


def write_scalars(writer: Any, scalars: Mapping[str, float], round: int | None) -> None:
    # One event for all the tags costs little more than one for each would.
    summary = Summary()
    for tag, value in scalars.items():
        summary.value.add(tag=tag, simple_value=value)
    writer.file_writer.add_summary(summary, round)


def write_histograms(writer: Any, values: Mapping[str, Any], round: int) -> None:
    """One for each vector among the values."""
    for tag, value in values.items():
        if _is_vector(value):
            _write_histogram(writer, tag, value.numpy(force=True), round)


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _write_histogram(writer: Any, tag: str, weights: np.ndarray, round: int) -> None:
    """A bar centred on each index. Many indices share a bar."""
    index = np.arange(len(weights))
    starts = index[:: -(-len(weights) // MAX_BUCKETS)]
    writer.add_histogram_raw(
        tag,
        min=-0.5,
        max=len(weights) - 0.5,
        num=weights.sum(),
        sum=(weights * index).sum(),
        sum_squares=(weights * index**2).sum(),
        bucket_limits=(np.append(starts[1:], len(weights)) - 0.5).tolist(),
        bucket_counts=np.add.reduceat(weights, starts).tolist(),
        global_step=round,
    )
