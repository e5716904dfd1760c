"""The rows that a network remembers, and the minibatches drawn from them."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchcb.core.memory import check_memory, joined, slices, tile_rows
from torchcb.core.state import Growing
from torchcb.oracles.forgetting import recency
from torchcb.oracles.neural.calling import Parts, rows_of
from torchcb.oracles.neural.frozen import is_output
from torchcb.oracles.neural.runner import Runner
from torchcb.oracles.neural.undo import keep_entries
from torchcb.oracles.replay import Replay, changed

#: The columns that are no input of the module.
RECORDS = ("action", "reward", "round", "shapes")


class Memory(Replay, Growing):
    """A replay whose first rows name its columns, and whose rows may differ in shape.

    Rows are padded with zeros to the largest so far. From then on, a column has their own shapes.

    Args:
        capacity: The most rows.
        half_life: A row is drawn half as often for every so many rounds before the latest.
    """

    def __init__(self, capacity: int, half_life: float | None) -> None:
        super().__init__(capacity)
        self.half_life = half_life

    def __len__(self) -> int:
        return super().__len__() if self.count else 0

    @property
    def ragged(self) -> bool:
        return "shapes" in self

    @property
    def device(self) -> torch.device:
        return self.get("reward").device

    def remember(
        self, parts: Parts, action: Tensor, reward: Tensor, rounds: Tensor
    ) -> Callable[[], None]:
        """Store B rows. Returns a function that takes this call back."""
        rows = parts | {"action": action, "reward": reward}
        rows |= {"round": rounds} if self.half_life else {}
        with ExitStack() as undo:
            keep_entries(undo, self._buffers)
            rows |= self._padded(parts) if self.count else {}
            for name, part in () if self.count else rows.items():
                self.put(name, part[:0])
            self.columns = tuple(self._buffers)
            undo.callback(self.add(*(rows[name] for name in self.names())))
            return undo.pop_all().close

    def draw(self, steps: int, size: int, width: int) -> Iterator[Tensor]:
        """The (size,) places of each step's rows, by the global generator."""
        if self.half_life:
            rounds = self.get("round")[: len(self)]
            odds = recency(rounds, rounds.max(), self.half_life).cumsum_(0)
        together, device = tile_rows(size * width), self.device
        for start in range(0, steps, together):
            count = min(together, steps - start) * size
            if self.half_life:
                points = torch.rand(count, dtype=torch.float64, device=device)
                yield from torch.searchsorted(odds, points * odds[-1]).split(size)
            else:
                yield from torch.randint(len(self), (count,), device=device).split(size)

    def batches(self, places: Tensor, apart: bool) -> Iterator[tuple[Parts, Tensor, Tensor]]:
        """The inputs, actions and rewards in these places: together, or each shape `apart`."""
        groups = [places]
        if apart:
            kinds, kind = self.get("shapes")[places].unique(dim=0, return_inverse=True)
            groups = [places[kind == number] for number in range(len(kinds))]
        for group in groups:
            action, reward = (self.get(n).index_select(0, group) for n in ("action", "reward"))
            yield self._inputs(group), action, reward

    def within(self, places: Tensor, reach: float | None) -> Tensor:
        """Those of these places whose decisions came under `reach` rounds before the latest."""
        if reach is None:
            return places
        rounds = self.get("round")[: len(self)]
        return places[rounds.max() - rounds[places] < reach]

    def recent(self, count: int) -> Parts:
        return self._inputs(self.latest(count))

    def shortest_and_padded(self) -> tuple[Parts, Parts]:
        """The inputs of the row that has the most padding, without it and with it."""
        place = self.get("shapes")[: len(self)].sum(1).argmin().view(1)
        return self._inputs(place), rows_of(self._stored(), place)

    def encode_inputs(self, runner: Runner, like: Parts, undo: ExitStack) -> None:
        """Encode its rows, if those `like` these hold frozen layers' outputs and they do not."""
        if self.count and any(map(is_output, like)) and not any(map(is_output, self.names())):
            stores = {name: part[: len(self)] for name, part in self._stored().items()}
            tiles = slices(len(self), runner.width + self.width // 16)
            encoded = [runner.encode(rows_of(stores, tile)) for tile in tiles]
            records = {n: self.get(n)[: len(self)].clone() for n in RECORDS[:3] if n in self}
            keep_entries(undo, self._buffers)
            self._buffers.clear()
            for name, part in (
                {n: joined([e[n] for e in encoded]) for n in like} | records
            ).items():
                self.put(name, part)

    def _stored(self) -> Parts:
        columns = zip(self.names(), self._stores(), strict=True)
        return {name: store for name, store in columns if name not in RECORDS}

    def _inputs(self, places: Tensor) -> Parts:
        """Padded no further than the largest of these rows."""
        stores = self._stored()
        if self.ragged:
            sizes = iter(self.get("shapes")[places].amax(0).tolist())
            stores = {
                n: s[:, *(slice(next(sizes)) for _ in s.shape[1:])] for n, s in stores.items()
            }
            return rows_of(stores, places)
        return {name: store.index_select(0, places) for name, store in stores.items()}

    def _padded(self, parts: Parts) -> Parts:
        """Pad new inputs and its own to the larger of the two. Returns the columns that changed."""
        stores = self._stored()
        if stores.keys() != parts.keys():
            raise ValueError(f"x: expected parts {sorted(stores)} as before, got {sorted(parts)}")
        parts = {name: parts[name] for name in stores}
        if not self.ragged and all(parts[n].shape[1:] == s.shape[1:] for n, s in stores.items()):
            return {}
        shapes, rows = self.get("shapes") if self.ragged else _shapes(stores), {}
        for name, store in stores.items():
            if parts[name].ndim != store.ndim:
                raise changed(name, store, parts[name])
            shape = tuple(map(max, store.shape[1:], parts[name].shape[1:]))
            size = len(store) * math.prod(shape) * store.element_size()
            check_memory(name, f"{len(store):,} remembered rows of shape {shape}", size)
            self.put(name, _grown(store, shape))
            rows[name] = _grown(parts[name], shape)
        self.put("shapes", shapes)
        return rows | {"shapes": _shapes(parts)}

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, meta: Any, strict: bool, missing: list, *rest: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, meta, strict, missing, *rest)
        if self.count:  # it takes any columns, but a row needs these
            needed = ["action", "reward"] + ["x"] * (set(self.names()) <= set(RECORDS))
            missing += [prefix + self.key(name) for name in needed if name not in self]


def _shapes(parts: Parts) -> Tensor:
    """(B, n) for each row, the sizes of all its parts' axes."""
    first, sizes = next(iter(parts.values())), [s for p in parts.values() for s in p.shape[1:]]
    return torch.tensor(sizes, device=first.device).repeat(len(first), 1)


def _grown(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    if rows.shape[1:] == shape:
        return rows
    larger = rows.new_zeros(len(rows), *shape)
    larger[:, *map(slice, rows.shape[1:])] = rows
    return larger
