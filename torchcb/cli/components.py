"""Agents, oracles and environments as command-line options: named by class, built by signature."""

import pkgutil
import re
from argparse import SUPPRESS, Action
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace

from torchcb import catalogue, oracles
from torchcb.training.building import build

ROLES = ("env", "agent", "oracle")
#: The command passes these itself, to each class that takes them.
SUPPLIED = {"spec", "seed", "oracle"}
TYPES = {
    "int": "a whole number, in digits",
    "float": "a number",
    "bool": "true or false",
    "str": "text (in YAML, put it in quotes)",
}


def _expected_class(match: re.Match[str]) -> str:
    kind = catalogue.built_in(match["kind"])
    names = f"{', '.join(catalogue.names(kind))}, or " if isinstance(kind, type) else ""
    return f"expected {names}your own as my_module.MyClass, got {match['value']}"


def _expected_type(match: re.Match[str]) -> str:
    name = re.sub(r"Optional\[(.*)\]", r"\1", match["type"])
    if name.startswith(("tuple[", "list[", "Sequence[")):
        return 'expected a list, as in "[64, 64]", got '
    words = re.sub(r"(, )?Callable\[.*\]|\b(Union|Literal)\[|[]']", "", name).split(", ")
    return f"expected {' or '.join(TYPES.get(word, word) for word in words)}, got "


#: What jsonargparse says about its own workings, and what to say instead. The order matters.
JARGON: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"- Expected a path but .*? invalid - | Source: (command line|config string).*": "",
    r'Parser key "(.*?)"( element \d+)?:': r"\1:",
    r"^config: (?=\w+: |Option)": "",
    r"Problem with given class_path '(.*?)':": r"\1:",
    r"\btorchcb\.(\w+\.)*": "",
    r"'str' object does not support item assignment": "expected a list, as in [a, b].",
    r"Failed to parse as JSON: .*? Failed to parse as YAML: |in \"<unicode string>\", ": "",
    r"while scanning for the next token found character that cannot start any token": (
        "expected spaces to indent with, got a tab or another stray character at"
    ),
    r"Expected type: Optional\S+ (Got value: \S+) .*?(Expected a dot .*? of [A-Z]\w+).*": r"\2. \1",
    r"Expected type: Optional\[\w+\](\. Got value: .*?)? Subtype errors: - [A-Z]\w+: ": "",
    r" Subtype errors: .*": "",
    r"Expected a dot import path or the name of a known subclass of (?P<kind>\w+)\. "
    r"Got value: (?P<value>\S*).*": _expected_class,
    r" Known subclasses: .*": "",
    r"Expected type: (?P<type>.*?)\. Got value: ": _expected_type,
    r"\w+: Option 'class_path' is not accepted": "expected its options under init_args",
    r"Environment: Option '(\w+)' is not accepted": r"expected --env NAME before --env.\1",
    r"^(\w+): (\w+): (Option '\w+' is not accepted)$": r"\1: \2: \3; --\1.help \2 lists them",
    r"(/--\w+:\w+)+": "",
}


def plain(error: Exception) -> ValueError:
    """A parser's error in the user's terms."""
    message = " ".join(str(error).split())
    for pattern, replacement in JARGON.items():
        message = re.sub(pattern, replacement, message)
    return ValueError(message)


class PlainHelp(DefaultHelpFormatter):
    """Each option's help and its default, without the types and subclasses that would bury it."""

    def _expand_help(self, action: Action) -> str:
        shown = type(action.default) in (int, float, str) and action.nargs != 0
        default = f" (default: {action.default})" if shown and action.default != SUPPRESS else ""
        return f"{action.help or ''}{default}"


def add_component(parser: ArgumentParser, name: str, kind: type, default: type | None) -> None:
    """Add --NAME for a subclass of `kind`, and --NAME.OPTION for each of its arguments."""
    choices = ", ".join(catalogue.names(kind))
    parser.add_subclass_arguments(
        kind,
        name,
        skip=SUPPLIED,
        instantiate=False,
        as_group=False,
        default=default and {"class_path": f"{default.__module__}.{default.__name__}"},
        metavar="NAME",
        help=f"{choices}, or your own as my_module.MyClass"
        + (f" (default: {default.__name__})" if default else ""),
    )


def class_name(role: str, name: Any) -> Any:
    """The name as jsonargparse knows it. It would read a Python file as YAML."""
    if role in ROLES and str(name).endswith(".py"):
        example = f"{Path(name).stem}.My{role.title()}"
        raise ValueError(f"{role}: expected a class, as in {example}, got the file {name}")
    return oracles.default.__name__ if (role, name) == ("oracle", "default") else name


def maker_of(choice: Namespace | dict) -> partial:
    """The chosen class, with the chosen options. An option that is itself a class is built."""
    choice = choice.as_dict() if isinstance(choice, Namespace) else choice
    options = choice.get("init_args", {}) | choice.get("dict_kwargs", {})
    for name, value in options.items():
        if isinstance(value, dict) and "class_path" in value:
            # With a fixed seed, or a sweep would take each random start for a new agent.
            options[name] = build(maker_of(value), seed=0)
    return partial(pkgutil.resolve_name(choice["class_path"]), **options)
