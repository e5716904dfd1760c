"""The built-in classes, by name. Commands and saved files refer to them this way."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

PACKAGES: tuple[str, ...] = (
    "torchcb.agents",
    "torchcb.oracles",
    "torchcb.reduction",
    "torchcb.envs",
)
PACKAGES += ("torchcb.bandit",)
#: No command builds these from a spec.
BASES = ("RegressionAgent", "Simulation", "Bandit")


def built_in(name: str) -> Callable[..., Any] | None:
    """The public class of that name, importing no more packages than it takes to find it."""
    for package in map(import_module, PACKAGES):
        if name in package.__all__ and isinstance(found := getattr(package, name), type):
            return found
    return None


def names(kind: type) -> list[str]:
    """The public subclasses of `kind`, apart from the bases that others are built on."""
    public = {name: getattr(p, name) for p in map(import_module, PACKAGES) for name in p.__all__}
    classes = {value for value in public.values() if isinstance(value, type)} - {kind}
    return sorted(
        cls.__name__ for cls in classes if issubclass(cls, kind) and cls.__name__ not in BASES
    )
