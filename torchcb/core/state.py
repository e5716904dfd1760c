"""Modules whose whole state, not only their weights, is in `state_dict`."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache, wraps
from numbers import Number
from types import MappingProxyType
from typing import Any, Self
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchcb.core import loose
from torchcb.core.plain import SCALARS, NotPlainError
from torchcb.storage.migrations.state import upgrade


class Stateful(nn.Module):
    """A module that continues exactly from its `state_dict`, a flat dict of tensors.

    Besides parameters and buffers, that holds registered numbers and every attribute that is
    an optimizer or a generator. In a user's class it also holds the plain data in other
    attributes, apart from settings: scalars that are as the constructor left them.
    Loading copies, and is all or nothing.

    Attributes:
        built_in: Whether torchcb wrote the class. If not, its answers are checked.
    """

    #: Attributes that are no part of the state, such as caches. A subclass's add to its bases'.
    unsaved: tuple[str, ...] = (
        *vars(nn.Module()),
        "_numbers",
        "_resizable",
        "_initial",
        "_fillable",
        "_device",
        "_all_built_in",
        "_closed_form",
    )

    built_in = True
    #: Whether that holds for each `Stateful` within it too.
    _all_built_in = False
    #: Whether, besides, it has no parameters to train.
    _closed_form = False
    _device = torch.device("cpu")
    #: The fingerprint of each attribute of a user's class, as its constructor left it.
    _initial: Mapping[str, bytes | None] = MappingProxyType({})
    #: What it made for loading to fill in place: a scheduler, a defaultdict, a parameter.
    _fillable: Collection[str] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.built_in = cls.__module__.startswith("torchcb.")
        if "__init__" in vars(cls):
            cls.__init__ = _then_fingerprint(cls.__init__)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        self._numbers: list[str] = []
        self._resizable: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        # Counters change on every call, and nn.Module's checks cost more than a tensor operation.
        if type(value) in SCALARS and name in self.__dict__:
            self.__dict__[name] = value
        elif type(value) is Tensor and name in self.__dict__.get("_buffers", ()):
            self._buffers[name] = value
        else:
            super().__setattr__(name, value)
            if isinstance(value, nn.Module):
                self._review_parts()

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
        tables = (table for module in self.modules() for table in (vars(module), module._modules))
        attributes: list[Any] = [(table, dict(table)) for table in tables]
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except Exception as error:
            for now, then in attributes:
                now.clear()
                now.update(then)
            super().load_state_dict(before)
            cause = " ".join(str(error).split())
            raise ValueError(f"state_dict: does not fit this module. {cause}") from error

    def _review_parts(self) -> None:
        parts = (part for part in self.modules() if isinstance(part, Stateful))
        self._all_built_in = all(part.built_in for part in parts)
        self._closed_form = self._all_built_in and next(self.parameters(), None) is None

    def _attributes(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}

    def _loose(self) -> dict[str, Any]:
        """The attributes of a user's class that nothing else saves."""
        if self.built_in:
            return {}
        others = {name for cls in type(self).__mro__ for name in vars(cls).get("unsaved", ())}
        others.update(self._numbers, self._attributes(Optimizer), self._attributes(torch.Generator))
        return {n: v for n, v in vars(self).items() if n not in others and not loose.is_code(v)}

    def _fingerprint(self, value: Any) -> bytes | None:
        saved = (*self.modules(), *self.parameters(), *self.buffers())
        return loose.fingerprint(value, (*saved, *self._attributes(Optimizer).values()))

    def _changed(self, name: str) -> bool:
        before = self._initial.get(name)
        return before is None or before != self._fingerprint(vars(self)[name])

    def _pack(self, name: str, shared: Collection[str]) -> dict[str, Tensor]:
        value = vars(self)[name]
        if loose.accessors(value) and name not in self._fillable:
            raise NotPlainError(f"a {type(value).__name__}")  # a new instance has none to fill
        if name in shared:  # each place would get a copy of its own
            raise NotPlainError("one list, dict, set or deque in two places or within itself")
        if not loose.factories(value, name).issubset(self._fillable):
            raise NotPlainError("a defaultdict whose factory the constructor did not put there")
        return loose.pack(value)

    def _packed(self) -> dict[str, dict[str, Tensor]]:
        """The state in a user's attributes. `check_savable` sees to what is left out."""
        packed, shared = {}, loose.shared(attributes := self._loose())
        for name, value in attributes.items():
            if not isinstance(value, Number | str | None) or self._changed(name):
                with suppress(NotPlainError):
                    packed[name] = self._pack(name, shared)
        return packed

    def _unpack(self, packed: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, parts in packed.items():
            vars(self)[name] = loose.unpack(parts, self._device, vars(self).get(name))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._numbers:
            destination[prefix + name] = _boxed(getattr(self, name))
        for name, stream in self._attributes(torch.Generator).items():
            destination[prefix + name] = stream.get_state()
        for name, optimizer in self._attributes(Optimizer).items():
            for key, value in _flatten(optimizer).items():
                destination[f"{prefix}{name}.{key}"] = value
        for name, parts in self._packed().items():
            for key, value in parts.items():
                destination[f"{prefix}{loose.PREFIX}{name}.{key}"] = value

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, meta: Any, strict: bool, missing: list, *rest: Any
    ) -> None:
        upgrade(self, state, prefix)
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
        packed: dict[str, dict[str, Tensor]] = {}
        for key in [key for key in state if key.startswith(prefix + loose.PREFIX)]:
            name, part = key.split(".")[-2:]
            packed.setdefault(name, {})[part] = state.pop(key)
        self._unpack(packed)
        for name in self._resizable:
            if prefix + name in state:
                device = getattr(self, name).device
                setattr(self, name, torch.empty_like(state[prefix + name], device=device))
        super()._load_from_state_dict(state, prefix, meta, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if (device := fn(torch.empty(0, device=self._device)).device) != self._device:
            self._device = device
            self._unpack(self._packed())
        for optimizer in self._attributes(Optimizer).values():
            optimizer.load_state_dict(optimizer.state_dict())  # casts it to match its parameters
        return self


class Float64(Stateful):
    """A module that follows `.to(device)` but keeps its precision whatever `.to(dtype)` says."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)


class Growing(Stateful):
    """A module whose buffers are named as it learns. It takes whichever ones it is loaded with."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def key(name: str) -> str:
        """The buffer's own name, which can have no dot."""
        return "/" + name.replace("%", "%25").replace("/", "%2F").replace(".", "/")

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._buffers

    def names(self) -> list[str]:
        return [*map(_name_of, self._buffers)]

    def get(self, name: str) -> Tensor:
        return self._buffers[self.key(name)]  # type: ignore[return-value]

    def put(self, name: str, value: Tensor) -> None:
        self._buffers[self.key(name)] = value

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._buffers.clear()
        for key, value in state.items():
            if key.startswith(prefix + "/"):
                self._buffers[key[len(prefix) :]] = torch.empty_like(value, device=self._device)
        super()._load_from_state_dict(state, prefix, *rest)


@lru_cache(maxsize=4096)
def _name_of(key: str) -> str:
    return unquote(key[1:].replace("/", "."))


def check_savable(module: nn.Module) -> None:
    """Refuse a module with an attribute that has changed, and that its `state_dict` lacks."""
    for part in module.modules():
        if not isinstance(part, Stateful):
            continue
        if type(part).get_extra_state is not nn.Module.get_extra_state:
            continue
        late = set() if part.built_in else loose.registered(part, Stateful) - set(part._fillable)
        if late:
            raise ValueError(
                f"{type(part).__name__}{min(late)}: it was added after the constructor, so a new "
                "instance could not load it. Make it in the constructor; if its size is not known "
                "there, use a lazy module such as nn.LazyLinear, or register_resizable"
            )
        shared = loose.shared(attributes := part._loose())
        for name in attributes:
            try:
                part._pack(name, shared)
            except NotPlainError as error:
                if part._changed(name):
                    raise ValueError(
                        f"{type(part).__name__}.{name}: it holds {error}, which "
                        "cannot be saved, so what it has learned would be lost. Keep the state "
                        "in submodules or plain data, or write get_extra_state and "
                        f"set_extra_state. If it is no state, give the class unsaved = ({name!r},)"
                    ) from None


def _then_fingerprint(constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(self: Stateful, *arguments: Any, **options: Any) -> None:
        modules = (each for each in (*arguments, *options.values()) if isinstance(each, nn.Module))
        given = [
            (p, _made(p)) for each in modules for p in each.modules() if isinstance(p, Stateful)
        ]
        constructor(self, *arguments, **options)
        self._review_parts()
        self._initial = {
            name: None if isinstance(value, Tensor) else self._fingerprint(value)
            for name, value in self._loose().items()
        }
        self._fillable = sorted(_made(self))
        # It may complete a part that it was given, as a reduction starts its learner.
        for part, before in given:
            part._fillable = sorted({*part._fillable, *_made(part) - before})

    return construct


def _made(part: Stateful) -> set[str]:
    """What loading fills in place, and so needs a new instance of a user's class to have."""
    made = set() if part.built_in else loose.registered(part, Stateful)
    shared = loose.shared(attributes := part._loose())
    for name in attributes.keys() - shared:
        value = attributes[name]
        made |= {name} if loose.accessors(value) else loose.factories(value, name)
    return made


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
