"""Worker processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import joblib
import torch
from joblib.externals import loky
from threadpoolctl import threadpool_limits

from torchcb.sweeps.parts import Part
from torchcb.sweeps.playing import Ending, Run, attempt
from torchcb.training.run import pick_device

#: A fork has the imports and the tables already, but CUDA and macOS do not survive one.
FORKS = sys.platform == "linux" and not torch.cuda.device_count()


class Processes:
    """Plays runs in processes that last for the whole sweep, and take the GPUs in turn.

    A pool of `concurrent.futures` would lose every run when one of them crashes its process.

    Args:
        workers: How many. By default, one for each core, and at most two for each GPU in use.
        device: "auto", "cpu" or "cuda".
    """

    def __init__(self, workers: int | None, device: str) -> None:
        self.device, self.gpus = pick_device(device).type, torch.cuda.device_count()
        cores = joblib.cpu_count()
        self.workers = workers or (min(cores, 2 * self.gpus) if self.device == "cuda" else cores)
        self.context: Any = (
            multiprocessing.get_context("fork") if FORKS else loky.backend.get_context("loky")
        )

    def play(
        self, runs: Sequence[Run], parts: Mapping[str, Part]
    ) -> Generator[tuple[Run, Ending], None, None]:
        """Each run with its ending, as soon as it has one."""
        waiting = deque(runs)
        workers: dict[Connection, tuple[Any, int]] = {}
        playing: dict[Any, Run] = {}

        def start(gpu: int) -> Connection:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(theirs, parts, gpu, os.getpid()))
            process.start()
            theirs.close()
            workers[ours] = process, gpu
            return ours

        def feed(pipe: Connection) -> None:
            playing[pipe] = waiting.popleft()
            with suppress(ConnectionError):  # its end is found when its answer is read
                pipe.send(playing[pipe])

        try:
            for index in range(min(self.workers, len(runs))):
                feed(start(index % max(1, self.gpus)))
            while playing:
                pipe: Any = wait(list(playing))[0]
                run = playing.pop(pipe)
                if (ending := _receive(pipe)) is None:
                    process, gpu = workers[pipe]
                    process.join()
                    ending = _why_ended(process.exitcode)
                    pipe = start(gpu) if waiting else None
                if waiting:
                    feed(pipe)
                yield run, ending
        finally:
            for pipe, (process, _) in workers.items():
                process.terminate()
                process.join()
                pipe.close()


def _why_ended(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    cause = signal.strsignal(-status)
    if -status == 9:
        cause = "as when memory runs out; fewer workers need less"
    return f"its process was killed by signal {-status} ({cause})"


def _receive(pipe: Connection) -> Any:
    """The next message; None if the other process has ended."""
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None


def _serve(pipe: Connection, parts: Mapping[str, Part], gpu: int, driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to answer
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(driver,), daemon=True).start()
    with threadpool_limits(1), suppress(ConnectionError):
        while run := _receive(pipe):
            pipe.send(attempt(run, parts[run.problem], parts[run.agent], gpu))


def _end_with(driver: int) -> None:
    """End this worker if its driver is killed."""
    while os.getppid() == driver:
        time.sleep(0.25)
    os._exit(1)
