"""How `Neural` runs its module on contexts and on remembered rows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchcb.core import Context, pick, seeded
from torchcb.core.checks import check_shape
from torchcb.core.inputs import check_action
from torchcb.core.memory import joined, slices
from torchcb.oracles.adapter import in_mode
from torchcb.oracles.base import dtype_of
from torchcb.oracles.neural.calling import (
    Parts,
    agree,
    argument_names,
    call,
    cast,
    check_apart,
    copied,
    count_rows,
    count_scored,
    played_parts,
    rows_of,
    wanted_parts,
)
from torchcb.oracles.neural.features import candidate_layers, last_calls, pooled, watching
from torchcb.oracles.neural.frozen import Frozen, frozen_layers, intercepted, note_fixed
from torchcb.oracles.neural.layout import Layout, probes
from torchcb.oracles.neural.losses import Link, Loss, choose_link
from torchcb.oracles.neural.rates import looks_trained


class Runner:
    """Turns contexts into the rows that a module runs on, and runs it. It holds no state."""

    #: About how many numbers the module holds for a row. A user's layers are a guess.
    width = 256
    #: Whether the size of the inputs makes no difference to the module.
    scales_inputs = False
    #: What the outputs stand for, and how many there are unless the actions have features.
    #: Both are known once it has made a tile.
    link = Link.UNKNOWN
    actions: int | None = None

    def tiles(self, context: Context) -> Iterator[Parts]:
        """The context's rows, a few at a time."""
        raise NotImplementedError

    def played(self, context: Context, action: Tensor) -> Parts:
        """The rows to remember: of the actions' parts, the played one's alone."""
        raise NotImplementedError

    def outputs(self, parts: Parts) -> Tensor:
        """(B, K)."""
        raise NotImplementedError

    def features(self, parts: Parts) -> Tensor:
        """(B, H), or (B, K, H) if the actions have features."""
        raise NotImplementedError

    def picked(self, parts: Parts, action: Tensor) -> Tensor:
        """(B,) outputs for one action a row."""
        return pick(self.outputs(parts), action)

    def same_outputs(self, one: Parts, other: Parts) -> bool:
        try:
            return agree(self.outputs(other), self.outputs(one))
        except (RuntimeError, ValueError):
            return False

    def encode(self, parts: Parts) -> Parts:
        """The module's inputs as they are remembered."""
        return parts

    def looks_trained(self) -> bool:
        return False

    def acting(self, seed: int, count: int, device: torch.device) -> AbstractContextManager:
        return torch.no_grad()

    def training(self, keep_statistics: bool) -> AbstractContextManager:
        return nullcontext()


class ModuleRunner(Runner):
    """Runs a user's module. It finds out how from two small calls, the first time that it acts.

    Attributes:
        frozen: What stands in for the module's frozen layers, if anything does.
        last: The calls that give its features. With none, its outputs are its features.
    """

    def __init__(self, module: nn.Module, loss: Loss, rescale: bool, cache_frozen: bool) -> None:
        self.module, self.names = module, argument_names(module)
        self.loss, self.rescale, self.cache_frozen = loss, rescale, cache_frozen
        self.frozen: Frozen | None = None
        self.last: dict[str, Layout] = {}
        self.dtype = dtype_of(module)

    def tiles(self, context: Context) -> Iterator[Parts]:
        self.dtype = dtype_of(self.module)
        parts = wanted_parts(context, self.names, self.dtype)
        if not self.link:
            self._probe(parts)
        size = sum(part.shape[1:].numel() for part in parts.values()) // 16
        for rows in slices(len(context), max(self.width * (count_scored(parts) or 1), size)):
            tile = rows_of(parts, rows)
            yield self.frozen.recall(self._call, tile, context.round[rows]) if self.frozen else tile

    def played(self, context: Context, action: Tensor) -> Parts:
        tiles, start = [], 0
        for tile in self.tiles(context):
            own = action[start : (start := start + count_rows(tile))]
            check_action(own, len(own), self.actions or count_scored(tile))
            tiles.append(played_parts(tile, own))
        return {name: joined([tile[name] for tile in tiles]) for name in tiles[0]}

    def outputs(self, parts: Parts) -> Tensor:
        # The module may have been cast since a row was remembered.
        parts = {name: cast(part, self.dtype) for name, part in parts.items()}
        given = self.frozen.standing_in(parts) if self.frozen else nullcontext(copied(parts))
        with given as inputs:
            outputs = self._call(inputs)
        actions = self.actions or count_scored(parts) or "K"
        check_shape("the module's output", outputs, (count_rows(parts), actions))
        return outputs

    def features(self, parts: Parts) -> Tensor:
        with watching(self.module, {place.rpartition("#")[0] for place in self.last}) as calls:
            outputs = self.outputs(parts)
        actions = count_scored(parts)
        if not self.last:
            return outputs.unsqueeze(2) if actions else outputs
        features = pooled(calls, self.last, len(outputs), actions or 1)
        return features if actions else features[:, 0]

    def encode(self, parts: Parts) -> Parts:
        return self.frozen.encode(self._call, parts) if self.frozen else parts

    def looks_trained(self) -> bool:
        return looks_trained(self.module)

    @contextmanager
    def acting(self, seed: int, count: int, device: torch.device) -> Iterator[None]:
        fork = seeded(seed, "evaluate", count, device=device)
        with fork, torch.no_grad(), in_mode(self.module, training=False):
            yield

    @contextmanager
    def training(self, keep_statistics: bool) -> Iterator[None]:
        if self.frozen:
            self.frozen.check_still_frozen()
        # In float16, small gradients would be lost without a loss scaler.
        kind = next(self.module.parameters()).device.type
        half = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
        with (
            in_mode(self.module, True),
            torch.autocast(kind, enabled=False) if half else nullcontext(),
        ):
            for layer in self.module.modules() if keep_statistics else ():
                layer.training &= not isinstance(layer, _BatchNorm)
            yield

    def _probe(self, parts: Parts) -> None:
        module, trials, seen = self.module, [], []
        frozen = frozen_layers(module) if self.cache_frozen else []
        with torch.inference_mode(False), torch.enable_grad():
            for probe in probes(parts):
                fixed: dict[str, Any] = {}
                with (
                    intercepted(module, frozen, partial(note_fixed, fixed)),
                    watching(module, candidate_layers(module)) as calls,
                ):
                    trials.append((probe, fixed, self._tried(probe)))
                seen.append(calls)
        (_, large, together), (_, small, alone) = trials
        if count_scored(parts) and together.isfinite().all():
            check_apart(alone[:, 0], together[:2, 0])
        if large and (plan := Frozen(module, large, small)).find_unused(self._call, trials):
            self.frozen = plan
        self.actions = None if count_scored(parts) else together.shape[1]
        self.last = last_calls(together, *seen)
        self.link = choose_link(self.loss, together, self.rescale)

    def _call(self, parts: Parts) -> Tensor:
        return call(self.module, parts, self.names)

    def _tried(self, parts: Parts) -> Tensor:
        try:
            outputs = self._call(copied(parts))
        except RuntimeError as error:
            given = parts.get("action_features", parts.get("x"))
            if given is None or given.is_floating_point():
                raise
            raise ValueError(
                f"x: the module failed on {given.dtype}, which is passed on as tokens; "
                f"give measurements as floats. {error}"
            ) from error
        check_shape("the module's output", outputs, (count_rows(parts), count_scored(parts) or "K"))
        return outputs
