"""Raw rows and named actions, as a caller gave them."""

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, Self

import torch

#: A name, or a dict of columns with the name under "id" or "name".
Action = str | int | dict[str, Any]
NAME_KEYS = ("id", "name")
#: The most actions in a request, characters in a text, entries in a list or a dict, and levels.
MAX_ACTIONS, MAX_CHARACTERS, MAX_ENTRIES, MAX_DEPTH = 10_000, 100_000, 4096, 4


@dataclass(eq=False)
class Requests:
    """B rows, and the actions on offer in each. All of it is plain data, which JSON can hold.

    Attributes:
        rows: Each round's columns. None is a missing value, and a date is in ISO 8601.
        actions: Each round's actions. Rounds with the same ones may share one list.
    """

    rows: list[dict[str, Any]]
    actions: list[list[Action]]

    @classmethod
    def of(cls, rows: Any, actions: Any) -> Self:
        """A checked copy of what a caller gave.

        Args:
            rows: One row as a dict, a Series or a named tuple; a list of them; a data frame; or
                None for one row with no columns.
            actions: One list or data frame for all the rows, or a list of those, one for each row.
        """
        records = _records({} if rows is None else rows, "rows")
        plain_rows = [plain(row, f"row {number}") for number, row in enumerate(records, 1)]
        if not plain_rows:
            raise ValueError("rows: expected at least one row, got none")
        listed = _listed(actions)
        if not all(isinstance(each, list | tuple) or _is_table(each) for each in listed):
            return cls(plain_rows, [_offer(listed)] * len(plain_rows))
        if len(listed) != len(plain_rows):
            expected = f"one list, or one for each of {len(plain_rows):,} rows"
            raise ValueError(f"actions: expected {expected}, got {len(listed):,} lists")
        return cls(plain_rows, [_offer(_listed(each)) for each in listed])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "Requests":
        if isinstance(rows, slice):
            return Requests(self.rows[rows], self.actions[rows])
        index = rows.cpu() if torch.is_tensor(rows) else rows
        chosen = torch.arange(len(self), device="cpu")[index].tolist()
        return Requests([self.rows[i] for i in chosen], [self.actions[i] for i in chosen])

    def to(self, device: torch.device | str) -> Self:
        return self

    def names(self, action: Sequence[int]) -> list[str | int]:
        """The name of the action at one place in each round's list."""
        return [name_of(offer[i], i) for offer, i in zip(self.actions, action, strict=True)]


def name_of(action: Action, place: int) -> str | int:
    """An action's name. A dict that has none goes by its place in the list."""
    if not isinstance(action, dict):
        return action
    return action[key] if (key := name_key(action)) else place


def name_key(action: dict[str, Any]) -> str | None:
    for key in NAME_KEYS:
        if action.get(key) is not None:
            return key
    return None


def plain(value: Any, place: str, depth: int = 0) -> Any:
    """A copy made of None, booleans, finite numbers, texts, lists and dicts with text keys."""
    if value is None or (kind := type(value)) in (int, bool):
        return value
    if kind is str:
        _check_size(place, len(value), MAX_CHARACTERS, "characters")
        return value
    if kind is float:
        if abs(value) > 1e50:
            raise ValueError(f"{place}: expected a finite number of size at most 1e50, got {value}")
        return None if math.isnan(value) else value
    if kind is dict and depth <= MAX_DEPTH and _is_flat(value):
        return value.copy()
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        _check_size(place, len(value), MAX_ENTRIES, "entries")
        _check_size(place, depth, MAX_DEPTH, "levels of lists and dicts")
        if isinstance(value, Mapping):
            return {str(k): plain(v, f"{place}, {k!r:.40}", depth + 1) for k, v in value.items()}
        entries = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [plain(entry, place, depth + 1) for entry in entries]
    return plain(_unboxed(value, place), place, depth)


def _is_flat(columns: dict[Any, Any]) -> bool:
    """Whether it holds only texts and numbers that `plain` would leave as they are."""
    for key, cell in columns.items():
        if (kind := type(cell)) is str:
            usual = len(cell) <= MAX_CHARACTERS
        else:
            usual = kind is int or (kind is float and abs(cell) <= 1e50)
        if not usual or type(key) is not str:
            return False
    return len(columns) <= MAX_ENTRIES


def _unboxed(value: Any, place: str) -> Any:
    """The Python value that a date, or a value from NumPy, pandas or torch, stands for."""
    if str(type(value).__name__) in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if (kind := getattr(getattr(value, "dtype", None), "kind", None)) in ("M", "m"):
        return value.astype(f"{kind}8[us]").tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)  # a long id
    if type(value).__name__ in ("UUID", "Period", "Interval"):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    expected = "a number, a text, a date, a list or a dict"
    raise ValueError(f"{place}: expected {expected}, got {value!r:.60}")


def _check_size(place: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise ValueError(f"{place}: expected at most {most:,} {unit}, got {size:,}")


def _is_table(value: Any) -> bool:
    return hasattr(value, "columns") and not isinstance(value, tuple)


def _records(rows: Any, role: str) -> list[Mapping[Any, Any]]:
    if _is_table(rows):
        if len(set(names := list(rows.columns))) < len(names):
            raise ValueError(f"{role}: expected columns with different names, got {names!r:.80}")
        columns = [list(rows[name]) for name in names]
        return [{n: c[i] for n, c in zip(names, columns, strict=True)} for i in range(len(rows))]
    if isinstance(rows, Mapping) and len(rows) > 1 and _has_columns(rows):
        raise ValueError(
            f"{role}: got a dict of equally long lists; pass a data frame for several rows, "
            "or put one row in a list"
        )
    many = isinstance(rows, list | tuple) and not hasattr(rows, "_asdict")
    return [_record(row, role) for row in (rows if many else [rows])]


def _has_columns(row: Mapping[Any, Any]) -> bool:
    sizes = {
        len(c) if isinstance(c, list) or getattr(c, "shape", None) else 0 for c in row.values()
    }
    return len(sizes) == 1 and sizes.pop() > 1


def _record(row: Any, role: str) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "keys"):
        return dict(row)
    if hasattr(row, "_asdict"):
        return row._asdict()
    raise ValueError(f"{role}: expected dicts or a data frame, got {row!r:.60}")


def _listed(actions: Any) -> Sequence[Any]:
    if _is_table(actions):
        return _records(actions, "actions")
    listed = actions.tolist() if hasattr(actions, "tolist") else actions
    if not isinstance(listed, list | tuple | range) or not listed:
        raise ValueError(f"actions: expected a list of names or of dicts, got {actions!r:.60}")
    return listed


def _offer(actions: Sequence[Any]) -> list[Action]:
    _check_size("actions", len(actions), MAX_ACTIONS, "in a request")
    offer = [plain(action, f"action {number}") for number, action in enumerate(actions, 1)]
    seen = set()
    for name in offer:
        if isinstance(name, dict):
            if (key := name_key(name)) is None:
                continue
            name = name[key]
        if not isinstance(name, (str, int)) or name == "":
            expected = "a text or a whole number as each name"
            raise ValueError(f"actions: expected {expected}, got {name!r:.60}")
        if str(name) in seen:
            raise ValueError(f"actions: expected different names, got {name!r:.60} twice")
        seen.add(str(name))
    return offer
