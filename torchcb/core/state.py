"""Modules whose whole state, not only their weights, is in `state_dict`."""

import copy
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcb.core import loose

PLAIN = {int, float, bool, str, type(None)}


class Part:
    """Declares a submodule or a buffer that is read in every round.

    It is found in the same place, without the failed look-up that costs nn.Module as much as a
    small tensor operation.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        for parts in (module._buffers, module._modules):
            if self.name in parts:
                return parts[self.name]
        raise AttributeError(self.name)


class Stateful(nn.Module):
    """A module that continues exactly from its `state_dict`, a flat dict of tensors.

    Besides parameters and buffers, that holds registered numbers and every attribute that is
    an optimizer or a generator. In a user's class it also holds every attribute that is a tensor
    or an array, or a number that has changed. Loading copies, and is all or nothing.
    """

    _built_in = True
    _moved: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._built_in = cls.__module__.startswith("torchcb.")

    def __init__(self) -> None:
        super().__init__()
        self._numbers: list[str] = []
        self._resizable: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._built_in and isinstance(value, Real) and self._changes(name, value):
            self.__dict__["_moved"] = self._moved | {name}
        # Counters change on every call, and nn.Module's checks cost more than a tensor operation.
        if type(value) in PLAIN and name in self.__dict__:
            self.__dict__[name] = value
        elif type(value) is Tensor and name in self.__dict__.get("_buffers", ()):
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)

    def register_number(self, name: str, value: float | list[float]) -> None:
        """Keep a Python int or float, such as a counter, or a list of floats, in the state."""
        setattr(self, name, value)
        self._numbers += [name] * (name not in self._numbers)

    def register_resizable(self, name: str, value: Tensor) -> None:
        """Register a buffer that takes the shape and dtype of whatever is loaded into it."""
        self.register_buffer(name, value)
        self._resizable += [name] * (name not in self._resizable)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        before = copy.deepcopy(self.state_dict())
        attributes = [(vars(module), dict(vars(module))) for module in self.modules()]
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except Exception as error:
            for now, then in attributes:
                now.clear()
                now.update(then)
            super().load_state_dict(before)
            cause = " ".join(str(error).split())
            raise ValueError(f"state_dict: does not fit this module. {cause}") from error

    def _attributes(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}

    def _changes(self, name: str, number: Real) -> bool:
        """Whether this replaces another number, or None. One that never does is a setting."""
        before = self.__dict__.get(name, number)
        return (before is None or isinstance(before, Real)) and bool(before != number)

    def _loose(self) -> dict[str, Any]:
        """The state in a user's plain attributes."""
        moved = self._moved.difference(self._numbers, ["training"])
        return {
            name: value
            for name, value in vars(self).items()
            if loose.is_array(value) or (name in moved and isinstance(value, Real))
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._numbers:
            destination[prefix + name] = _boxed(getattr(self, name))
        for name, stream in self._attributes(torch.Generator).items():
            destination[prefix + name] = stream.get_state()
        for name, optimizer in self._attributes(Optimizer).items():
            for key, value in _flatten(optimizer).items():
                destination[f"{prefix}{name}.{key}"] = value
        for name, value in () if self._built_in else self._loose().items():
            kind, packed = loose.pack(value)
            destination[f"{prefix}{loose.PREFIX}{name}.{kind}"] = packed

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, meta: Any, strict: bool, missing: list, *rest: Any
    ) -> None:
        streams = self._attributes(torch.Generator)
        for name in (*self._numbers, *streams):
            if prefix + name not in state:
                missing.append(prefix + name)
            elif name in streams:
                streams[name].set_state(state.pop(prefix + name).cpu().clone())
            else:
                setattr(self, name, state.pop(prefix + name).tolist())
        for name, optimizer in self._attributes(Optimizer).items():
            start = f"{prefix}{name}."
            keys = [key for key in state if key.startswith(start)]
            if keys:
                _restore(optimizer, {key.removeprefix(start): state.pop(key) for key in keys})
            else:
                missing.append(prefix + name)
        for key in [key for key in state if key.startswith(prefix + loose.PREFIX)]:
            name, kind = key.split(".")[-2:]
            self.__dict__[name] = loose.unpack(kind, state.pop(key), self.__dict__.get(name))
            self.__dict__["_moved"] = self._moved | {name}
        for name in self._resizable:
            if prefix + name in state:
                device = getattr(self, name).device
                setattr(self, name, torch.empty_like(state[prefix + name], device=device))
        super()._load_from_state_dict(state, prefix, meta, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for optimizer in self._attributes(Optimizer).values():
            optimizer.load_state_dict(optimizer.state_dict())  # casts it to match its parameters
        return self


class Float64(Stateful):
    """A module that follows `.to(device)` but keeps its precision whatever `.to(dtype)` says."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)


def _boxed(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(
        value, dtype=torch.float64 if isinstance(value, float | list) else None, device="cpu"
    )


def _flatten(optimizer: Optimizer) -> dict[str, Tensor]:
    """Each group's numbers, as "name.group", and each parameter's slots, as "parameter.slot"."""
    saved = optimizer.state_dict()
    flat = {
        f"{name}.{index}": value
        for index, group in enumerate(saved["param_groups"])
        for name, value in group.items()
        if type(value) in (int, float, Tensor)
    }
    for index, slots in sorted(saved["state"].items()):
        flat |= {f"{index}.{slot}": value for slot, value in slots.items() if value is not None}
    return {key: _boxed(value) for key, value in flat.items()}


def _restore(optimizer: Optimizer, flat: dict[str, Tensor]) -> None:
    groups = optimizer.state_dict()["param_groups"]
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in flat.items():
        first, second = key.split(".", 1)
        if first.isdigit():
            state.setdefault(int(first), {})[second] = value.clone()
        else:
            group = groups[int(second)]
            tensor = value.ndim or isinstance(group.get(first), Tensor)
            group[first] = value.clone() if tensor else value.item()
    optimizer.load_state_dict({"state": state, "param_groups": groups})
