"""A module's features: what its last layers work on.

Those are the linear layers, convolutions and embeddings from which autograd finds no other on the
way to the output. The features are what goes into the first two kinds, and comes out of the third.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchcb.core.memory import joined
from torchcb.oracles.neural.layout import Layout, layout_of

#: Each call of a layer, such as "fc#0" for its first: (..., H) features, and its autograd node.
Calls = dict[str, tuple[Tensor, Any]]

CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
#: The most calls that give features.
MAX_CALLS = 8


def candidate_layers(module: nn.Module) -> list[str]:
    kinds = nn.Linear | CONVOLUTIONS | EMBEDDINGS
    layers = module.named_modules()
    return [name for name, layer in layers if isinstance(layer, kinds)]


@contextmanager
def watching(module: nn.Module, names: Iterable[str]) -> Iterator[Calls]:
    """Collects the calls of these layers."""
    calls: Calls = {}
    counts: Counter[str] = Counter()

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        values = output if isinstance(layer, EMBEDDINGS) or not inputs else inputs[0]
        values = values.movedim(1, -1) if isinstance(layer, CONVOLUTIONS) else values
        calls[f"{name}#{counts[name]}"] = values, output.grad_fn
        counts[name] += 1

    with ExitStack() as hooks:
        for name in names:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        yield calls


def last_calls(output: Tensor, large: Calls, small: Calls) -> dict[str, Layout]:
    """Those that autograd reaches first from the larger probe's output, if they have rounds."""
    places = {node: place for place, (_, node) in large.items() if node is not None}
    nodes, seen = [output.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [] if node in places else [earlier for earlier, _ in node.next_functions]
    last = [place for node, place in places.items() if node in seen and place in small]
    layouts = {place: layout_of(large[place][0], small[place][0]) for place in last[-MAX_CALLS:]}
    return {place: layout for place, layout in layouts.items() if layout}


def pooled(calls: Calls, last: dict[str, Layout], rounds: int, actions: int) -> Tensor:
    """(B, K, H): the features side by side, each averaged over any axes of space or time."""
    columns = []
    for place, layout in last.items():
        values = calls[place][0]
        shape = rounds, 1 if layout == "rounds" else actions, -1, values.shape[-1]
        values = values.reshape(shape)
        values = values.mean(2) if values.shape[2] > 1 else values[:, :, 0]
        columns.append(values.expand(-1, actions, -1))
    return joined(columns, 2)
