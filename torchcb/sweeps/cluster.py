"""Workers on a Ray cluster."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

import torchcb
from torchcb.sweeps.parts import Part
from torchcb.sweeps.playing import Ending, Run, attempt

#: The most runs that wait in Ray's queue, since each `ray.wait` goes through them all.
QUEUED = 1000


@contextmanager
def connected(address: str, workers: int | None, device: str) -> Iterator["Cluster"]:
    """The cluster at `address`. A connection that the caller has made is used, and left open."""
    if address == "auto":  # as Ray resolves it; given "local", it would start a cluster
        address = os.environ.get("RAY_ADDRESS") or address
    if not isinstance(address, str) or address == "local":
        raise ValueError(f"ray: expected a running cluster's address, or auto, got {address!r}")
    if device == "cuda":
        raise ValueError("device: expected auto or cpu, since a cluster plays on CPUs, got cuda")
    try:
        import ray
    except ImportError:
        raise ValueError("ray: Ray is not installed; pip install 'torchcb[ray]'") from None
    if ray.is_initialized():
        yield Cluster(ray, workers)
        return
    try:
        connection = ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise ValueError(
            f"ray: could not join a cluster at {address}. Start one, and run this on one of its "
            f"nodes. Ray says: {error}"
        ) from error
    with connection:
        yield Cluster(ray, workers)


class Cluster:
    """Plays each run as a Ray task, on one core. Ray tries 3 more times if its process is lost.

    Args:
        ray: The module, connected.
        workers: The most runs to play at once. By default, as many as the cluster can.
    """

    device = "cpu"

    def __init__(self, ray: Any, workers: int | None) -> None:
        self.ray, self.workers = ray, workers

    def play(
        self, runs: Sequence[Run], parts: Mapping[str, Part]
    ) -> Generator[tuple[Run, Ending], None, None]:
        """Each run with its ending, as soon as it has one."""
        ray, waiting, playing = self.ray, deque(runs), dict[Any, Run]()
        task = partial(ray.remote(num_cpus=1)(_attempt).remote, torchcb.__version__)
        needed = {digest for run in runs for digest in (run.problem, run.agent)}
        stored = {digest: ray.put(parts[digest]) for digest in needed}
        most = self.workers or QUEUED + int(ray.cluster_resources().get("CPU", 0))
        try:
            while waiting or playing:
                while waiting and len(playing) < most:
                    run = waiting.popleft()
                    playing[task(run, stored[run.problem], stored[run.agent])] = run
                for done in ray.wait(list(playing))[0]:  # it gives none after 10^6 seconds
                    try:
                        ending = ray.get(done)
                    except ray.exceptions.RayError as error:
                        ending = f"{type(error).__name__}: {error}"
                    yield playing.pop(done), ending
        finally:
            for unfinished in playing:
                ray.cancel(unfinished, force=True)


def _attempt(release: str, run: Run, problem: Part, agent: Part) -> Ending:
    """A result is kept under the driver's version, so no other version may play it."""
    if torchcb.__version__ != release:
        return f"its node has torchcb {torchcb.__version__}, and the driver has {release}"
    with threadpool_limits(1):  # Ray leaves a node's own OMP_NUM_THREADS as it is
        return attempt(run, problem, agent)
