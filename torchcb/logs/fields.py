"""Turn a log's columns into actions, and matrices with a column for each action."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchcb.core.memory import check_memory
from torchcb.data import Column, parse
from torchcb.data.columns import as_array, is_number, refuse_doubtful_actions, spelling

MAX_ACTIONS = 100_000
#: The parts of a log that have an entry for each action.
MATRICES = ("target", "model", "probs", "mask", "action_features")
#: A stray value has at most this share of the rows, and its rows stand for less than this share.
STRAY_ROWS, STRAY_REACH = 0.01, 0.05
NAME_THEM = "list them all in actions (--actions)"


def matching(pattern: str, names: Iterable[str], actions: Iterable[str] = ()) -> dict[str, str]:
    """{action: column} for a pattern such as "target_*", whose star is the action's name.

    A star that is one of `actions` in another letter case stands for that action.
    """
    before, _, after = map(re.escape, pattern.strip().partition("*"))
    fits = re.compile(rf"\s*{before}(.+?){after}\s*", re.IGNORECASE).fullmatch
    found, known = {match[1]: match[0] for match in map(fits, names) if match}, set(actions)
    lacking = {spelling(action): action for action in sorted(known - found.keys())}
    return {
        star if star in known else lacking.pop(spelling(star), star): name
        for star, name in found.items()
    }


def in_order(names: Iterable[str]) -> list[str]:
    """Names sorted as numbers if they all are, and as texts if not."""
    names = list(names)
    try:
        return sorted(names, key=float)
    except ValueError:
        return sorted(names)


def action_column(name: str, cells: np.ndarray) -> Column:
    """A column that must hold one action a row. Its categories are the actions that it shows."""
    if cells.ndim != 1 or holds_lists(cells):
        raise ValueError(f"column {name!r}: expected one action a row, not a product context's")
    if cells.dtype.kind in "iuf" and not np.ma.is_masked(cells) and np.isfinite(cells).all():
        values, codes = _distinct(np.asarray(cells))
        return Column(name, codes, [str(value).removesuffix(".0") for value in values.tolist()])
    column = parse(name, cells, categorical=True)
    column.refuse(column.missing(), "an action")
    return column


def name_actions(column: Column, count: int | None) -> list[str]:
    """The names of the actions, from those that were played.

    Whole numbers are indices if they fit below `count`, or with no `count`, if they start at 0.
    Then they may skip none, since 0, 10 and 20 could be three actions or 21. Anything else is a
    name, and names are sorted.
    """
    seen = in_order(column.categories or ())
    refuse_doubtful_actions(column, NAME_THEM)
    # Beside indices, -1 is how programs write "none". But -1, 0 and 1 are a scale.
    if len(seen) > 3 and seen[0].startswith("-") and seen[1:] == numbered(len(seen) - 1):
        negative = column.where(seen[0].__eq__)
        column.refuse(negative, "an index like the rest", f"; if that is an action, {NAME_THEM}")
    if all(text.isdecimal() and text == str(int(text)) for text in seen):
        top = int(seen[-1])
        if count and top < count:
            return numbered(count)
        if not count and seen[0] == "0" and len(seen) <= top < MAX_ACTIONS:
            raise ValueError(
                f"column {column.name!r}: expected actions that skip no number, got "
                f"{listed(seen)}; pass actions (--actions): the names if these are codes, "
                "or how many there are if these are indices"
            )
    return seen


def refuse_strays(column: Column, propensity: np.ndarray) -> None:
    """Refuse a value, such as "error", that is far rarer than its propensities say.

    A row stands for 1 / propensity rows, so those of an action that could always be played stand
    for about the whole log, however few they are. Where many rows fall short, the actions come
    and go, and that says nothing.
    """
    size, rows = len(propensity), np.bincount(column.values)
    reach = np.bincount(column.values, 1 / propensity) / size
    stray = (reach < STRAY_REACH) & (rows <= max(1, STRAY_ROWS * size))
    if 0 < rows[stray].sum() <= STRAY_REACH * size:
        advice = f"; delete such rows, or if that is an action, {NAME_THEM}"
        expected = "an action that is played about as often as its propensity says"
        column.refuse(stray[column.values], expected, advice)


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def rename(column: Column, known: Sequence[str]) -> np.ndarray:
    """Each row's index into `known`. A column that has no 0.1 may write that action as 0.10."""
    places, texts = {text: place for place, text in enumerate(known)}, column.categories or []
    if others := sorted(filter(is_number, set(texts) - set(known))):
        free = {spelling(text): places[text] for text in sorted(set(known) - set(texts))}
        places |= {text: free.pop(spelling(text), -1) for text in others}
    indices = np.array([places.get(text, -1) for text in texts])[column.values]
    column.refuse(indices < 0, f"one of the actions {listed(known)}")
    return indices


def as_choices(target: Any, rows: int, count: int) -> Column | None:
    """The target as a column of chosen actions, if it is one and not `count` probabilities."""
    if isinstance(target, Column):
        return target
    if getattr(target, "ndim", 1) != 1 or not hasattr(target, "__len__") or len(target) != rows:
        return None
    if (cells := as_array(target)).ndim != 1:
        return None
    if cells.dtype.kind in "biuf":
        if (cells != np.floor(cells)).any() or (rows == count and cells.sum() == 1):
            return None
        cells = cells.astype(np.int64) if cells.dtype == bool else cells
    return action_column("target", cells)


def holds_lists(cells: np.ndarray) -> bool:
    if cells.dtype != object:
        return False
    first = next((cell for cell in np.ma.compressed(cells) if cell is not None), None)
    return isinstance(first, list | np.ndarray)


def stack(name: str, cells: np.ndarray, ragged: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A column of lists as one array, and each list's length. `ragged` ones are padded with 0."""
    try:
        rows = [dense(cell) for cell in cells.tolist()]
        given, lengths = [row for row in rows if len(row)], np.array(list(map(len, rows)))
        flat = np.concatenate(given) if given else np.empty(0)
        if flat.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise ValueError(f"column {name!r}: expected lists of numbers of one shape") from None
    if not ragged:
        Column(name, lengths).refuse(lengths != lengths.max(), f"a length of {lengths.max()}")
    shape = len(rows), int(lengths.max()), *flat.shape[1:]
    request = f"lists padded to the shape {shape}"
    check_memory(f"column {name!r}", request, math.prod(shape) * flat.itemsize)
    stacked = np.zeros(shape, flat.dtype)
    stacked[np.arange(lengths.max()) < lengths[:, None]] = flat
    return stacked, lengths


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12)


def dense(cell: np.ndarray | list | None) -> np.ndarray:
    if type(cell) is np.ndarray and cell.dtype != object:
        return cell
    if isinstance(cell, np.ma.MaskedArray) and np.ma.is_masked(cell):
        raise ValueError
    array = np.asarray(() if cell is None else cell)
    return np.stack(list(map(dense, array))) if array.dtype == object and len(array) else array


def _distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different numbers, and each row's index into them. Small ones need no sorting."""
    if len(numbers) and numbers.min() >= 0 and numbers.max() < MAX_ACTIONS:
        whole = numbers.astype(np.int64, copy=False)
        if (whole == numbers).all():
            present = np.bincount(whole) > 0
            return np.flatnonzero(present), (present.cumsum() - 1)[whole]
    return np.unique(numbers, return_inverse=True)
