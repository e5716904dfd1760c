"""Write docs/api.md from the public names' signatures and docstrings. Run it from the root."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

#: Each public module, and the page that explains it.
MODULES = {
    "torchcb": "[SquareCB and its oracles](squarecb.md)",
    "torchcb.agents": "[Choosing an agent](agents.md)",
    "torchcb.oracles": "[Oracles](squarecb.md#oracles) and [your own](writing-an-oracle.md)",
    "torchcb.functional": "[Architecture](architecture.md#the-pure-core)",
    "torchcb.envs": "[Tables](tables.md) and [your own environment](extending.md#an-environment)",
    "torchcb.reduction": "[The reduction](reduction.md) and [g, nets and designs](g.md)",
    "torchcb.logs": "[Logs](logs.md) and [late rewards](serving.md#late-rewards)",
    "torchcb.logs.estimators": "[Evaluating a policy](logs.md#evaluating-a-policy)",
    "torchcb.logs.intervals": "[Intervals](logs.md#intervals)",
    "torchcb.training": "[Training runs](training.md), [the dashboard](dashboard.md) and "
    "[sweeps](sweeps.md)",
    "torchcb.testing": "[Writing an oracle](writing-an-oracle.md#check-it)",
    "torchcb.cli": "[Training runs](training.md)",
}
#: Classes that users subclass or are handed, though no public module lists them.
UNLISTED = {
    "torchcb": {
        "agent.schema": "torchcb.data.Schema",
        "torchcb.core.Stateful": "torchcb.core.Stateful",
    },
    "torchcb.agents": {"RegressionAgent": "torchcb.agents.RegressionAgent"},
}
#: Methods for users that a class gets from an internal base.
INHERITED = {"diagnostics", "warm_start"}
#: Methods that only other parts of torchcb call.
INTERNAL = {
    "add_checked",
    "batch_end",
    "can_fail",
    "check_module",
    "columns",
    "compact",
    "descent",
    "expand",
    "observe_rows",
    "project",
    "refuse_changes",
    "reset",
    "round_size",
    "start_with",
    "tiles",
    "under",
    "updated",
}
INTRODUCTION = """\
<!-- Written by scripts/api_reference.py. To change an entry, edit its docstring and run that. -->

# API reference

Every public name, with its arguments and their defaults. `help(torchcb.SquareCB)` gives the types
and explains each argument, and `torchcb COMMAND --help` does so for the command line. What is not
listed here is internal, and may change.

A name that is shown as `torchcb.Name` is at the top level too. A class also has the methods of its
base. In shapes, B counts the rounds in a batch, K actions, d features, N parameters or policies,
and n stored rows.
"""


def members(module: str) -> dict[str, Any]:
    """Its `__all__`, or else all that it defines without an underscore."""
    found = pkgutil.resolve_name(module)
    own = [n for n, v in vars(found).items() if getattr(v, "__module__", "") == module]
    names = getattr(found, "__all__", [name for name in own if not name.startswith("_")])
    values = {name: getattr(found, name) for name in names}
    values |= {name: pkgutil.resolve_name(home) for name, home in UNLISTED.get(module, {}).items()}
    order = sorted(values, key=lambda name: ("." in name, name[0].islower(), name.lower()))
    return {name: values[name] for name in order if callable(values[name])}


PUBLIC = {module: members(module) for module in MODULES}
#: A top-level name is listed in its own package, if that has a section.
SHORTCUTS = {n for m in MODULES if m != "torchcb" for n in PUBLIC[m] if n in PUBLIC["torchcb"]}
PUBLIC["torchcb"] = {n: v for n, v in PUBLIC["torchcb"].items() if n not in SHORTCUTS}
CLASSES = {value for names in PUBLIC.values() for value in names.values() if inspect.isclass(value)}


def call(name: str, value: Any) -> str:
    """As it is called, without types."""
    if isinstance(value, property | cached_property) or "." in name:
        return name
    signature = inspect.signature(value)
    arguments = [
        argument.replace(annotation=argument.empty)
        for argument in signature.parameters.values()
        if argument.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(arguments)).replace("'", '"').replace("<factory>", "...")
    return name + re.sub(r'<(?:function |class ")(?:[\w.]+\.)?(\w+)[^>]*>', r"\1", text)


def purpose(name: str, value: Any) -> str:
    """The first paragraph of its docstring, with Markdown's signs escaped outside code."""
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):
        raise ValueError(f"{name}: expected a docstring, since it is public")
    parts = " ".join(value.__doc__.split("\n\n")[0].split()).split("`")
    parts[::2] = [re.sub(r"([*<]|(?<!\w)_)", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def methods(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties that it adds to its bases."""
    described = {
        name
        for base in cls.__mro__[1:]
        for name, value in vars(base).items()
        if value.__doc__ and (base in CLASSES or name not in {"forward", *INHERITED})
    }
    for name in dict.fromkeys([*vars(cls), *sorted(INHERITED)]):
        value = getattr(cls, name, None)
        is_method = isinstance(value, FunctionType | MethodType | property | cached_property)
        if is_method and value.__doc__ and name not in described | INTERNAL and name[0] != "_":
            yield name, value


def entry(name: str, value: Any) -> Iterator[str]:
    if name != value.__name__ and "." not in name:
        yield f"- **`{name}`** is another name for `{value.__name__}`."
        return
    bases = [base.__name__ for base in getattr(value, "__mro__", ())[1:] if base in CLASSES]
    notes = [f"Base: `{base}`." for base in bases[:1]]
    shown = f"torchcb.{name}" if name in SHORTCUTS else name
    arguments = call(name, value).removeprefix(name)
    yield f"- **`{shown}`**{arguments and f'`{arguments}`'}\\"
    yield " ".join([" ", purpose(name, value), *notes])
    for method, function in methods(value) if inspect.isclass(value) else ():
        yield f"  - `{call(method, function)}`: {purpose(method, function)}"


def reference() -> str:
    contents = " | ".join(f"[`{module}`](#{module.replace('.', '')})" for module in MODULES)
    lines = [INTRODUCTION, contents]
    for module, guide in MODULES.items():
        lines += ["", f"## `{module}`", "", f"Guide: {guide}.", ""]
        for name, value in PUBLIC[module].items():
            lines += entry(name, value)
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path("docs/api.md").write_text(reference(), "utf-8")
