"""A log with one row for each candidate of each request."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from torchcb.core import Requests
from torchcb.data import Column, Schema, find, parse
from torchcb.data.columns import among, as_list, factorise, read_numbers
from torchcb.data.groups import Groups
from torchcb.data.indices import is_named_id
from torchcb.data.kinds import holds_lists
from torchcb.data.schema import as_numbers
from torchcb.logs.formats.namespaces import as_action
from torchcb.logs.formats.tables import Roles, Source, choose_features, outcomes
from torchcb.logs.raw import RawRows, objects, padded, records

MARKS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "": 0}
#: In fewer requests than this, a feature may single out the played rows by chance.
FEW_REQUESTS = 20


def roles_among(roles: Roles, names: list[str], group: str) -> Roles:
    """`Roles.among`. With no column of actions, that of the rewards says which row was played."""
    if roles.action == Roles.action and not among([roles.action], names):
        roles = replace(roles, action=roles.reward)
    return replace(roles, drop=[*as_list(roles.drop), find(group, names, "group")]).among(names)


def read(table: dict[str, np.ndarray], group: str, roles: Roles, options: dict[str, Any]) -> Source:
    """A request in which no row was played is unlabelled."""
    groups = Groups.of(group, table[group])
    role_names = set(replace(roles, features=(), time=None, cluster=None).named(list(table)))
    free = {name: table[name] for name in roles.used(list(table)) if name not in role_names}
    of_requests, of_candidates = groups.split(free)
    of_candidates = {
        name: of_candidates[name] for name in roles.features or () if name in of_candidates
    }
    played, naming = _played(table, groups, roles, of_candidates)
    # A column that marks the played row, or is filled in for it alone, was not there to be seen.
    of_candidates = {
        n: cells for n, cells in of_candidates.items() if not _gives_away(n, cells, played)
    }
    _refuse_gaps(table, roles, played)

    places = np.flatnonzero(played[groups.order])
    rows = groups.order[places]
    requests = groups.request[rows]
    named = role_names | {name for name in (roles.time, roles.cluster) if isinstance(name, str)}
    decisions = {name: table[name][rows] for name in table if name in named or name in of_requests}
    shared = [name for name in roles.features or () if name in of_requests]
    times, features, _, aside = choose_features(decisions, replace(roles, features=shared), options)

    naming = naming or _naming(groups, of_candidates, options.get("schema"))
    if naming:
        cells = table[naming]
        if is_named_id(naming, None) or read_numbers(cells) is None:  # or it may be a price too
            of_candidates.pop(naming, None)
        names = parse(naming, cells, categorical=True)
        _refuse_repeats(groups, names)
    reader = _Requests(
        groups,
        {name: table[name][groups.firsts] for name in [*features, *roles.clustering()]},
        of_candidates,
        objects(names.categories or [])[names.values] if naming else None,
    )
    parts = outcomes(decisions, roles) | _matrices(table, groups, requests, roles)
    parts["features"] = RawRows(reader, requests, groups.sizes[requests], naming or None)
    parts |= {"action": places - groups.starts[requests], "time": times}
    return Source(options | parts | {"unlabelled": len(groups) - len(requests)}, aside)


def _played(
    table: Mapping[str, np.ndarray],
    groups: Groups,
    roles: Roles,
    of_candidates: Mapping[str, np.ndarray],
) -> tuple[np.ndarray, str | None]:
    """(rows,) True for the one that was played in a request; and the candidates' names, if known.

    The column of actions marks that row, or has its name on every row of the request. Or else the
    played row is the only one with a reward, and that column names each row's candidate.
    """
    rewarded = ~np.isnan(as_numbers(roles.reward, table[roles.reward], required=False))
    played, naming = rewarded, None
    if roles.action != roles.reward:
        action = parse(roles.action, table[roles.action], categorical=True)
        marks, given = _marks(action), ~action.missing()
        if (
            marks is not None
            and _is_single(groups, marks)
            and not (_is_single(groups, rewarded) and (rewarded > marks).any())
        ):
            played = marks
        elif _is_single(groups, given):
            played = given
        elif not groups.split({"": action.values})[1]:
            played, naming = _by_name(groups, action, of_candidates)
        elif marks is not None and not _is_single(groups, rewarded):
            _refuse_several(groups, action, marks, "one played row in a request", "")
        else:
            naming = roles.action
    advice = "; or name the column that marks the played row, as action (--action)"
    if not _is_single(groups, played):
        reward = parse(roles.reward, table[roles.reward], categorical=True)
        _refuse_several(groups, reward, played, "a reward for only one row of a request", advice)
    if not played.any():
        raise ValueError(f"column {roles.action!r}: expected a row that was played, got none")
    return played, naming


def _by_name(
    groups: Groups, action: Column, of_candidates: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, str]:
    """The rows on which a candidates' column has the action, and that column."""
    index = {name: code for code, name in enumerate(action.categories or ()) if name}
    found, wanted = {}, np.bincount(groups.request, ~action.missing()) > 0
    for name, cells in of_candidates.items():
        if not holds_lists(cells):
            column = parse(name, cells, categorical=True)
            codes = np.array([index.get(text, -1) for text in column.categories or ()])
            found[name] = codes[column.values] == action.values
    lacking = {name: np.bincount(groups.request, rows) != wanted for name, rows in found.items()}
    best = min(lacking, key=lambda name: lacking[name].sum(), default="")
    wrong = lacking.get(best, np.ones(len(groups), bool))
    action.refuse(wrong[groups.request], "the name of one of the request's candidates")
    return found[best], best


def _marks(column: Column) -> np.ndarray | None:
    """A column of 0 and 1, or of false and true, as booleans."""
    marks = [MARKS.get(text.casefold()) for text in islice(column.categories or (), len(MARKS) + 1)]
    return (
        None if None in marks or len(marks) > len(MARKS) else np.array(marks, bool)[column.values]
    )


def _gives_away(name: str, cells: np.ndarray, played: np.ndarray) -> bool:
    if holds_lists(cells) or played.sum() < FEW_REQUESTS:
        return False
    column = parse(name, cells, categorical=True)
    others = column.values[~played]
    return bool((others == others[0]).all() and (column.values[played] != others[0]).all())


def _is_single(groups: Groups, rows: np.ndarray) -> bool:
    return bool(np.bincount(groups.request[rows]).max(initial=0) <= 1)


def _refuse_several(
    groups: Groups, column: Column, rows: np.ndarray, expected: str, advice: str
) -> None:
    later = rows.copy()
    later[np.flatnonzero(rows)[np.unique(groups.request[rows], return_index=True)[1]]] = False
    column.refuse(later, expected, advice)


def _refuse_repeats(groups: Groups, names: Column) -> None:
    names.refuse(names.missing(), "the candidate's name")
    later = np.ones(len(names.values), bool)
    later[np.unique(groups.request * len(later) + names.values, return_index=True)[1]] = False
    names.refuse(later, "a candidate once in a request")


def _refuse_gaps(table: Mapping[str, np.ndarray], roles: Roles, played: np.ndarray) -> None:
    """By their rows in the table, where `outcomes` would count the requests."""
    for name in filter(None, (roles.reward, roles.propensity)):
        column = Column(name, as_numbers(name, table[name], required=False))
        column.refuse(played & column.missing(), "a number for the row that was played")
        if name == roles.propensity:
            wrong = (column.values <= 0) | (column.values > 1)
            column.refuse(played & wrong, "above 0 and at most 1")


def _naming(groups: Groups, columns: Mapping[str, np.ndarray], schema: Schema | None) -> str | None:
    if schema and schema.candidates:
        return schema.candidates.name and find(schema.candidates.name, columns, "schema")
    flat = {name: cells for name, cells in columns.items() if not holds_lists(cells)}
    return groups.naming([parse(n, c, read_numbers(c) is None) for n, c in flat.items()])


def _matrices(
    table: Mapping[str, np.ndarray], groups: Groups, requests: np.ndarray, roles: Roles
) -> dict[str, Any]:
    """The parts with a number for each candidate. Propensities that add up to 1 are `probs`."""
    rows = groups.order[np.isin(groups.request[groups.order], requests)]

    def matrix(name: str, required: bool = True) -> np.ndarray:
        return padded(name, as_numbers(name, table[name], required)[rows], groups.sizes[requests])

    parts = {role: getattr(roles, role) for role in ("target", "model", "probs", "mask")}
    for role, name in parts.items():
        if isinstance(name, str):
            numbers = matrix(find(name, table, role))
            parts[role] = numbers != 0 if role == "mask" else numbers
    if parts["probs"] is None and roles.propensity:
        chances = matrix(roles.propensity, required=False)
        parts["probs"] = chances if np.allclose(chances.sum(1), 1, atol=0.01) else None
    return parts


@dataclass(eq=False)
class _Requests:
    """Makes requests of a table's rows. A candidate with no other column is just its name."""

    groups: Groups
    of_requests: dict[str, np.ndarray]
    of_candidates: dict[str, np.ndarray]
    names: np.ndarray | None

    def __call__(self, requests: np.ndarray) -> Requests:
        padded_rows, mask = self.groups.rows(requests)
        rows, shared = padded_rows[mask], {n: c[requests] for n, c in self.of_requests.items()}
        columns = {name: cells[rows] for name, cells in self.of_candidates.items()}
        names = [] if self.names is None else [self.names[rows]]
        codes = np.array([factorise(cells)[0] for cells in (*names, *columns.values())], np.int64)
        # Equal candidates become one object, which is encoded once.
        _, first, index = np.unique(
            codes.reshape(-1, len(rows)).T, return_index=True, return_inverse=True, axis=0
        )
        own = records({name: cells[first] for name, cells in columns.items()}, len(first))
        actions: list[Any] = list(map(as_action, own))
        if names:
            named = zip(names[0][first].tolist(), actions, strict=True)
            actions = [{"id": name} | columns if columns else name for name, columns in named]
        each = map(actions.__getitem__, index.tolist())
        offers = [list(islice(each, size)) for size in self.groups.sizes[requests].tolist()]
        return Requests(records(shared, len(requests)), offers)
