"""The arms g(theta) that a learner is offered, and the theta behind each."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchcb.core import Context, Float64, generator
from torchcb.functional import mean_best
from torchcb.reduction.g import RunningBestAction, expected_best_action
from torchcb.reduction.learner import VACUOUS, Arms, best_rows
from torchcb.reduction.schedules import estimation_error

#: The most numbers that stored contexts may take.
MAX_STORED = 2**24
#: Up to this many multiplications, a search in float32 saves less than its calls cost.
SMALL = 2**18


class ArmSet(Float64):
    """Translates between a learner's arms, which have `features` entries, and parameters.

    Where arms are not listed, each theta stands for itself and has the row 0.
    """

    features: int

    def select(self, context: Context) -> Context:
        """The rounds of a batch that are worth adding, in the order to add them."""
        return context

    def add(self, sets: Tensor, mask: Tensor | None, weights: Tensor | None) -> None:
        """Take in (n, K, d) action sets."""

    def refresh(self) -> None:
        """Bring listed arms up to date with what was added."""

    def arms(self) -> Arms:
        raise NotImplementedError

    def resolve(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        """The thetas and the rows that a `Plan.choice` names."""
        return normalize(choice, eps=1e-300), choice.new_zeros(len(choice), dtype=torch.int64)

    def g(self, thetas: Tensor, rows: Tensor) -> Tensor:
        """The arms of those thetas."""
        return self.arms().best(thetas)


class Net(ArmSet):
    """One arm for each of N fixed thetas, averaged over every context in O(N d) memory.

    Args:
        thetas: (N, d).
        epochs: The number of estimates that `error` must hold for; 0 if g is exact.
        delta: The probability that `error` may fail.
    """

    vectors: Tensor
    error: float

    def __init__(self, thetas: Tensor, epochs: int, delta: float) -> None:
        super().__init__()
        self.features, self.epochs, self.delta = thetas.shape[1], epochs, delta
        self.running = RunningBestAction(thetas)
        self.register_buffer("vectors", normalize(thetas))
        self.register_number("error", VACUOUS)

    def add(self, sets: Tensor, mask: Tensor | None, weights: Tensor | None) -> None:
        self.running.update(sets, mask, weights)

    def refresh(self) -> None:
        if count := float(self.running.total_weight):
            self.vectors, size = self.running.mean(), len(self.vectors)
            self.error = (
                estimation_error(count, size, self.epochs, self.delta) if self.epochs else 0.0
            )

    def arms(self) -> Arms:
        return Arms.listing(self.vectors, self.error)

    def resolve(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        rows = choice if choice.ndim == 1 else best_rows(self.vectors, choice)
        return self.running.thetas[rows], rows

    def g(self, thetas: Tensor, rows: Tensor) -> Tensor:
        return self.vectors[rows]


class Sample(ArmSet):
    """An arm for every theta, averaged over the latest contexts. The best arm for v is g(v).

    Args:
        features: d.
        capacity: The most contexts to keep, within `MAX_STORED`; None to keep all.
        seed: Fixes which contexts of one batch go first.
    """

    sets: Tensor
    mask: Tensor
    weights: Tensor
    unmasked: int  # how many of the latest sets have every action, and no padding

    def __init__(self, features: int, capacity: int | None, seed: int) -> None:
        super().__init__()
        self.features, self.capacity = features, capacity
        self.stream = generator(seed, "contexts")
        self.register_resizable("sets", torch.empty(0, 0, features))
        self.register_resizable("mask", torch.empty(0, 0, dtype=torch.bool))
        self.register_resizable("weights", torch.empty(0, dtype=torch.float64))
        self.register_number("unmasked", 0)
        self.window = Window()

    def select(self, context: Context) -> Context:
        """A random order that depends on which contexts came, but not on the order they came in."""
        if len(context) == 1:
            return context
        parts = context.x, context.action_features, context.mask
        rows = torch.cat([p.flatten(1).double() for p in parts if p is not None], 1)
        probe = torch.rand(rows.shape[1], generator=self.stream, dtype=rows.dtype, device="cpu")
        places = torch.randperm(len(rows), generator=self.stream, device="cpu")[: self.capacity]
        return context[(rows @ probe.to(rows.device)).argsort()[places.to(rows.device)]]

    def add(self, sets: Tensor, mask: Tensor | None, weights: Tensor | None) -> None:
        weights = self.weights.new_ones(len(sets)) if weights is None else weights
        whole = mask is None and (not len(self.sets) or sets.shape[1] == self.sets.shape[1])
        self.unmasked = self.unmasked + len(sets) if whole else 0
        mask = self.mask.new_ones(sets.shape[:2]) if mask is None else mask
        actions, kept = max(sets.shape[1], self.sets.shape[1]), len(self.sets) + len(sets)
        if self.capacity is not None:
            kept = max(1, min(kept, self.capacity, MAX_STORED // (actions * self.features)))
        self.sets = self.window.slide(_widen(self.sets, actions), _widen(sets, actions), kept)
        self.mask = torch.cat([_widen(self.mask, actions), _widen(mask, actions)])[-kept:]
        self.weights = torch.cat([self.weights, weights])[-kept:]

    def arms(self) -> Arms:
        return Arms(self._best)

    def _best(self, directions: Tensor) -> Tensor:
        if not len(self.sets):
            return normalize(directions)
        mask = None if self.unmasked >= len(self.sets) else self.mask
        if len(directions) == 1 and (self.sets.numel() <= SMALL or not self.sets.is_cpu):
            return mean_best(directions, self.sets, mask, self.weights)
        weights = None if (self.weights == 1).all() else self.weights
        return expected_best_action(directions, self.sets, mask, weights).double()


class Window:
    """Appends rows to a tensor without copying it each time, by leaving room after its end."""

    def __init__(self) -> None:
        self.view: Tensor | None = None

    def slide(self, old: Tensor, new: Tensor, kept: int) -> Tensor:
        """`torch.cat([old, new])[-kept:]`. No tensor that it has returned ever changes."""
        new = new[-kept:]
        if old is self.view and new.dtype == old.dtype and self.end + len(new) <= len(self.room):
            self.room[self.end : self.end + len(new)] = new
            self.end += len(new)
        else:
            spare = new.new_zeros(()).expand(kept // 8, *new.shape[1:])
            self.room: Tensor = torch.cat([old[len(old) + len(new) - kept :], new, spare])
            self.end: int = kept
        self.view = self.room[self.end - kept : self.end]
        return self.view


class Corners(ArmSet):
    """Algorithm 2's arms in R^(2d): (1, 0) where theta_i >= 0, and (0, 1) elsewhere.

    Args:
        coordinates: d.
        listed: Whether to list all 2^d of them.
    """

    vectors: Tensor | None

    def __init__(self, coordinates: int, listed: bool) -> None:
        super().__init__()
        self.features, vectors = 2 * coordinates, None
        if listed:
            bits = torch.arange(2**coordinates)[:, None] >> torch.arange(coordinates) & 1
            vectors = lift(bits - 0.5)
        self.register_buffer("vectors", vectors, persistent=False)

    def arms(self) -> Arms:
        return Arms(lambda directions: lift(self.resolve(directions)[0]), self.vectors)

    def resolve(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        if choice.ndim == 1 and self.vectors is not None:
            choice = self.vectors[choice]
        signs = 2 * (choice[:, 0::2] >= choice[:, 1::2]).double() - 1
        return signs, choice.new_zeros(len(choice), dtype=torch.int64)

    def g(self, thetas: Tensor, rows: Tensor) -> Tensor:
        return lift(thetas)


def lift(thetas: Tensor) -> Tensor:
    """(M, d) -> (M, 2d): (b_1, 1 - b_1, ..., b_d, 1 - b_d), where b_i says theta_i >= 0."""
    return torch.stack([thetas >= 0, thetas < 0], 2).flatten(1).double()


def _widen(rows: Tensor, actions: int) -> Tensor:
    """Pad axis 1 with zeros, or with False, up to `actions`."""
    extra = actions - rows.shape[1]
    return pad(rows, (0, 0) * (rows.ndim - 2) + (0, extra)) if extra else rows
