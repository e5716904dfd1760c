"""Describe an object by its class and constructor arguments, as plain data, and rebuild it.

As in scikit-learn, an object keeps each constructor argument in an attribute of the same name.
A recipe names built-in classes only. A user's own module or function is left as a gap, with a
label, for the user to fill.
"""

import inspect
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcb.core import Spec
from torchcb.core.files import digest
from torchcb.storage.catalogue import built_in

#: Fills a gap, given the argument's name and the gap.
Filler = Callable[[str, dict[str, Any]], Any]


def describe(value: Any) -> Any:
    """A recipe: nested dicts and tuples of Python's own scalars, and tensors."""
    if value is None or type(value) in (bool, str) or isinstance(value, Tensor):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, tuple | list):
        return tuple(map(describe, value))
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, dict):
        return {"class": "dict", "settings": {str(k): describe(v) for k, v in value.items()}}
    cls = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    ours = cls.__module__.startswith("torchcb.") and cls in (Spec, built_in(cls.__name__))
    if ours and cls is not value:
        return {"class": cls.__name__, "settings": _settings(value)}
    module = isinstance(value, nn.Module)
    return {"own": cls.__name__, "module": module, "settings": _settings(value) if module else {}}


def build(recipe: Any, fill: Filler, name: str = "agent") -> Any:
    """The object that `recipe` describes, as its constructor leaves it."""
    if isinstance(recipe, tuple):
        return tuple(build(part, fill, name) for part in recipe)
    if not isinstance(recipe, dict):
        return recipe
    if "own" in recipe:
        return fill(name, recipe)
    cls = {"Spec": Spec, "dict": dict}.get(recipe["class"]) or built_in(recipe["class"])
    if cls is None:
        raise ValueError(f"{name}: this version of torchcb has no class {recipe['class']!r}")
    return cls(**{key: build(part, fill, key) for key, part in recipe["settings"].items()})


def flatten(recipe: Any, name: str) -> dict[str, Any]:
    """The recipe as {"agent.oracle.lr": 0.001, ...}, with scalars and text for values."""
    if isinstance(recipe, tuple) and any(isinstance(part, dict | Tensor) for part in recipe):
        flat, parts = {}, dict(enumerate(recipe))
    elif isinstance(recipe, dict):
        flat, parts = {name: recipe.get("class") or recipe["own"]}, recipe["settings"]
    elif isinstance(recipe, Tensor):
        return {name: f"tensor of shape {tuple(recipe.shape)}, {digest(recipe)}"}
    else:
        return {name: recipe if isinstance(recipe, str | int | float) else str(recipe)}
    for key, part in parts.items():
        flat |= flatten(part, f"{name}.{key}")
    return flat


def _settings(value: Any) -> dict[str, Any]:
    names = inspect.signature(type(value).__init__).parameters
    kept = {name: getattr(value, name) for name in names if hasattr(value, name)}
    # A layer's `bias=True` is kept as its weights, which are state and no setting.
    state = (nn.Parameter, type(value.__init__))
    return {name: describe(part) for name, part in kept.items() if not isinstance(part, state)}
