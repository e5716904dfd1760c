"""Vowpal Wabbit's features as the columns of a raw row.

A namespace's bare features are a list under its name. A feature with a value is the column
"namespace.feature", or just "feature" in the default namespace.
"""

import re
from typing import Any

from torchcb.core.inputs import LARGEST
from torchcb.core.requests import NAME_KEYS

#: The column of the default namespace's bare features.
DEFAULT = "features"
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
#: A value that starts so is a number, or a mistake.
NUMBER_LIKE = re.compile(r"[-+]?(\.?\d|(nan|inf|infinity)$)", re.ASCII | re.IGNORECASE)


def read_number(text: str, role: str) -> float:
    if not NUMBER.fullmatch(text) or abs(number := float(text)) > LARGEST:
        raise ValueError(f"expected a finite number as {role}, got {text!r:.40}")
    return number


def from_text(line: str) -> dict[str, Any]:
    """The features of a line, which follow its first bar."""
    bare: dict[str, list[str]] = {}
    valued: dict[str, Any] = {}
    for part in line.replace("\t", " ").split("|")[1:]:
        head, *words = part.split(" ")
        space, scaled, scale_text = head.partition(":")
        if scaled and not space:
            raise ValueError(f"expected a namespace's name or a space after '|', got {head!r:.40}")
        scale = read_number(scale_text, f"the scale of {space!r:.40}") if scaled else 1
        unnamed = 0
        for word in filter(None, words):
            if ":" not in word and scale == 1:
                bare.setdefault(space or DEFAULT, []).append(word)
                continue
            name, colon, value = word.partition(":")
            if not name:
                name, unnamed = str(unnamed), unnamed + 1
            column = _joined(space, name)
            if not colon or NUMBER_LIKE.match(value):
                number = read_number(value, f"the value of {name!r:.40}") if colon else 1.0
                _add(valued, column, scale * number)
            elif value:
                _add(valued, column, value)
    return bare | {"|" * (column in bare) + column: value for column, value in valued.items()}


def from_json(features: dict[str, Any]) -> dict[str, Any]:
    """The features of a JSON example. A key that starts with "_" is none, apart from `_text`."""
    columns: dict[str, Any] = {}

    def visit(space: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, entry in value.items():
                if key == "_text" or not key.startswith("_"):
                    visit(_joined(space, key), entry)
        elif isinstance(value, list):
            for place, entry in enumerate(value):
                visit(space if isinstance(entry, dict | str) else f"{space}.{place}", entry)
        elif value is not None:
            _add(columns, space, float(value) if type(value) is int else value)

    visit("", features)
    return columns


def as_action(columns: dict[str, Any]) -> dict[str, Any]:
    """An action with these features. One that is called "id" or "name" need not name it."""
    if columns.keys().isdisjoint(NAME_KEYS):
        return columns
    return {"|" * (column in NAME_KEYS) + column: value for column, value in columns.items()}


def _joined(space: str, name: str) -> str:
    return f"{space}.{name}" if space else name


def _add(columns: dict[str, Any], column: str, value: Any) -> None:
    """A number that is repeated adds up, and any other value makes a list."""
    if (old := columns.get(column)) is None:
        columns[column] = value
    elif type(old) is type(value) is float:
        columns[column] += value
    elif isinstance(old, list):
        old.append(value)
    else:
        columns[column] = [old, value]
