"""Find a log's parts among a table's columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from torchcb.data import Column, find
from torchcb.data.columns import among, as_list
from torchcb.data.encoding import coded, side_by_side
from torchcb.data.schema import as_numbers
from torchcb.logs import fields
from torchcb.logs.clusters import as_clusters
from torchcb.logs.fields import MATRICES
from torchcb.logs.formats import structured
from torchcb.logs.times import Times, as_times, is_timestamp, may_be_time
from torchcb.serving import journal

DISTRIBUTIONS = ("target", "probs")


class Source(NamedTuple):
    """A log as it was read: the arguments of `Log`, and what `Contexts` and `Log` call the rest."""

    arguments: dict[str, Any]
    aside: dict[str, np.ndarray]
    digest: str | None = None
    hidden: tuple[str, ...] = ()


@dataclass(frozen=True)
class Roles:
    """Which columns hold what. The fields are the arguments of `Log.from_file`."""

    action: str = "action"
    reward: str = "reward"
    propensity: str | None = "propensity"
    time: str | Literal[False] | None = None
    cluster: Any = None
    pdrop: Any = None
    position: Any = None
    slate: Any = None
    target: Any = None
    model: Any = None
    probs: Any = None
    mask: Any = None
    action_features: Any = None
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Roles":
        """Take the options that name columns out of `options`."""
        return cls(**{name: options.pop(name) for name in vars(cls()) if name in options})

    def among(self, names: Sequence[str]) -> "Roles":
        """The roles with their defaults filled in, and each name spelled as the table has it.

        `drop` becomes the columns that patterns pass over: those named in it or in `features`.
        """
        spared = [
            find(name, names, role)
            for role in ("drop", "features")
            for name in as_list(getattr(self, role) or ())
            if "*" not in name
        ]
        dropped = _expand_all(self.drop, names, "drop")
        usual: dict[str, Any] = {}
        if journal.MARK in names:
            usual = {role: role for role in ("time", "position", "slate") if role in names}
            usual |= {role: role for role in MATRICES if role in names and "interval" not in names}
            usual["features"] = [n for n in names if n == "x" or structured.is_tensor(n)]
        given: dict[str, Any] = {
            role: usual.get(role) if v is None else v for role, v in vars(self).items()
        }
        for role, value in given.items():
            if isinstance(value, str) and role not in ("features", "drop"):
                found = _expand(value, names, role, spared)
                given[role] = value if "*" in value and role in MATRICES else found[0]
        roles = replace(Roles(**given), features=(), drop=spared)
        if given["features"] is None:
            features, taken = list(names), replace(roles, cluster=None).named(names)
            if roles.time is False:
                taken += filter(is_timestamp, names)
        else:
            features = _expand_all(given["features"], names, "features")
            taken = replace(roles, time=None, cluster=None).named(names)
        unused = {*dropped, *taken}
        return replace(roles, features=[name for name in features if name not in unused])

    def used(self, names: Sequence[str]) -> list[str]:
        """The columns that these roles need. Unless the time is named, some that may hold it."""
        named, search = set(self.named(names)), self.time is None
        return [name for name in names if name in named or (search and may_be_time(name))]

    def clustering(self) -> list[str]:
        """The cluster's column, if nothing but that role keeps it from being a feature."""
        named = isinstance(self.cluster, str) and self.cluster in (self.features or ())
        return [self.cluster] if named else []

    def times(self, columns: Mapping[str, np.ndarray]) -> Times:
        """The named column of times, or the one that is found among those with no other role."""
        names, features = list(columns), set(self.features or ())
        taken = set(replace(self, features=(), cluster=None).named(names)) - {self.time}
        free = {name: columns[name] for name in self.used(names) if name not in taken}
        return as_times(self.time, free, dropped=set(self.drop) - features)

    def named(self, names: Sequence[str]) -> list[str]:
        """The columns that these roles name."""
        given = [(role, name) for role, name in vars(self).items() if isinstance(name, str)]
        needed = {found for role, name in given for found in _expand(name, names, role, self.drop)}
        needed |= {journal.MARK, journal.DIGEST, *(self.features or ())}
        needed |= {journal.SETTLED, "interval", "seen"} if journal.MARK in names else set()
        return [name for name in names if name in needed]


def read(table: dict[str, np.ndarray], roles: Roles, options: dict[str, Any]) -> Source:
    """A table with one row for each decision, and roles that `Roles.among` gave."""
    schema, actions = options.get("schema"), options.get("actions")
    encoded = journal.MARK in table
    if actions is None and schema and not encoded and roles.action_features is None:
        actions = schema.actions or None
    digest = journal.read_digest(table) if encoded else None
    if not len(table[roles.action]):
        raise ValueError("log: expected at least one row, got none")
    times, features, keep, aside = choose_features(table, roles, options)
    if encoded and "interval" in table:
        options = {"interval": tuple(table["interval"][0])} | options
    if options.get("interval"):
        parts = {role: getattr(roles, role) for role in MATRICES} | outcomes(table, roles, math.inf)
        parts["action"] = as_numbers(roles.action, table[roles.action])
    else:
        parts = _arguments(table, roles, actions)
    columns = {name: table[name] for name in features}
    dicts = structured.take_dicts(columns) if encoded else {}
    parts["features"] = x = _features(columns, options.get("kinds"), encoded)
    parts |= dicts
    lists = columns if isinstance(x, np.ndarray) and not encoded else {}
    hidden = *lists, *roles.clustering()
    return Source(options | {"keep": keep, "time": times} | parts, aside | lists, digest, hidden)


def choose_features(
    table: Mapping[str, np.ndarray], roles: Roles, options: dict[str, Any]
) -> tuple[Times, list[str], list[str], dict[str, np.ndarray]]:
    """The times, the features, those to keep in any case, and the columns of time and cluster."""
    schema = options.get("schema")
    # `Roles.among` leaves in `drop` the columns that `features` names one by one.
    keep = [*as_list(options.get("keep", ())), *among(roles.drop, roles.features or ())]
    times = roles.times(table)
    aside = {name for name in (*times.columns, roles.cluster) if isinstance(name, str)}
    kept = among([*keep, *coded(options), *(schema.numbers if schema else ())], aside)
    features = [name for name in roles.features or () if name not in aside - kept]
    features += sorted(kept.difference(features))
    return times._replace(columns=()), features, keep, {name: table[name] for name in aside}


def outcomes(columns: Mapping[str, np.ndarray], roles: Roles, most: float = 1) -> dict[str, Any]:
    """The rewards, the propensities up to `most`, and the other parts with a number a row."""
    parts: dict[str, Any] = {"reward": as_numbers(roles.reward, columns[roles.reward])}
    pdrop = roles.pdrop
    parts["pdrop"] = as_numbers(pdrop, columns[pdrop]) if isinstance(pdrop, str) else pdrop
    if roles.propensity is not None:
        chance = Column(roles.propensity, as_numbers(roles.propensity, columns[roles.propensity]))
        chance.refuse(
            (chance.values <= 0) | (chance.values > most), f"above 0 and at most {most:g}"
        )
        parts["propensity"] = chance.values
    if (settled := journal.read_settled(columns, roles.time)) is not None:
        parts["settled"] = settled
    parts |= _places(columns, roles, len(parts["reward"]))
    return parts | {"cluster": as_clusters(roles.cluster, columns, len(parts["reward"]))}


def _places(columns: Mapping[str, np.ndarray], roles: Roles, rows: int) -> dict[str, Any]:
    position, slate, parts = roles.position, roles.slate, {}
    if journal.MARK in columns and "seen" in columns:
        parts["seen"] = as_numbers("seen", columns["seen"], required=False) != 0
    if journal.MARK in columns and slate == "slate":  # a line of one action is a slate of its own
        position = [place or 0 for place in columns["position"].tolist()]
        ids = enumerate(columns["slate"].tolist())
        slate = [f"#{row}" if id is None else f"={id}." for row, id in ids]
    elif isinstance(position, str):
        position = as_numbers(position, columns[position])
    return parts | {"position": position, "slate": as_clusters(slate, columns, rows)}


def _arguments(columns: Mapping[str, np.ndarray], roles: Roles, actions: Any) -> dict[str, Any]:
    """The arguments of `Log` apart from `features` and `time`."""
    played = fields.action_column(roles.action, columns[roles.action])
    parts: dict[str, Any] = {role: getattr(roles, role) for role in MATRICES}
    named = {role: part for role, part in parts.items() if isinstance(part, str)}
    free = [name for name in columns if name not in roles.drop]
    unnamed = actions is None or isinstance(actions, int)
    known = (played.categories or []) if unnamed else list(map(str, actions))
    patterns = {role: fields.matching(n, free, known) for role, n in named.items() if "*" in n}
    if patterns and unnamed:
        actions = _actions_in(patterns, columns, played, actions)
    for role, found in patterns.items():
        parts[role] = _by_action(role, columns, found, list(map(str, actions)))
    lists = {role: name for role, name in named.items() if role not in patterns}
    if (chosen := lists.get("target")) and not fields.holds_lists(columns[chosen]):
        parts["target"] = fields.action_column(lists.pop("target"), columns[chosen])
    parts |= _unpacked(columns, lists, parts["mask"])
    return parts | {"action": played, "actions": actions} | outcomes(columns, roles)


def _expand_all(wanted: str | Sequence[str], names: Sequence[str], role: str) -> list[str]:
    return [found for name in as_list(wanted) for found in _expand(name, names, role)]


def _expand(name: str, names: Sequence[str], role: str, spared: Sequence[str] = ()) -> list[str]:
    """The columns that a name or a pattern means. There must be one."""
    free = (other for other in names if other not in spared)
    found = list(fields.matching(name, free).values()) if "*" in name else []
    return found or [find(name, names, role)]


def _actions_in(
    patterns: dict[str, dict[str, str]],
    columns: Mapping[str, np.ndarray],
    played: Column,
    count: int | None,
) -> list[str]:
    """The actions that the patterns name. A word that is never played may be no action at all,
    as in "model_version", so it counts only as a part of a distribution."""
    role = min(patterns, key=lambda role: role not in DISTRIBUTIONS)
    found = patterns[role]
    if count is not None:
        return fields.in_order(found) if len(found) == count else fields.numbered(count)
    unplayed = sorted(
        star for star in set(found) - set(played.categories or ()) if not star.isdecimal()
    )
    if unplayed and not (role in DISTRIBUTIONS and _sum_to_one(columns, found.values())):
        raise _stray(role, found[unplayed[0]], unplayed[0])
    return fields.in_order(found)


def _sum_to_one(columns: Mapping[str, np.ndarray], names: Iterable[str]) -> bool:
    try:
        return np.allclose(sum(as_numbers(name, columns[name]) for name in names), 1, atol=0.01)
    except ValueError:
        return False


def _stray(role: str, name: str, star: str) -> ValueError:
    return ValueError(
        f"column {name!r}: it fits the pattern for {role}, but {star!r} is not one of the log's "
        f"actions; drop it (--drop), or if that is an action, {fields.NAME_THEM}"
    )


def _by_action(
    role: str, columns: Mapping[str, np.ndarray], found: dict[str, str], actions: list[str]
) -> np.ndarray:
    if odd := set(found) - set(actions):
        raise _stray(role, found[min(odd)], min(odd))
    if odd := set(actions) - set(found):
        raise ValueError(f"{role}: expected a column for each action, got none for {min(odd)!r}")
    parts = [as_numbers(found[name], columns[found[name]]) for name in actions]
    matrix = side_by_side(role, parts, len(parts[0]))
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


def _features(table: dict[str, np.ndarray], kinds: Any, encoded: bool) -> Any:
    """A lone column of lists is x itself, if they are numbers of one shape and it has no kind."""
    if len(table) == 1 and not kinds and fields.holds_lists(*table.values()):
        try:
            return fields.stack(*next(iter(table.items())))[0]
        except ValueError:
            if encoded:
                raise
    return table or None
