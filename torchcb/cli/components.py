"""Agents, oracles and environments as command-line options: named by class, built by signature."""

import pkgutil
from argparse import SUPPRESS, Action
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import FunctionType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter, Namespace, get_loader

from torchcb import oracles
from torchcb.agents import SquareCB
from torchcb.cli.options import check_known
from torchcb.storage import catalogue
from torchcb.training.building import build

DEFAULTS: dict[str, type] = {"agent": SquareCB, "oracle": oracles.default}
#: The command passes these itself, to each class that takes them.
SUPPLIED: set[Any] = {"spec", "seed", "oracle"}
WORDS: dict[Any, str] = {
    int: "a whole number, in digits",
    float: "a number",
    bool: "true or false",
    str: "text (in YAML, put it in quotes)",
    tuple: 'a list, as in "[64, 64]"',
}


class PlainHelp(DefaultHelpFormatter):
    """Each option's help and its default, without the types and subclasses that would bury it."""

    def _expand_help(self, action: Action) -> str:
        shown = type(action.default) in (int, float, str) and action.nargs != 0
        default = f" (default: {action.default})" if shown and action.default != SUPPRESS else ""
        return f"{action.help or ''}{default}"


def add_component(parser: ArgumentParser, name: str, kind: type, default: type | None) -> None:
    """Add --NAME for a subclass of `kind`, and --NAME.OPTION for each of its arguments."""
    parser.add_subclass_arguments(
        kind,
        name,
        skip=SUPPLIED,
        instantiate=False,
        as_group=False,
        default=default and {"class_path": f"{default.__module__}.{default.__name__}"},
        metavar="NAME",
        help=_in_words(kind) + (f" (default: {default.__name__})" if default else ""),
    )


def class_name(role: str, name: Any) -> Any:
    """The name as jsonargparse knows it."""
    if role == "oracle":
        _mark_factory(name.get("class_path") if isinstance(name, dict) else name)
    return oracles.default.__name__ if (role, name) == ("oracle", "default") else name


def _mark_factory(name: Any) -> None:
    """jsonargparse takes a function for a class only if it is annotated to return one."""
    with suppress(ImportError, AttributeError, TypeError, ValueError):  # the parser reports these
        if "." in str(name) and isinstance(factory := pkgutil.resolve_name(name), FunctionType):
            factory.__annotations__.setdefault("return", oracles.Oracle)


def maker_of(choice: Namespace | dict) -> partial:
    """The chosen class, with the chosen options. An option that is itself a class is built."""
    choice = choice.as_dict() if isinstance(choice, Namespace) else choice
    options = choice.get("init_args", {}) | choice.get("dict_kwargs", {})
    for name, value in options.items():
        if isinstance(value, dict) and "class_path" in value:
            # With a fixed seed, or a sweep would take each random start for a new agent.
            options[name] = build(maker_of(value), seed=0)
    return partial(pkgutil.resolve_name(choice["class_path"]), **options)


def find_class(name: str, value: str) -> Any:
    """The class or function that an option's value names, if there is one."""
    if value.endswith(".py"):
        example = f"{Path(value).stem}.My{name.rpartition('.')[2].title()}"
        raise ValueError(f"{name}: expected a class, as in {example}, got the file {value}")
    if "." not in value:
        return catalogue.built_in(value)
    try:
        return _read_as(type, value) or _read_as(Callable, value)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{name}: {value}: {error}") from error


def parse_or_explain(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    """The parser decides what is valid. If it refuses, name the option at fault, or the cause."""
    try:
        return parser.parse_args(arguments)
    except ArgumentError as error:
        chosen = dict(DEFAULTS)
        for argument, after in pairwise([*arguments, "nothing"]):
            name, equals, value = argument.partition("=")
            if name.startswith("--"):
                _check(name[2:].removesuffix(".help"), value if equals else after, parser, chosen)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(cause) from error


def _check(name: str, value: Any, parser: ArgumentParser, chosen: dict[str, Any]) -> None:
    """Refuse an unknown option or a value of the wrong type. Note a class in `chosen`."""
    kinds = _kinds(hint := _type_of(name, parser, chosen))
    if kinds and str(value).endswith((".yaml", ".yml")):
        value = get_loader("yaml")(Path(value).read_text("utf-8"))
    elif (kinds or name == "config") and isinstance(value, str) and value.startswith("{"):
        value = get_loader("yaml")(value)
    if isinstance(value, dict) and (name == "config" or kinds):
        if "class_path" in value and value.keys() - {"class_path", "init_args", "dict_kwargs"}:
            raise ValueError(f"{name}: expected its options under init_args")
        for key in sorted(value.keys() - {"dict_kwargs"}):
            inner = name if key in ("class_path", "init_args") else f"{name}.{key}"
            _check(inner.removeprefix("config."), value[key], parser, chosen)
    elif kinds and _makes(cls := find_class(name, str(value)), kinds):
        chosen[name] = cls
    elif _in_words(hint) and value not in (None, "null") and _read_as(hint, value) is None:
        raise ValueError(f"{name}: expected {_in_words(hint)}, got {value}")


def _makes(maker: Any, kinds: Any) -> bool:
    """Whether it is a class of these kinds, or a factory that the parser will take for one."""
    if isinstance(maker, FunctionType):
        return "return" in maker.__annotations__
    return isinstance(maker, type) and issubclass(maker, kinds)


def _type_of(name: str, parser: ArgumentParser, chosen: dict[str, Any]) -> Any:
    owner, _, option = name.replace(".init_args", "").replace("-", "_").rpartition(".")
    if cls := chosen.get(owner):
        parser = ArgumentParser()
        add = parser.add_class_arguments if isinstance(cls, type) else parser.add_function_arguments
        add(cls, skip=SUPPLIED)
    elif owner:
        if _kinds(_type_of(owner, parser, chosen)):
            raise ValueError(f"{owner}: expected --{owner} NAME before --{name}")
        return Any  # a key of a mapping
    actions = {action.dest: action for action in parser._actions}
    check_known(name, option, actions, f"--{owner}.help {cls.__name__}" if cls else "--help")
    hint: Any = getattr(actions[option], "_typehint", Any)  # jsonargparse moves `type` here
    return hint | list[hint] if actions[option].nargs in ("*", "+") else hint


def _read_as(hint: Any, value: Any) -> Any:
    """The value as jsonargparse reads it for that type, or None if it refuses."""
    (parser := ArgumentParser(exit_on_error=False)).add_argument("--value", type=hint)
    with suppress(ArgumentError):
        return parser.parse_object({"value": value}).value


def _kinds(hint: Any) -> tuple[type, ...]:
    """The library's own bases in an annotation, for which a subclass can be named."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return tuple(m for m in members if isinstance(m, type) and m.__module__.startswith("torchcb"))


def _in_words(hint: Any) -> str:
    if (origin := get_origin(hint)) in (Union, UnionType):
        return " or ".join(filter(None, map(_in_words, get_args(hint))))
    if origin is Literal:
        return " or ".join(map(str, get_args(hint)))
    if _kinds(hint):
        return f"{', '.join(catalogue.names(hint))}, or your own as my_module.MyClass"
    return WORDS.get(origin or hint, str(hint) if origin in (list, dict) else "")
