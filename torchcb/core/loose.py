"""State that a user's class keeps in ordinary attributes, which nn.Module would leave unsaved."""

import hashlib
import json
import pickle
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import GEN_CREATED, getgeneratorstate, isclass, isgenerator, ismodule, isroutine
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcb.core import plain

#: Begins their keys in a `state_dict`.
PREFIX = "_loose."


def pack(value: Any) -> dict[str, Tensor]:
    """{"json": its structure, "0": its first tensor, ...}, or else NotPlainError."""
    tensors: list[Tensor] = []
    access = accessors(value)
    text = json.dumps(plain.encode(access[0]() if access else value, tensors))
    structure = torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)
    return {"json": structure} | {str(index): part for index, part in enumerate(tensors)}


def unpack(packed: Mapping[str, Tensor], device: torch.device, present: Any) -> Any:
    """What `pack` was given, to take the place of the `present` value."""
    tree = json.loads(packed["json"].numpy(force=True).tobytes())
    tensors = [packed[str(index)] for index in range(len(packed) - 1)]
    if access := accessors(present):
        access[1](plain.decode(tree, tensors, device))
        return present
    return plain.decode(tree, tensors, device, present)


def accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and set the state of a random generator, or of such as a scheduler."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return value.state_dict, value.load_state_dict
    return None


def registered(module: nn.Module, whole: type) -> set[str]:
    """The places, such as ".net.bias", of its saved tensors and its parts of the kind `whole`."""
    tensors = (*module._parameters.items(), *module._buffers.items())
    names = {name for name, tensor in tensors if tensor is not None}
    found = {f".{name}" for name in names - module._non_persistent_buffers_set}
    for name, part in module._modules.items():
        if part is not None:
            inner = {""} if isinstance(part, whole) else registered(part, whole)
            found |= {f".{name}{place}" for place in inner}
    return found


def shared(attributes: Mapping[str, Any]) -> set[str]:
    """The attributes that hold a list, dict, set or deque which is reached twice, as in a cycle."""
    owners: dict[int, str] = {}
    found: set[str] = set()
    for name, value in attributes.items():
        stack = [value]
        while stack:
            if isinstance(part := stack.pop(), list | dict | set | deque):
                if id(part) in owners:
                    found |= {name, owners[id(part)]}
                    continue
                owners[id(part)] = name
            stack += (item for _, item in _inner(part))
    return found


def factories(value: Any, place: str) -> set[str]:
    """The place and the name of each defaultdict's factory that a file cannot hold.

    Loading takes those from the value that it replaces. Any that an outer factory makes is left
    out, since loading calls that one. The value must have no cycle.
    """
    found, factory = set(), value.default_factory if isinstance(value, defaultdict) else None
    own = factory is not None and factory not in plain.FACTORIES.values()
    if own:
        found.add(f"{place} {getattr(factory, '__qualname__', type(factory).__name__)}")
    for key, item in _inner(value):
        if inner := factories(item, spot := f"{place}[{key!r}]"):
            found |= inner - factories(factory(), spot) if factory and own else inner
    return found


def _inner(value: Any) -> Iterator[tuple[Any, Any]]:
    """The containers in a container, each after its key or its index."""
    kinds = list, tuple, dict, set, deque
    if isinstance(value, kinds):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((key, item) for key, item in items if isinstance(item, kinds))


def is_code(value: Any) -> bool:
    return isroutine(value) or isclass(value) or ismodule(value)


def fingerprint(value: Any, saved: Iterable[Any]) -> bytes | None:
    """A digest that changes when the value does, not counting the `saved` objects within it.

    It is None for a value that hides its contents, as a model in a compiled library may.
    """
    digest = hashlib.blake2b()
    try:
        _Walker(digest.update, saved).dump(value)
    except Exception:
        return None
    return digest.digest()


class _Walker(pickle.Pickler):
    """Writes out an object's contents as pickle finds them. Nothing reads them back."""

    def __init__(self, write: Callable[[Any], Any], saved: Iterable[Any]) -> None:
        super().__init__(SimpleNamespace(write=write), protocol=4)
        self.saved = set(map(id, saved))

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if id(value) in self.saved:
            return tuple, ()
        if isinstance(value, Tensor):
            flat = value.detach().to_dense().flatten().contiguous().view(torch.uint8)
            return tuple, (flat.numpy(force=True),)
        if isinstance(value, type | FunctionType) or ismodule(value):
            return tuple, (value.__name__,)
        if isgenerator(value) and getgeneratorstate(value) != GEN_CREATED:
            raise TypeError("a generator does not show how far it has come")
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:
            if type(value).__module__.partition(".")[0] in sys.stdlib_module_names:
                return tuple, ()  # locks, open files and the like hold nothing that was learned
            raise
        return (
            (tuple, (reduced,)) if isinstance(reduced, str) else (tuple, reduced[:2], *reduced[2:5])
        )
