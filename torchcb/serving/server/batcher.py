"""Requests that wait at the same time go to the ledger as one batch, with one commit."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fastapi import HTTPException

from torchcb.serving.errors import BadRequest
from torchcb.serving.padding import Shape, fitting

#: The most items and bytes that may wait or be in progress. Any more get a 503.
MAX_WAITING, MAX_WAITING_BYTES = 4096, 2**23
#: A batch waits so many seconds for more requests, while they keep coming, so many times at most.
LINGER, LINGERS = 0.001, 8


@dataclass
class Job:
    """One HTTP request, which takes effect whole or not at all.

    Attributes:
        size: The bytes of its body.
        kind: Only jobs of one kind share a batch.
        outcome: A result for each item, or why there is none.
    """

    items: Sequence[Any]
    size: int
    shape: Shape
    kind: object
    outcome: "asyncio.Future[list[Any] | Exception]"


class Batcher:
    """Gives `call` all the items that came while it was busy. It returns a result for each.

    A batch has a fixed cost, so it waits a moment for others, but only if the last one had several.
    """

    def __init__(self, call: Callable[[list[Any]], Sequence[Any]], executor: Executor) -> None:
        self.call, self.executor = call, executor
        self.jobs: list[Job] = []
        self.items = self.size = self._last = 0
        self._task: asyncio.Task[None] | None = None

    async def submit(
        self, items: Sequence[Any], size: int, shape: Shape, kind: object = None
    ) -> list[Any]:
        """The results for these items, which came in a body of `size` bytes."""
        if self.items + len(items) > MAX_WAITING or self.size + size > MAX_WAITING_BYTES:
            message = f"overloaded: {self.items:,} items are waiting; try again"
            raise HTTPException(503, message, {"Retry-After": "1"})
        self.jobs.append(
            job := Job(items, size, shape, kind, asyncio.get_running_loop().create_future())
        )
        self.items, self.size = self.items + len(items), self.size + size
        self._task = self._task or asyncio.create_task(self._drain())
        if isinstance(outcome := await job.outcome, Exception):
            raise outcome
        return outcome

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self.jobs:
                await self._linger()
                alike = (job for job in self.jobs if job.kind == self.jobs[0].kind)
                jobs = next(fitting(alike, lambda job: job.shape))
                taken = set(map(id, jobs))
                self.jobs = [job for job in self.jobs if id(job) not in taken]
                self._last = len(jobs)
                outcomes = await loop.run_in_executor(self.executor, self._run, jobs)
                for job, outcome in zip(jobs, outcomes, strict=True):
                    self.items, self.size = self.items - len(job.items), self.size - job.size
                    if not job.outcome.cancelled():
                        job.outcome.set_result(outcome)
        finally:
            self._task = None

    async def _linger(self) -> None:
        for _ in range(LINGERS if self._last > 1 or len(self.jobs) > 1 else 0):
            before = len(self.jobs)
            await asyncio.sleep(LINGER)
            if len(self.jobs) == before:
                return

    def _run(self, jobs: list[Job]) -> list[list[Any] | Exception]:
        """A batch that is refused is halved, so that a bad request fails no other."""
        try:
            results = iter(self.call([item for job in jobs for item in job.items]))
        except Exception as error:
            whole = isinstance(error, OSError | ValueError) and not isinstance(error, BadRequest)
            if whole or not (half := len(jobs) // 2):
                return [error] * len(jobs)
        else:
            return [list(islice(results, len(job.items))) for job in jobs]
        return self._run(jobs[:half]) + self._run(jobs[half:])
