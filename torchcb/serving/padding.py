"""Batches that stay small once each request in them is padded to the size of the largest."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
#: The most actions that a batch is padded to hold, and the most bytes that those count as.
CELLS, BYTES = 2**15, 2**25


class Shape(NamedTuple):
    """B, the largest K, and about the bytes of the largest row or action."""

    rounds: int = 0
    actions: int = 0
    size: int = 0

    def beside(self, other: "Shape") -> "Shape":
        rounds = self.rounds + other.rounds
        return Shape(rounds, max(self.actions, other.actions), max(self.size, other.size))

    def fits(self) -> bool:
        return (cells := self.rounds * self.actions) <= CELLS and cells * self.size <= BYTES


def fitting(items: Iterable[T], shape_of: Callable[[T], Shape]) -> Iterator[list[T]]:
    """The longest runs of items that fit, so that a vast request slows none beside it."""
    run: list[T] = []
    total = Shape()
    for item in items:
        total = total.beside(shape := shape_of(item))
        if run and not total.fits():
            yield run
            run, total = [], shape
        run.append(item)
    if run:
        yield run
