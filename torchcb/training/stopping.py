"""Hold Ctrl-C and SIGTERM back until a batch has ended, so that no checkpoint is torn."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer


class _Impatient(BaseException):
    """A second signal. Lightning would swallow a KeyboardInterrupt and exit with status 1."""


class StopOnSignal(Callback):
    """Ends training after the batch during which a signal came. A second signal ends it at once."""

    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Raise KeyboardInterrupt, or SystemExit(143) for SIGTERM, only once the block is done."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        except _Impatient:
            pass
        finally:
            for number, handler in before.items():
                # None stands for a handler that was not set from Python.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= self.received is not None

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # raised by code, and not by a signal
            self.received = signal.SIGINT
            raise _Impatient from exception

    def _note(self, number: int, frame: Any) -> None:
        if self.received is not None:
            raise _Impatient
        self.received = number
