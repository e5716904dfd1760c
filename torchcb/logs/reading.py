"""Find a log's parts among a table's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchcb.data import Column, find
from torchcb.data.schema import as_numbers
from torchcb.logs import fields, journal

MATRICES = ("target", "model", "probs", "mask", "action_features")


@dataclass(frozen=True)
class Roles:
    """Which columns hold what. The fields are the arguments of `Log.from_file`."""

    action: str = "action"
    reward: str = "reward"
    propensity: str | None = "propensity"
    time: str | None = None
    target: Any = None
    model: Any = None
    probs: Any = None
    mask: Any = None
    action_features: Any = None
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()

    def among(self, names: Sequence[str]) -> "Roles":
        """The roles with their defaults filled in, and each name spelled as the table has it."""
        dropped = _expand_all(self.drop, names, "drop")
        stamps = [name for name in names if is_timestamp(name) and name not in dropped]
        usual: dict[str, Any] = {"time": next(iter(stamps), None)}
        if journal.MARK in names:
            usual = {role: role for role in ("time", *MATRICES) if role in names}
            usual["features"] = [name for name in names if name == "x"]
        given: dict[str, Any] = {
            role: usual.get(role) if v is None else v for role, v in vars(self).items()
        }
        for role, value in given.items():
            if isinstance(value, str) and role not in ("features", "drop"):
                found = _expand(value, names, role)
                given[role] = value if "*" in value and role in MATRICES else found[0]
        roles = replace(Roles(**given), features=(), drop=())
        if given["features"] is None:
            features, taken = list(names), roles.used(names)
        else:
            features = _expand_all(given["features"], names, "features")
            taken = replace(roles, time=None).used(names)
        return replace(roles, features=[n for n in features if n not in (*dropped, *taken)])

    def used(self, names: Sequence[str]) -> list[str]:
        """The columns that these roles need."""
        given = [(role, name) for role, name in vars(self).items() if isinstance(name, str)]
        needed = {found for role, name in given for found in _expand(name, names, role)}
        needed |= {journal.MARK, *(self.features or ())}
        return [name for name in names if name in needed]


def arguments(columns: Mapping[str, np.ndarray], roles: Roles, actions: Any) -> dict[str, Any]:
    """The arguments of `Log`, for roles that `Roles.among` gave."""
    if not len(columns[roles.action]):
        raise ValueError("log: expected at least one row, got none")
    if journal.MARK in columns:
        version = Column(journal.MARK, as_numbers(journal.MARK, columns[journal.MARK]))
        version.refuse(version.values != journal.FORMAT, "format 1", "; it needs a newer torchcb")
    parts: dict[str, Any] = {role: getattr(roles, role) for role in MATRICES}
    named = {role: part for role, part in parts.items() if isinstance(part, str)}
    patterns = {role: fields.matching(name, columns) for role, name in named.items() if "*" in name}
    if patterns and (actions is None or isinstance(actions, int)):
        actions = fields.in_order(next(iter(patterns.values())))
    for role, found in patterns.items():
        parts[role] = _side_by_side(role, columns, found, list(map(str, actions)))
    lists = {role: name for role, name in named.items() if role not in patterns}
    parts |= _unpacked(columns, lists, parts["mask"])

    reward = as_numbers(roles.reward, columns[roles.reward])
    parts |= {"action": columns[roles.action], "reward": reward, "actions": actions}
    if roles.propensity is not None:
        chance = Column(roles.propensity, as_numbers(roles.propensity, columns[roles.propensity]))
        chance.refuse((chance.values <= 0) | (chance.values > 1), "above 0 and at most 1")
        parts["propensity"] = chance.values
    if roles.time is not None:
        parts["time"] = fields.read_times(roles.time, columns[roles.time])
    return parts | {"features": _features({name: columns[name] for name in roles.features or ()})}


def is_timestamp(name: str) -> bool:
    return name.strip().casefold() == "timestamp"


def _expand_all(wanted: str | Sequence[str], names: Sequence[str], role: str) -> list[str]:
    wanted = [wanted] if isinstance(wanted, str) else wanted
    return [found for name in wanted for found in _expand(name, names, role)]


def _expand(name: str, names: Sequence[str], role: str) -> list[str]:
    """The columns that a name or a pattern means. There must be one."""
    found = list(fields.matching(name, names).values()) if "*" in name else []
    return found or [find(name, names, role)]


def _side_by_side(
    role: str, columns: Mapping[str, np.ndarray], found: dict[str, str], actions: list[str]
) -> np.ndarray:
    if odd := set(found) ^ set(actions):
        fault = "one too many for" if min(odd) in found else "none for"
        raise ValueError(f"{role}: expected a column for each action, got {fault} {min(odd)!r}")
    matrix = np.stack([as_numbers(found[name], columns[found[name]]) for name in actions], axis=1)
    return matrix != 0 if role == "mask" else matrix


def _unpacked(
    columns: Mapping[str, np.ndarray], lists: dict[str, str], mask: Any
) -> dict[str, np.ndarray]:
    """Columns of lists as arrays. Where K varies they are padded, and the padding is masked."""
    stacked = {role: fields.stack(name, columns[name], ragged=True) for role, name in lists.items()}
    parts = {role: array for role, (array, _) in stacked.items()}
    counts = next((lengths for role, (_, lengths) in stacked.items() if role != "mask"), None)
    if counts is None:
        return parts
    for role, (_, lengths) in stacked.items():
        wrong = (lengths != counts) & ((lengths > 0) | (role != "mask"))
        Column(lists[role], lengths).refuse(wrong, "as many entries as the row has actions")
    allowed = np.arange(counts.max()) < counts[:, None]
    if "mask" in stacked:  # a row that has no mask allows all its actions
        given, lengths = stacked["mask"]
        allowed[lengths > 0, : given.shape[1]] = given[lengths > 0]
    elif allowed.all():
        return parts
    elif mask is not None:
        allowed &= np.asarray(mask)
    return parts | {"mask": allowed}


def _features(table: dict[str, np.ndarray]) -> Any:
    """One column of lists is x itself."""
    for name, cells in table.items():
        if fields.holds_lists(cells):
            if len(table) > 1:
                raise ValueError(
                    f"column {name!r}: a column of lists must be the only feature; "
                    f"drop it, or pass features=[{name!r}]"
                )
            return fields.stack(name, cells)[0]
    return table or None
