"""A digest of settings, data and code, which changes whenever a run's result could."""

import dis
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

TORCHCB = Path(__file__).parents[2]
LIBRARIES = (
    str(TORCHCB),
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)
#: What Python keeps on a class for its own purposes. It may change between equal classes.
BOOKKEEPING = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}


class Fingerprint:
    """Walks a value, and all of the user's own code and globals that it refers to.

    Attributes:
        digest: Is the same in every process for the same value.
        modules: The user's own modules that were met, by name.
    """

    def __init__(self, value: Any) -> None:
        self.modules: dict[str, ModuleType] = {}
        self._hash = hashlib.sha256()
        self._open: dict[int, int] = {}
        self._met: dict[str, list[Any]] = {}
        self._add(value)
        self.digest = self._hash.hexdigest()[:32]

    def _add(self, value: Any) -> None:
        if isinstance(value, bytes):
            self._hash.update(b"bytes %d:" % len(value) + value)
        elif value is None or type(value) in (bool, int, float, complex, str):
            self._hash.update(f"{value!a},".encode())
        elif id(value) in self._open:
            self._add(f"cycle {self._open[id(value)]}")
        else:
            self._open[id(value)] = len(self._open)
            for part in (type(value).__name__, *self._parts(value), "end"):
                self._add(part)
            del self._open[id(value)]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            flat = value.detach().to_dense().cpu().flatten().contiguous()
            yield from (str(value.dtype), tuple(value.shape), value.requires_grad)
            yield flat.view(torch.uint8).numpy()
        elif isinstance(value, np.ndarray):
            yield from (value.dtype.str, value.shape)
            yield value.tolist() if value.dtype.hasobject else value.tobytes()
        elif type(value) in (list, tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif type(value) in (dict, OrderedDict):
            yield from value.items()
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from filter(None, (value.fget, value.fset))
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, type | FunctionType | ModuleType):
            yield from self._code(value)
        else:
            yield getattr(value, "__wrapped__", None)
            reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
            try:
                reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            except Exception:  # locks and the like, which no worker gets a copy of
                return
            yield [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _code(self, value: Any) -> Iterator[Any]:
        """A library's code by its name and file, and the user's by what it does as well."""
        title = getattr(value, "__qualname__", value.__name__)
        namesakes = self._met.setdefault(title, [])
        if new := value not in namesakes:
            namesakes.append(value)
        yield title + "'" * namesakes.index(value)  # all lambdas have one name
        if not new:
            return
        module = _home(value)
        name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
        # A script is left out, or adding a seed to it would rerun everything.
        if name != "__main__":
            yield name
            if file and file.endswith(".py") and not Path(file).is_relative_to(TORCHCB):
                yield Path(file).read_bytes()
        if isinstance(value, FunctionType):
            yield _closure(value)  # a library's decorator keeps the user's function here
        if module is not None and name != "__main__":
            if not is_own(module):
                return
            self.modules[name] = module
        if isinstance(value, FunctionType):
            used = {
                k: value.__globals__[k] for k in _names(value.__code__) if k in value.__globals__
            }
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, used)
            yield from vars(value).items()
            yield from _imported(value)
        elif isinstance(value, type):
            yield from (
                value.__bases__,
                {k: v for k, v in vars(value).items() if k not in BOOKKEEPING},
            )
        else:
            yield {k: v for k, v in vars(value).items() if not k.startswith("__")}


def is_own(module: ModuleType) -> bool:
    """Whether it is the user's, and not torchcb or an installed library."""
    # A folder without an __init__.py has a path, but no file.
    place = getattr(module, "__file__", None) or next(iter(vars(module).get("__path__", ())), None)
    return place is not None and not any(map(Path(place).is_relative_to, LIBRARIES))


def named_files(options: Mapping[Any, Any]) -> dict[Any, Any]:
    """A digest of each file that an option names, alone or in a list or a dict."""
    digests: dict[Any, Any] = {}
    for name, value in options.items():
        if isinstance(value, str | Path):
            with suppress(OSError, ValueError), Path(value).expanduser().open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").digest()
        elif isinstance(value, list | tuple | dict):
            inner = value if isinstance(value, dict) else dict(enumerate(value))
            if found := named_files(inner):
                digests[name] = found
    return digests


def _home(value: type | FunctionType | ModuleType) -> ModuleType | None:
    """The module that defines it. `functools.wraps` gives a function another's `__module__`."""
    if isinstance(value, FunctionType):
        return sys.modules.get(value.__globals__.get("__name__", ""))
    return value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)


def _bodies(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions within it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _bodies(inner)


def _names(code: CodeType) -> Iterator[str]:
    return (name for body in _bodies(code) for name in body.co_names)


def _imported(function: FunctionType) -> Iterator[ModuleType]:
    """The user's own modules that a function imports when it is called."""
    for name in _import_names(function):
        # A name may be no module, and a broken module is for the run to report.
        with suppress(Exception):
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and is_own(importlib.util.module_from_spec(spec)):
                yield importlib.import_module(name)


def _import_names(function: FunctionType) -> Iterator[str]:
    """What may name a module in its import statements, or in its calls of `import_module`."""
    for body in _bodies(function.__code__):
        steps = [step for step in dis.get_instructions(body) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield (name := "." * level.argval + step.argval)
                if members.argval is None:  # `import a.b` binds a
                    yield name.partition(".")[0]
                parent = name if name.endswith(".") else f"{name}."
                yield from (parent + member for member in members.argval or ())
        if {"import_module", "__import__"} & set(body.co_names):
            texts = (*body.co_consts, *_closure(function), *(function.__defaults__ or ()))
            yield from (text for text in texts if isinstance(text, str))


def _closure(function: FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            contents.append(cell.cell_contents)
    return contents
