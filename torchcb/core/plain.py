"""Plain data as JSON and a list of tensors, which a file can hold with no code in it.

Plain data is numbers, text, tensors and arrays, and containers and records of plain data.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcb.core.records import Context, Decision
from torchcb.core.tensor_dict import TensorDict

SCALARS = {int, float, bool, str, type(None)}
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
RECORDS = {kind.__name__: kind for kind in (Context, Decision, TensorDict)}
FACTORIES = (
    {kind.__name__: kind for kind in (int, float, bool, str, deque)} | COLLECTIONS | MAPPINGS
)


class NotPlainError(TypeError):
    """Its argument says what was met, as in "a SGDRegressor"."""


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """A scalar, or [kind, *contents]. Tensors and arrays go to the end of `tensors`."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return ["weights" if _is_weights(value) else "tensor", len(tensors) - 1]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        tensors.append(torch.from_numpy(np.array(value, order="C")))
        return ["array" if kind is np.ndarray else "numpy", len(tensors) - 1]
    if isinstance(value, np.str_):
        return str(value)
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is deque:
        return ["deque", encode(list(value), tensors), value.maxlen]
    if kind is defaultdict:
        factory = next((name for name, f in FACTORIES.items() if f is value.default_factory), None)
        return ["defaultdict", encode(dict(value), tensors), factory]
    if kind in COLLECTIONS.values():
        return [kind.__name__, *(encode(item, tensors) for item in value)]
    if kind in MAPPINGS.values():
        pairs = ([encode(key, tensors), encode(item, tensors)] for key, item in value.items())
        return [kind.__name__, *pairs]
    if kind in RECORDS.values():
        return [kind.__name__, encode(vars(value), tensors)]
    raise NotPlainError(f"a {kind.__name__}")


def decode(tree: Any, tensors: Sequence[Tensor], device: torch.device, present: Any = None) -> Any:
    """A copy of what `encode` was given, with its tensors on `device`.

    `present` is the value that it replaces. Weights in that are filled in place, since an
    optimizer refers to them, and its defaultdicts keep their factories.
    """

    def part(tree: Any, present: Any = None) -> Any:
        return decode(tree, tensors, device, present)

    match tree:
        case ["tensor" | "weights" as kind, index]:
            tensor = tensors[index].to(device, copy=True)
            if _is_weights(present):
                present.data, present.grad = tensor, None
                return present
            return tensor.requires_grad_(kind == "weights")
        case ["array", index]:
            return tensors[index].numpy(force=True).copy()
        case ["numpy", index]:
            return tensors[index].numpy(force=True)[()]
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["deque", items, length]:
            return deque(part(items), length)
        case ["defaultdict", items, name]:
            factory = FACTORIES.get(name) or getattr(present, "default_factory", None)
            return defaultdict(factory, part(items, present))
        case [kind, *items] if kind in COLLECTIONS:
            others = chain(present if isinstance(present, list | tuple) else (), repeat(None))
            return COLLECTIONS[kind](map(part, items, others))
        case [kind, *pairs] if kind in MAPPINGS:
            keys = [part(key) for key, _ in pairs]
            values = (
                part(pair[1], _entry(present, k)) for k, pair in zip(keys, pairs, strict=True)
            )
            return MAPPINGS[kind](dict(zip(keys, values, strict=True)))
        case [kind, fields]:
            return RECORDS[kind](**part(fields))
    return tree


def _is_weights(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _entry(mapping: Any, key: Any) -> Any:
    if isinstance(mapping, defaultdict) and mapping.default_factory and key not in mapping:
        return mapping.default_factory()
    return mapping.get(key) if isinstance(mapping, dict) else None
