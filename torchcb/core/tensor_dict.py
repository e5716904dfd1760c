"""Several tensors that stand for one part of a context."""

from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from typing import Any

import torch
from torch import Tensor

from torchcb.core.checks import as_tensor, check_finite

#: The parts of a context that may be one.
STRUCTURED = ("x", "action_features")
MAX_TENSORS = 256
_ODD = 0x2545F4914F6CDD1D


class TensorDict:
    """Named tensors with the same leading axes, which are sliced and moved as one tensor is.

    A name gives one of them, and any other index gives those rows of them all.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)

    @classmethod
    def of(cls, role: str, given: Any, device: torch.device | str) -> "TensorDict":
        """A checked copy of a mapping of tensors or arrays, in the order of its names."""
        names = [*given.keys()]
        if not (0 < len(names) <= MAX_TENSORS and all(isinstance(n, str) and n for n in names)):
            expected = f"1 to {MAX_TENSORS} tensors, each named by a text"
            raise ValueError(f"{role}: expected {expected}, got {names!r:.60}")
        parts = cls({n: as_tensor(f"{role}.{n}", given[n], device, True) for n in sorted(names)})
        if not parts.shape:
            raise ValueError(f"{role}: expected tensors with one first axis, got {parts}")
        return parts

    @property
    def shape(self) -> torch.Size:
        """The leading axes that they all have."""
        axes = []
        for sizes in zip(*(part.shape for part in self.values()), strict=False):
            if len(set(sizes)) > 1:
                break
            axes.append(sizes[0])
        return torch.Size(axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def keys(self) -> KeysView[str]:
        return self.tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self.tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self.tensors.items()

    def map(self, function: Callable[[Tensor], Tensor]) -> "TensorDict":
        return TensorDict({name: function(part) for name, part in self.items()})

    def to(self, device: torch.device | str) -> "TensorDict":
        return self.map(lambda part: part.to(device))

    def hashes(self, axes: int) -> Tensor:
        """(..., 2) floats that tell apart the entries under the first `axes`, however padded."""
        total = torch.zeros((), dtype=torch.int64, device=next(iter(self.values())).device)
        for _, part in sorted(self.items()):
            bits = (part.float() + 0.0).view(torch.int32) if part.is_floating_point() else part
            bits = bits.long()
            while bits.ndim > axes:
                places = torch.arange(1, bits.shape[-1] + 1, device=bits.device)
                bits = (_mixed(bits) * (_mixed(places) | 1)).sum(-1)
            total = _mixed(total + bits)
        return (torch.stack([total >> 40, total >> 16], -1) & 2**24 - 1).float()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return self.tensors[index] if isinstance(index, str) else self.map(lambda part: part[index])

    def __repr__(self) -> str:
        return f"TensorDict({ {name: tuple(part.shape) for name, part in self.items()} })"


def is_structured(value: Any) -> bool:
    return isinstance(value, Mapping | TensorDict)


def as_tensor_dict(features: Any, role: str = "features") -> TensorDict | None:
    """A data set's dict of torch tensors, checked. None for anything else, or for plain columns."""
    parts = [*features.values()] if is_structured(features) else []
    if not all(isinstance(part, Tensor) for part in parts):
        return None
    if not (isinstance(features, TensorDict) or any(part.ndim > 1 for part in parts)):
        return None
    tensors = TensorDict.of(role, features, "cpu")
    for name, part in tensors.items():
        check_finite(f"{role}.{name}", part)
    return tensors


def numbers_in(part: Any, axes: int) -> int:
    """How many numbers a tensor, a `TensorDict` or None has under each entry of its first axes."""
    tensors = part.values() if is_structured(part) else [] if part is None else [part]
    return sum(tensor.shape[axes:].numel() for tensor in tensors)


def identities(features: Any) -> Any:
    """(B, K, ...) action features as one tensor. Of a dict, hashes of any integers, or of all."""
    if not isinstance(features, TensorDict):
        return features
    ids = {name: part for name, part in features.items() if not part.is_floating_point()}
    return (TensorDict(ids) if ids else features).hashes(2).double()


def hashed(part: Any, axes: int) -> Any:
    """A tensor as it is, or a dict's `hashes`."""
    return part.hashes(axes) if isinstance(part, TensorDict) else part


def flattened(parts: Mapping[str, Any]) -> dict[str, Any]:
    """With "x.ids" and so on in place of each `TensorDict`."""
    flat = {}
    for name, part in parts.items():
        if isinstance(part, TensorDict):
            flat.update({f"{name}.{key}": tensor for key, tensor in part.items()})
        else:
            flat[name] = part
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flattened`."""
    parts: dict[str, Any] = {}
    for name, part in flat.items():
        role, dot, key = name.partition(".")
        if dot:
            parts.setdefault(role, TensorDict({})).tensors[key] = part
        else:
            parts[name] = part
    return parts


def _mixed(keys: Tensor) -> Tensor:
    """It keeps 0 as it is."""
    keys = keys * _ODD
    return (keys ^ keys >> 32) * _ODD
