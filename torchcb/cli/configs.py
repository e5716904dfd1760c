"""Config files, as the arguments that they stand for."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml
from jsonargparse import get_loader

from torchcb.cli.components import plain


def with_configs_read(arguments: list[str]) -> list[str]:
    """The arguments, with each `--config FILE` replaced by what the file says."""
    read: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, _, value = argument.partition("=")
        if name != "--config":
            read.append(argument)
        elif (value := value or next(rest, "")).startswith("{"):  # the options themselves
            read.append(f"--config={value}")
        else:
            read += _read(Path(value).expanduser())
    return read


def _read(path: Path) -> Iterator[str]:
    try:
        options = get_loader("yaml")(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"--config: {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"--config: {path}: {plain(error)}") from None
    if not isinstance(options, dict):
        raise ValueError(
            f"--config: {path}: expected lines of `option: value`, got {options!r:.60}"
        )
    # Given `oracle: MLP` beside `oracle.lr: 0.1`, jsonargparse would forget the class.
    dotted = {name: options.pop(name) for name in list(options) if "." in str(name)}
    yield f"--config={json.dumps(options)}"
    for name, value in dotted.items():
        yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
