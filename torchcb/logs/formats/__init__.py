"""The forms that a log comes in. Each reader gives the arguments of `Log`."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchcb.data import as_columns, find, read_file
from torchcb.data.encoding import coded
from torchcb.data.reading import existing
from torchcb.data.rows import refuse_totals
from torchcb.data.text import UTF8
from torchcb.logs.formats import candidates, dsjson, ledger, tables, wabbit
from torchcb.logs.formats.lines import Lines
from torchcb.logs.formats.tables import Roles, Source

#: Vowpal Wabbit's. With "vw" the file shows whether an event has one line or one for each action.
FORMATS = ("vw", "vw-adf", "dsjson")


def format_of(path: str | PathLike[str], given: str | None = None) -> str | None:
    """One of `FORMATS`, "ledger" for a ledger's log of raw rows, or None for a table."""
    if given is not None and given not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {given!r}")
    suffix = (path := existing(path)).name.lower().removesuffix(".gz").rpartition(".")[2]
    return given or (suffix if suffix in FORMATS else "ledger" if ledger.is_raw(path) else None)


def read_log(
    path: str | PathLike[str], encoding: str, format: str | None, options: dict[str, Any]
) -> Source:
    format = format_of(path := existing(path), format)
    if format == "ledger":
        return read_table(ledger.read_columns(Lines(path, UTF8), options.get("schema")), options)
    if format:
        return _read_wabbit(path, encoding, format, options)
    roles, group = Roles.taken_from(options), options.pop("group", None)

    def choose(names: list[str]) -> list[str]:
        nonlocal roles
        roles = candidates.roles_among(roles, names, group) if group else roles.among(names)
        return list(
            dict.fromkeys(
                [*roles.used(names), *filter(None, [group and find(group, names, "group")])]
            )
        )

    target = None if group else roles.target
    codes = [
        name
        for name in (roles.action, target, roles.cluster, roles.slate, group)
        if isinstance(name, str)
    ]
    table = read_file(path, choose, [*codes, *coded(options)], encoding)
    return _read_columns(table, roles, group, options)


def read_table(table: Any, options: dict[str, Any]) -> Source:
    columns = as_columns(table, "table")
    roles, group, names = Roles.taken_from(options), options.pop("group", None), list(columns)
    if ledger.has_requests(columns):
        _refuse_options("a ledger's log", {"group": group, "actions": options.get("actions")})
        return ledger.read(columns, roles, options)
    roles = candidates.roles_among(roles, names, group) if group else roles.among(names)
    refuse_totals("table", (columns[name] for name in roles.used(names)))
    return _read_columns(columns, roles, group, options)


def _read_columns(
    table: dict[str, np.ndarray], roles: Roles, group: str | None, options: dict[str, Any]
) -> Source:
    if not group:
        return tables.read(table, roles, options)
    _refuse_options(
        "a table of candidates",
        {name: options.get(name) for name in ("actions", "interval")}
        | {role: getattr(roles, role) for role in ("action_features", "position", "slate")},
    )
    return candidates.read(table, find(group, table, "group"), roles, options)


def _read_wabbit(path: Path, encoding: str, format: str, options: dict[str, Any]) -> Source:
    own = {role: options.pop(role, role) for role in ("action", "reward", "propensity")}
    own = {role: name for role, name in own.items() if name != role}
    own |= {
        name: options.pop(name, None)
        for name in (
            "group",
            "probs",
            "mask",
            "pdrop",
            "action_features",
            "position",
            "slate",
            "interval",
        )
    }
    own |= {
        name: options[name] for name in ("target", "model") if isinstance(options.get(name), str)
    }
    actions = options.pop("actions", None)
    _refuse_options("Vowpal Wabbit's log", own | {"actions": None if format == "vw" else actions})
    lines = Lines(path, encoding)
    if format == "dsjson":
        parts = dsjson.read(lines)
    else:
        parts = wabbit.read(lines, actions, multiline=format == "vw-adf")
    parts["features"] = parts["features"].chosen(
        options.pop("features", None), options.pop("drop", ())
    )
    return Source(parts | {name: value for name, value in options.items() if value is not None}, {})


def _refuse_options(kind: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}: expected none for {kind}, got {value!r:.60}")
