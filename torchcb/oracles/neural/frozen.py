"""Frozen layers: running them once a row, and leaving their weights out of a file."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchcb.core.files import digest
from torchcb.oracles.neural.calling import Parts, agree, copied, count_rows, of_actions, rows_of
from torchcb.oracles.neural.layout import Layout, layout_of

#: Takes a call's name, such as "encoder#0" for that layer's first, its arguments, and a function
#: that makes the call. Gives its output.
Handler = Callable[[str, Any, Callable[[], Any]], Any]

#: Layers from these files of `torch.nn.modules` with no weights count as frozen, beside some with.
WEIGHTLESS = ("activation", "flatten", "padding", "pooling", "upsampling")
#: Whole numbers are always kept up to this many a row. No stand-in for them shows up as NaN does.
FEW_INTEGERS = 4096
#: The outputs that wait between a decision and its reward take at most this many bytes.
CACHE_BYTES = 2**27
#: Frozen weights of up to this many bytes in all are saved. Else a tensor's `SAMPLE` entries are.
SAVED_BYTES, SAMPLE = 2**20, 256


def frozen_layers(module: nn.Module) -> list[str]:
    """The names of the layers whose outputs may be worth keeping. A look-up is not."""
    frozen, weightless = [], []
    for name, layer in module.named_modules():
        trains = {weights.requires_grad for weights in layer.parameters()}
        if trains == {False} and not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            frozen.append(name)
        elif not trains and type(layer).__module__.removeprefix("torch.nn.modules.") in WEIGHTLESS:
            weightless.append(name)
    return frozen and frozen + weightless


@contextmanager
def intercepted(module: nn.Module, names: Iterable[str], handler: Handler) -> Iterator[None]:
    """Send these layers' calls to the handler, apart from those that they make of each other."""
    counts: Counter[str] = Counter()
    depth = 0

    def enter(name: str, real: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            if depth > 1:
                return real(*arguments, **options)
            counts[name] += 1
            place = f"{name}#{counts[name] - 1}"
            return handler(place, (arguments, options), partial(real, *arguments, **options))
        finally:
            depth -= 1

    # This is how `Module.compile` replaces a call, along with its hooks.
    layers: dict[str, Any] = {name: module.get_submodule(name) for name in names}
    before = [layer._compiled_call_impl for layer in layers.values()]
    try:
        for name, layer in layers.items():
            real = layer._compiled_call_impl or layer._call_impl
            vars(layer)["_compiled_call_impl"] = partial(enter, name, real)
        yield
    finally:
        for layer, compiled in zip(layers.values(), before, strict=True):
            vars(layer)["_compiled_call_impl"] = compiled


def note_fixed(outputs: dict[str, Any], place: str, inputs: Any, run: Callable[[], Any]) -> Any:
    """A handler that keeps each call's output, or None if that depends on weights that train."""
    fixed = not any(tensor.requires_grad for tensor in _tensors(inputs))
    output = run()
    outputs[place] = tree_map_only(Tensor, Tensor.clone, output) if fixed else None
    return output


class Frozen:
    """Stands in for a module's frozen layers, with the outputs that they gave before.

    An encoded row holds the module's inputs and those outputs. One that the layers that train do
    not use, such as an image or an early layer's output, keeps its shape alone, by a last axis of
    size 0. The module then gets NaN for it, so that a use that was overlooked cannot pass unseen.

    Args:
        module: The whole module.
        large: What `note_fixed` kept from the larger of the `probes`.
        small: Likewise, from the smaller.
    """

    def __init__(self, module: nn.Module, large: dict[str, Any], small: dict[str, Any]) -> None:
        self.module, self.layers = module, sorted({place.rpartition("#")[0] for place in large})
        self.templates: dict[str, Any] = {}
        self.columns: dict[str, list[tuple[str, Layout | None]]] = {}
        self.unused: set[str] = set()
        self.cache: dict[tuple[int, str], Parts] = {}
        self.cached_bytes = 0
        layers = [module.get_submodule(name) for name in self.layers]
        self.weights = [weights for layer in layers for weights in layer.parameters()]
        for place, output in large.items():
            tensors, others = _tensors(output), _tensors(small.get(place))
            layouts = [*map(layout_of, tensors, others)]
            if len(tensors) == len(others) > 0 and all(layouts):
                self.templates[place] = tree_map_only(Tensor, lambda t: t.new_empty(0), output)
                self.columns[place] = [
                    (f"{'' if layout == 'rounds' else 'action_'}frozen.{place}.{index}", layout)
                    for index, layout in enumerate(layouts)
                ]

    def find_unused(
        self, run: Callable[[Parts], Tensor], trials: list[tuple[Parts, dict[str, Any], Tensor]]
    ) -> bool:
        """Leave out whatever makes no difference. Returns whether standing in works at all.

        A trial is a call's inputs, what `note_fixed` kept of it, and its output.
        """

        def works() -> bool:
            for parts, outputs, expected in trials:
                encoded = self._encoded(parts, {place: outputs[place] for place in self.columns})
                try:
                    with self.standing_in(encoded) as inputs:
                        if not agree(run(inputs), expected):
                            return False
                except Exception:  # as when it changes a stand-in in place
                    return False
            return True

        if not (self.columns and works()):
            return False
        parts, outputs, _ = trials[0]
        for name, part in self._encoded(parts, {p: outputs[p] for p in self.columns}).items():
            if part.is_floating_point() or part[0].numel() > FEW_INTEGERS:
                self.unused.add(name)
                if not works():
                    self.unused.remove(name)
        return True

    def check_still_frozen(self) -> None:
        if any(weights.requires_grad for weights in self.weights):
            raise ValueError(
                "module: expected its frozen layers to stay so, since their outputs are remembered "
                "in place of their inputs; to unfreeze them later, pass cache_frozen=False"
            )

    def encode(self, run: Callable[[Parts], Tensor], parts: Parts) -> Parts:
        """Run the module, and keep what its frozen layers give."""
        outputs: dict[str, Any] = {}

        def note(place: str, inputs: Any, call: Callable[[], Any]) -> Any:
            output = call()
            if place in self.columns:  # a later layer may change it in place
                pairs = zip(self.columns[place], _tensors(output), strict=True)
                outputs[place] = [
                    t.new_zeros(()).expand(t.shape) if n in self.unused else t.clone()
                    for (n, _), t in pairs
                ]
            return output

        with intercepted(self.module, self.layers, note):
            run(copied(parts))
        return self._encoded(parts, outputs)

    def recall(self, run: Callable[[Parts], Tensor], parts: Parts, rounds: Tensor) -> Parts:
        """`encode`, but a round that it has lately seen, as at its decision, is not run again."""
        keys = [
            (round, digest(*(_bytes(part[row]) for part in parts.values())))
            for row, round in enumerate(rounds.tolist())
        ]
        if new := [row for row, key in enumerate(keys) if key not in self.cache]:
            encoded = self.encode(run, rows_of(parts, rounds.new_tensor(new)))
            for index, row in enumerate(new):
                self.cache[keys[row]] = {n: part[index].clone() for n, part in encoded.items()}
                self.cached_bytes += _size(self.cache[keys[row]])
        rows = [self.cache[key] for key in keys]
        while self.cache and self.cached_bytes > CACHE_BYTES:
            self.cached_bytes -= _size(self.cache.pop(next(iter(self.cache))))
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    @contextmanager
    def standing_in(self, encoded: Parts) -> Iterator[Parts]:
        """Gives the inputs on which the module computes, for a while, from encoded rows."""

        def value(name: str, layout: Layout | None = None) -> Tensor:
            if name in self.unused:
                part = encoded[name]
                filler = part.new_full((), torch.nan if part.is_floating_point() else 0)
                part = filler.expand(part.shape[:-1])
            else:
                part = encoded[name].clone()
            return part.flatten(0, 1) if layout == "pairs" else part

        def serve(place: str, inputs: Any, call: Callable[[], Any]) -> Any:
            if place not in self.columns:
                return call()
            columns, index = self.columns[place], count()
            return tree_map_only(
                Tensor, lambda _: value(*columns[next(index)]), self.templates[place]
            )

        with intercepted(self.module, self.layers, serve):
            yield {name: value(name) for name in encoded if not is_output(name)}

    def _encoded(self, parts: Parts, outputs: dict[str, Any]) -> Parts:
        encoded = dict(parts)
        for place, output in outputs.items():
            for (name, layout), part in zip(self.columns[place], _tensors(output), strict=True):
                pairs = layout == "pairs"
                encoded[name] = part.unflatten(0, (count_rows(parts), -1)) if pairs else part
        return {n: _shape_only(part) if n in self.unused else part for n, part in encoded.items()}


def is_output(name: str) -> bool:
    """Whether this part of an encoded row is a frozen layer's output."""
    return name.startswith("action_frozen." if of_actions(name) else "frozen.")


def leave_out(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Put a sample in the place of each large frozen weight in a module's state."""
    named = module.named_parameters(remove_duplicate=False)
    frozen = {prefix + name: weights for name, weights in named if not weights.requires_grad}
    if sum(weights.nbytes for weights in frozen.values()) > SAVED_BYTES:
        state.update({k: _sample(w) for k, w in frozen.items() if k in state and _is_sampled(w)})


def fill_in(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Undo `leave_out` with the module's own weights, if they match the samples."""
    for name, weights in module.named_parameters(remove_duplicate=False):
        saved = state.get(prefix + name)
        if saved is not None and saved.shape == (SAMPLE,) and _is_sampled(weights):
            if not torch.equal(_sample(weights).to(saved), saved):
                raise ValueError(
                    f"module: its frozen weights were left out of the file, and {name} is not as "
                    "it was. Load the same pretrained weights into the module first"
                )
            state[prefix + name] = weights.detach()


def _is_sampled(weights: Tensor) -> bool:
    return not nn.parameter.is_lazy(weights) and weights.numel() > 16 * SAMPLE


def _sample(weights: Tensor) -> Tensor:
    places = torch.arange(SAMPLE, device=weights.device) * (weights.numel() - 1) // (SAMPLE - 1)
    return weights.detach().take(places)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _shape_only(part: Tensor) -> Tensor:
    return part.new_empty(*part.shape, 0)


def _bytes(row: Tensor) -> Tensor:
    return row.float() if row.dtype == torch.bfloat16 else row  # NumPy has no such type


def _size(row: Parts) -> int:
    return sum(part.nbytes + 512 for part in row.values())  # with each tensor's own overhead
