"""A log's raw rows and named actions, which are parsed only as they are asked for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from torchcb.core import Requests
from torchcb.core.memory import check_memory
from torchcb.core.requests import NAME_KEYS, name_of, plain
from torchcb.data.columns import as_list, factorise

#: So many requests are parsed at once, in a walk through all of them.
BATCH = 1024


@dataclass(eq=False)
class RawRows:
    """Some of a source's requests.

    Attributes:
        read: Gives the source's requests with these indices.
        index: (n,) those that it has.
        sizes: (n,) how many actions each offers; None if they all offer the log's own.
        naming: The column of a table of candidates that their names came from.
    """

    read: Callable[[np.ndarray], Requests]
    index: np.ndarray
    sizes: np.ndarray | None = None
    naming: str | None = None

    @classmethod
    def of(cls, requests: Requests) -> Self:
        sizes = np.array(list(map(len, requests.actions)), np.int64)
        return cls(requests.__getitem__, np.arange(len(requests)), sizes)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Self:
        sizes = None if self.sizes is None else self.sizes[rows]
        return replace(self, index=self.index[rows], sizes=sizes)

    def requests(self) -> Requests:
        return self.read(self.index)

    def batches(self) -> Iterator[Requests]:
        """The first is of one request, since many a search ends there."""
        edges = [0, *range(1, len(self), BATCH), len(self)]
        return (self[start:stop].requests() for start, stop in pairwise(edges))

    def columns(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Those of these columns that some row has, with None where a row lacks one."""
        request = f"{len(self):,} rows of {len(names):,} columns"
        check_memory("log", request, 40 * len(self) * len(names))
        cells, found = {name: list[Any]() for name in names}, set[str]()
        for batch in self.batches():
            found.update(*batch.rows)
            for name, column in cells.items():
                column += (row.get(name) for row in batch.rows)
        return {name: objects(column) for name, column in cells.items() if name in found}

    def has_few_names(self, most: int) -> bool:
        """Whether its requests list their actions, as at most so many plain names in all."""
        names: set[Any] = set()
        for batch in self.batches() if self.sizes is not None else ():
            for offer in batch.actions:
                if any(isinstance(action, dict) for action in offer):
                    return False
                names.update(offer)
            if len(names) > most:
                return False
        return bool(names)

    def catalogue(self, known: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """The known names and then the others; and the index among them of each offered action."""
        index, places = {name: place for place, name in enumerate(known)}, []
        for batch in self.batches():
            for offer in batch.actions:
                names = (str(name_of(action, place)) for place, action in enumerate(offer))
                places += [index.setdefault(name, len(index)) for name in names]
        return list(index), np.array(places)

    def chosen(self, features: Any, drop: Any) -> Self:
        """With only the columns that `features` names, if it is given, and none that `drop` does.

        A name may have a *, and it also stands for the columns within it, as "user" for "user.age".
        """
        wanted, unwanted = None if features is None else as_list(features), as_list(drop)
        if wanted is None and not unwanted:
            return self
        unseen = dict.fromkeys(wanted or (), "features") | dict.fromkeys(unwanted, "drop")
        for batch in self.batches() if unseen else ():
            actions = (a for offer in batch.actions for a in offer if isinstance(a, dict))
            columns = set[str]().union(*batch.rows, *actions)
            unseen = {
                n: role for n, role in unseen.items() if not any(_means(n, c) for c in columns)
            }
            if not unseen:
                break
        for name, role in unseen.items():
            raise ValueError(f"{role}: expected a column or a namespace of the log, got {name!r}")
        return replace(self, read=partial(_read_some, self.read, wanted, unwanted))


def objects(cells: Sequence[Any]) -> np.ndarray:
    """A column of these cells, even if they are lists."""
    return np.fromiter(cells, object, len(cells))


def records(table: Mapping[str, np.ndarray], rows: int) -> list[dict[str, Any]]:
    """A table as raw rows."""
    columns = []
    for name, cells in table.items():
        codes, distinct = factorise(cells)
        columns.append(objects([plain(cell, f"column {name!r}") for cell in distinct])[codes])
    cells_of_rows = (
        zip(*(cells.tolist() for cells in columns), strict=True) if table else [()] * rows
    )
    return [dict(zip(table, row, strict=True)) for row in cells_of_rows]


def padded(name: str, values: np.ndarray, sizes: np.ndarray, count: int = 0) -> np.ndarray:
    """(n, K) of the n runs of values that have these sizes, padded with 0 to at least `count`."""
    shape = len(sizes), int(sizes.max(initial=count))
    request = f"{shape[0]:,} requests of up to {shape[1]:,} actions"
    check_memory(name, request, math.prod(shape) * values.itemsize, "use a part of the log")
    matrix = np.zeros(shape, values.dtype)
    matrix[np.arange(shape[1]) < sizes[:, None]] = values
    return matrix


def _means(name: str, column: str) -> bool:
    pattern = name.replace("[", "[[]").replace("?", "[?]")
    return fnmatchcase(column, pattern) or fnmatchcase(column, pattern + ".*")


def _read_some(
    read: Callable[[np.ndarray], Requests],
    wanted: list[str] | None,
    unwanted: list[str],
    index: np.ndarray,
) -> Requests:
    """An action keeps its name, unless that is dropped."""
    verdicts: dict[str, tuple[bool, bool]] = {}

    def kept(row: dict[str, Any], named: bool = False) -> dict[str, Any]:
        for column in row.keys() - verdicts.keys():
            listed = wanted is None or any(_means(name, column) for name in wanted)
            stays = not any(_means(name, column) for name in unwanted)
            verdicts[column] = stays and listed, stays and (listed or column in NAME_KEYS)
        return {column: cell for column, cell in row.items() if verdicts[column][named]}

    requests = read(index)
    offers = [[kept(a, True) if isinstance(a, dict) else a for a in o] for o in requests.actions]
    return Requests(list(map(kept, requests.rows)), offers)
