"""Many small Gaussian processes, asked all at once."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchcb.oracles.gaussian_process import GaussianProcess, posterior

#: Padding is a point this far, squared, from all others, where the kernel is 1e-73.
FAR = 1e4


def shelf_sizes(processes: int) -> tuple[int, ...]:
    """A process stands on the first shelf with room for its rows. A larger one is asked alone.

    Each shelf costs a call, and each process its padding, so few processes get few shelves.
    """
    return () if processes < 6 else (64, 128) if processes <= 32 else (0, 8, 16, 32, 64, 128)


class Shelves:
    """Copies of the processes, stacked by size, so that the calls do not grow with their number.

    It holds no state of its own: the answers depend on the processes alone.
    """

    def __init__(self, processes: Sequence[GaussianProcess]) -> None:
        self.processes, self.stale = processes, set(range(len(processes)))
        self.sizes: list[int | None] = [None] * len(processes)
        self.shelves: dict[int, _Shelf] = {}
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
        for shelf in self.shelves.values():
            own = points.index_select(0, shelf.index) if len(shelf.index) < len(points) else points
            answers.index_copy_(1, shelf.index, shelf.ask(own, prior, variance))
        return answers

    def refresh(self) -> None:
        """Copy in the processes that have changed. Call it before `ask`."""
        sizes = shelf_sizes(len(self.processes))
        moved: set[int | None] = set()
        for index in self.stale:
            rows = len(self.processes[index].counts)
            size = next((size for size in sizes if rows <= size), None)
            if size != self.sizes[index]:
                moved |= {size, self.sizes[index]}
                self.sizes[index] = size
        for size in moved:
            self._regroup(size, [index for index, own in enumerate(self.sizes) if own == size])
        for index in self.stale:
            if size := self.sizes[index]:
                self.shelves[size].put(index, self.processes[index])
        self.stale = set()
        widths = [size * len(shelf.index) for size, shelf in self.shelves.items()]
        self.widest = max([*widths, self.processes[0].capacity])

    def _regroup(self, size: int | None, members: list[int]) -> None:
        if size is None:
            self.alone = members
        elif members:
            self.shelves[size] = _Shelf(size, members, self.processes[0], self.shelves.get(size))
        else:
            del self.shelves[size]


class _Shelf:
    """The arguments of `posterior` for some processes, each padded to `size` rows."""

    def __init__(
        self, size: int, members: list[int], like: GaussianProcess, old: "_Shelf | None"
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
