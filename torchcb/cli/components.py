"""Agents, oracles and environments as command-line options: named by class, built by signature."""

import inspect
import pkgutil
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from torchcb import catalogue
from torchcb.core import seeded

#: The command passes these itself, to each class that takes them.
SUPPLIED = {"spec", "seed", "oracle"}


def add_component(parser: ArgumentParser, name: str, kind: type, default: type | None) -> None:
    """Add --NAME for a subclass of `kind`, and --NAME.OPTION for each of its arguments."""
    choices = ", ".join(catalogue.names(kind))
    parser.add_subclass_arguments(
        kind,
        name,
        skip=SUPPLIED,
        instantiate=False,
        default=default and {"class_path": f"{default.__module__}.{default.__name__}"},
        metavar="NAME",
        help=f"{choices}, or your own as my_module.MyClass",
    )


def class_of(choice: Namespace) -> Any:
    return pkgutil.resolve_name(choice.class_path)


def takes(choice: Namespace, argument: str) -> bool:
    return argument in inspect.signature(class_of(choice)).parameters


def build(choice: Namespace, seed: int, **supplied: Any) -> Any:
    """An instance of the chosen class, built in a seeded fork of the global generator."""
    given = {
        name: value for name, value in (supplied | {"seed": seed}).items() if takes(choice, name)
    }
    options = choice.get("init_args", Namespace()).as_dict() | choice.get("dict_kwargs", {})
    with seeded(seed, "build", choice.class_path):
        return class_of(choice)(**given, **options)
