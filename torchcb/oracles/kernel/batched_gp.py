"""Many small Gaussian processes, asked all at once."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchcb.functional.gaussian_process import posterior
from torchcb.oracles.kernel.gaussian_process import GaussianProcess

#: Padding is a point this far, squared, from all others, where the kernel is 1e-73.
FAR = 1e4


def bucket_sizes(processes: int) -> tuple[int, ...]:
    """A process goes in the first bucket with room for its rows. A larger one is asked alone.

    Each bucket costs a call, and each process its padding, so few processes get few buckets.
    """
    return () if processes < 6 else (64, 128) if processes <= 32 else (0, 8, 16, 32, 64, 128)


class BatchedGP:
    """Copies of the processes, stacked by size, so that the calls do not grow with their number.

    It holds no state of its own: the answers depend on the processes alone. `larger` sizes add
    buckets, which spare calls at the cost of memory.
    """

    def __init__(self, processes: Sequence[GaussianProcess], larger: tuple[int, ...] = ()) -> None:
        self.bucket_sizes = (sizes := bucket_sizes(len(processes))) and sizes + larger
        self.processes, self.stale = processes, set(range(len(processes)))
        self.sizes: list[int | None] = [None] * len(processes)
        self.buckets: dict[int, _Bucket] = {}
        self.alone = [*range(len(processes))]
        self.widest = 0  # the most kernel values that one query needs at once

    def touch(self, changed: Iterable[int]) -> None:
        """Note that these processes have changed."""
        self.stale.update(changed)

    def ask(self, points: Tensor, prior: float, variance: bool) -> Tensor:
        """`posterior` of each process at its own points: (M, B, d) -> (1 or 2, M, B)."""
        answers = points.new_empty(1 + variance, *points.shape[:2])
        for index in self.alone:
            answers[:, index] = self.processes[index].posterior(points[index], prior, variance)
        for bucket in self.buckets.values():
            own = (
                points.index_select(0, bucket.index) if len(bucket.index) < len(points) else points
            )
            answers.index_copy_(1, bucket.index, bucket.ask(own, prior, variance))
        return answers

    def refresh(self) -> None:
        """Copy in the processes that have changed. Call it before `ask`."""
        moved: set[int | None] = set()
        for index in self.stale:
            rows = len(self.processes[index].counts)
            size = next((size for size in self.bucket_sizes if rows <= size), None)
            if size != self.sizes[index]:
                moved |= {size, self.sizes[index]}
                self.sizes[index] = size
        for size in moved:
            self._regroup(size, [index for index, own in enumerate(self.sizes) if own == size])
        for index in self.stale:
            if size := self.sizes[index]:
                self.buckets[size].put(index, self.processes[index])
        self.stale = set()
        widths = [size * len(bucket.index) for size, bucket in self.buckets.items()]
        self.widest = max([*widths, self.processes[0].capacity])

    def _regroup(self, size: int | None, members: list[int]) -> None:
        if size is None:
            self.alone = members
        elif members:
            self.buckets[size] = _Bucket(size, members, self.processes[0], self.buckets.get(size))
        else:
            del self.buckets[size]


class _Bucket:
    """The arguments of `posterior` for some processes, each padded to `size` rows."""

    def __init__(
        self, size: int, members: list[int], like: GaussianProcess, old: "_Bucket | None"
    ) -> None:
        self.places: dict[int, int] = {member: place for place, member in enumerate(members)}
        self.index = torch.tensor(members, device=like.points.device)
        self.parts: list[Tensor]
        if old is None:
            shapes = (like.points.shape[1],), (), (size,), (2,)
            self.parts = [like.points.new_zeros(len(members), size, *shape) for shape in shapes]
        else:  # a newcomer starts as a copy of its neighbour, until it is put
            places = torch.searchsorted(old.index, self.index).clamp_max_(len(old.index) - 1)
            self.parts = [part.index_select(0, places) for part in old.parts]

    def ask(self, queries: Tensor, prior: float, variance: bool) -> Tensor:
        points, norms, factor, solution = self.parts
        return posterior(queries, points, norms, factor, solution, prior, variance)

    def put(self, member: int, process: GaussianProcess) -> None:
        points, norms, factor, solution = (part[self.places[member]] for part in self.parts)
        rows = len(process.counts)
        points.zero_()[:rows], norms.fill_(FAR)[:rows] = process.points, process.norms()
        factor.zero_().fill_diagonal_(1)[:rows, :rows] = process.factor
        solution.zero_()[:rows] = process.solution
