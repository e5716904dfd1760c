"""Agents, oracles and environments as command-line options: named by class, built by signature."""

import pkgutil
from functools import partial

from jsonargparse import ArgumentParser, Namespace

from torchcb import catalogue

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


def maker_of(choice: Namespace) -> partial:
    """The chosen class, with the chosen options."""
    options = choice.get("init_args", Namespace()).as_dict() | choice.get("dict_kwargs", {})
    return partial(pkgutil.resolve_name(choice.class_path), **options)
