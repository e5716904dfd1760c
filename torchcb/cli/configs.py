"""Config files, as the arguments that they stand for."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from torchcb.cli.components import class_name


def with_configs_read(arguments: list[str], lists: Collection[str]) -> list[str]:
    """The arguments, with each `--config FILE` replaced by what the file says.

    A file may give one value alone for each of the options in `lists`.
    """
    read: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, _, value = argument.partition("=")
        if name != "--config":
            read.append(argument)
        else:
            read += _read(value or next(rest, ""), lists)
    return read


def _read(source: str, lists: Collection[str]) -> Iterator[str]:
    path = Path(source).expanduser()
    try:
        text = source if source.startswith("{") else path.read_text("utf-8-sig")  # or inline
        options = get_loader("yaml")(text)
        yaml.compose(text.expandtabs(), _KeysOnce)  # this loader, unlike that one, takes no tabs
    except OSError as error:
        raise ValueError(f"--config: {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        is_tab = f"{text}\n".split("\n")[line].lstrip(" ").startswith("\t")
        problem = "expected spaces to indent with, got a tab" if is_tab else error.problem
        raise ValueError(f"--config: {path}: {problem} in line {line + 1}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"--config: {path}: {error}") from None
    if not isinstance(options, dict):
        raise ValueError(
            f"--config: {path}: expected lines of `option: value`, got {options!r:.60}"
        )
    if any(str(name).endswith(".spec") for name in options):  # a setting, but never an option
        raise ValueError(
            f"{path} is from a run made in Python, which the command cannot rebuild; to resume "
            "it, build the agent and the environment as before, and call torchcb.train as before "
            f"with out={str(path.parent)!r}, resume=True"
        )
    for name, value in options.items():
        alone = name in lists and not isinstance(value, list | None)
        options[name] = [value] if alone else class_name(name, value)
    # Given `oracle: MLP` beside `oracle.lr: 0.1`, jsonargparse would forget the class.
    dotted = {name: options.pop(name) for name in list(options) if "." in str(name)}
    yield f"--config={json.dumps(options)}"
    for name, value in dotted.items():
        yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


class _KeysOnce(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last value without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"expected each key once, got {name} again in line {line}")
            seen.add(name)
        return node
