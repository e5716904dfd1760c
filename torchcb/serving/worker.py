"""A thread that does an object's work in turns, for as long as that object lives."""

import logging
import threading
import weakref
from collections.abc import Callable

#: Seconds between turns: with work left, which lets a waiting call in; with none; after a failure.
BUSY, IDLE, FAILED = 0.001, 0.1, 1.0


class Worker:
    """Calls `turn`, a method that returns whether work is left. A failed turn is tried again.

    Attributes:
        error: Why the latest turn failed, if it did.
    """

    def __init__(self, owner: object, turn: Callable[[], bool]) -> None:
        self.error: str | None = None
        self._turn, self._stopping = weakref.WeakMethod(turn), threading.Event()
        self._thread = threading.Thread(target=self._run, name="torchcb ledger", daemon=True)
        # Also at exit, when a thread that is still inside torch would abort the process.
        weakref.finalize(owner, self.stop)
        self._thread.start()

    def stop(self) -> None:
        """Wait for the turn in progress, and take no more."""
        self._stopping.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = IDLE
        while not self._stopping.wait(pause):
            try:
                pause, self.error = BUSY if self._take_turn() else IDLE, None
            except Exception as error:
                if self.error != (cause := str(error) or type(error).__name__):
                    logging.getLogger(__name__).error("The ledger cannot go on for now. %s", cause)
                pause, self.error = FAILED, cause

    def _take_turn(self) -> bool:
        turn = self._turn()
        return turn is not None and turn()
