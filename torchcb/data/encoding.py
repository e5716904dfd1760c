"""Turn a table's columns into feature rows."""

import logging
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from torchcb.core import Context
from torchcb.core.memory import check_memory
from torchcb.data.columns import (
    Column,
    as_list,
    find_all,
    parse,
    read_numbers,
    refuse_near_numbers,
    refuse_respellings,
)
from torchcb.data.contexts import Side
from torchcb.data.hashed import HashedColumn
from torchcb.data.kinds import (
    FEW_CATEGORIES,
    check_kinds,
    count_recurring,
    date_kind,
    has_words,
    holds_lists,
    is_too_varied,
    text_kind,
)
from torchcb.data.schema import Schema, as_numbers

#: Means and deviations are summed over this many rows at a time, so the table is never copied.
BLOCK_ROWS = 2**14
#: In fewer rows than this, a real quantity may well run 1, 2, 3 and so on.
COUNTER_ROWS = 20
#: And in fewer than this, ages or years may run from any start up to the last of these.
LONG_COUNTER_ROWS, LAST_YEAR = 100, 3000
#: What programs write for a missing number, in a column that has no negative ones.
SENTINELS = (-999, -9999, -99999)
#: What programs call an index that they save; what people call an id; and a row's number.
INDEX_NAME = re.compile(r"|column0|unnamed: ?0(\.\d+)?|__index_level_0__|\.\.\.1|row\.?names")
ID_NAME = re.compile(
    r"(.*[ _.-]|user|customer|client|session|order|record|row)?(id|uu?id|guid)|id[ _.].*"
)
NUMBER_NAME = re.compile(r"#|key|serial|row.?num(ber)?|(.*[ _.-])?(idx|index|row|n[or]\.?)")


@dataclass(eq=False)
class Features:
    """A table's rows in the form of `Schema.compact` and `Schema.hashed`, expanded on demand."""

    schema: Schema
    numbers: np.ndarray
    hot: np.ndarray
    hashed: list[HashedColumn] = field(default_factory=list)

    @classmethod
    def under(cls, schema: Schema, rows: Any) -> "Features":
        """Raw rows, encoded as a schema says."""
        return cls(schema, *schema.compact(rows), schema.hashed(rows))

    @classmethod
    def fit(
        cls,
        numbers: np.ndarray,
        texts: Sequence[Column] = (),
        standardize: bool = True,
        names: Sequence[str] = (),
    ) -> "Features":
        """Fit a schema to these rows.

        Args:
            numbers: (n, p) floats, with NaN where one is missing. It is not copied.
            texts: Columns of categories.
            standardize: Make each column of numbers a float32 z-score. A constant one is all 0.
            names: The names of the columns of numbers. By default, their indices.
        """
        names = list(names or map(str, range(numbers.shape[1])))
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(np.ones(len(numbers), numbers.dtype) @ numbers))
        for index in suspects.tolist():
            column = Column(names[index], numbers[:, index])
            column.refuse(np.isinf(column.values), "a finite number")
        gaps = [index for index in suspects.tolist() if np.isnan(numbers[:, index]).any()]

        mean, deviation = _scales(numbers, gaps)
        categories = {column.name: column.categories or [] for column in texts}
        schema = Schema(
            names, mean.tolist(), deviation.tolist(), gaps, categories, bool(standardize)
        )

        first = numbers.shape[1] + len(gaps)
        hot = np.empty((len(numbers), len(texts)), dtype=np.int32)
        for index, column in enumerate(texts):
            hot[:, index] = first + column.values
            first += len(column.categories or ())
        return cls(schema, numbers, hot)

    @classmethod
    def from_columns(
        cls, parsed: "Parsed", standardize: bool = True, tokens: bool = False, **fields: Any
    ) -> "Features":
        """Encode what `parse_features` gave, with tokens if it needs them or if told to.

        `fields` are the schema's.
        """
        tokens = tokens or bool(parsed.kinds)
        columns, kinds = parsed.with_tokens() if tokens else (parsed.columns, {})
        if kinds.get(name := fields.get("name") or "") == "id":  # the name's own token says that
            del kinds[name]
        numbers = [column for column in columns if column.categories is None]
        texts = [column for column in columns if column.categories is not None]
        matrix = side_by_side("features", [column.values for column in numbers], parsed.rows)
        dense = cls.fit(matrix, texts, standardize, [column.name for column in numbers])
        schema = replace(dense.schema, tokens=tokens, kinds=kinds, **fields)
        return cls(schema, dense.numbers, dense.hot, schema.hashed(parsed.cells))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Features":
        hashed = [column[rows] for column in self.hashed]
        return Features(self.schema, self.numbers[rows], self.hot[rows], hashed)

    def side(self, rows: np.ndarray, schema: Schema | None = None) -> Side:
        """The encoding of the (B,) rows, by default with the scales that were fitted."""
        numbers, hot = self.numbers.take(rows, axis=0), self.hot.take(rows, axis=0)
        return (schema or self.schema).expand_all(numbers, hot, [c[rows] for c in self.hashed])

    def context(self, rows: np.ndarray, schema: Schema | None = None) -> Context:
        """The context in which the (B,) rows offer all the schema's actions."""
        return (schema or self.schema).offering(self.side(rows, schema))

    def arrays(self) -> list[np.ndarray]:
        """All that it holds, for a checksum."""
        hashed = [(c.codes, c.bags.tokens, c.bags.values) for c in self.hashed]
        return [self.numbers, self.hot, *chain.from_iterable(hashed)]


@dataclass(eq=False)
class Parsed:
    """A table's features: `columns` of numbers and categories, and the `kinds` of the others.

    Attributes:
        fixed: The columns whose kind the user gave.
    """

    cells: Mapping[str, np.ndarray]
    rows: int
    columns: list[Column] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    fixed: Collection[str] = ()

    def __bool__(self) -> bool:
        return bool(self.columns or self.kinds)

    def with_tokens(self) -> tuple[list[Column], dict[str, str]]:
        """The columns and the kinds once there are tokens, which stand for every column.

        Whole numbers that recur are then ids too, and only a few categories are one-hot encoded.
        """
        columns, kinds = [], dict(self.kinds)
        for column in self.columns:
            name, free = column.name, column.name not in self.fixed
            if column.categories is not None:
                kinds[name] = text_kind(column) if free else "id"
            elif free and count_recurring(column):
                kinds[name] = "id"
            few = len(column.categories or ()) <= FEW_CATEGORIES
            if not free or (few and kinds.get(name) != "list"):  # a list may come as a real one
                columns.append(column)
        return columns, kinds


def parse_features(
    columns: Mapping[str, np.ndarray],
    categorical: Sequence[str],
    keep: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    rows: int = 0,
) -> Parsed:
    """Parse each column. An empty one is left out, and so is an index or id that `keep` lacks."""
    given = dict.fromkeys(find_all(categorical, columns, "categorical"), "category")
    given |= check_kinds(kinds, list(columns))
    kept = {*find_all(keep, columns, "keep"), *check_kinds(kinds, list(columns))}
    parsed = Parsed(columns, max(map(len, columns.values()), default=rows), fixed=given)
    for name, cells in columns.items():
        # Beside a column1, a column0 is the first feature of a table that had no header.
        headless = name == "column0" and "column1" in columns
        feature = _feature(name, cells, given.get(name), name in kept, headless)
        if isinstance(feature, Column):
            parsed.columns.append(feature)
        elif feature:
            parsed.kinds[name] = feature
    return parsed


def _feature(
    name: str, cells: np.ndarray, kind: str | None, kept: bool, headless: bool
) -> Column | str | None:
    """A column of numbers or of categories; the kind of its tokens; or None to leave it out."""
    if kind == "number":
        return Column(name, as_numbers(name, cells, required=False))
    if kind == "date":
        return date_kind(parse(name, cells, categorical=True)) or kind
    if kind not in (None, "category"):
        return kind
    if holds_lists(cells):
        return "list"
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()
    numbers = read_numbers(cells)
    is_id = ID_NAME.fullmatch(words) and not kept and not _has_fractions(numbers)
    # Ids may be too long for float64, and may mix numbers with words.
    column = parse(
        name, cells, bool(kind or numbers is None or (is_id and cells.dtype.kind != "f"))
    )
    if column.missing().all() or (is_id and _all_differ(column)):
        return None
    if is_id and not kind:
        # Two numbers, as in a 0/1 has_id, say no more than two categories would.
        if numbers is not None and len(np.unique(column.values[~column.missing()])) > 2:
            return "id"
        column = column if numbers is None else Column(name, numbers, cells=cells)
    if column.categories is not None and not kind:
        if dates := date_kind(column):
            return dates
        if not (is_id and is_too_varied(column)) and text_kind(column) != "list":
            refuse_near_numbers(column)
    is_index = bool(INDEX_NAME.fullmatch(words)) and not headless
    if not kept and _numbers_the_rows(column, words, is_index):
        return None
    if is_too_varied(column):
        if (found := "id" if kind else text_kind(column)) != "id" or not _all_differ(column):
            return found
        return "text" if has_words(column) else "id" if kept else None
    _warn_of_a_sentinel(column)
    if not kind:
        refuse_respellings(column)
    return column


def coded(options: Mapping[str, Any]) -> list[str]:
    """The columns that a table's or a log's options make categories."""
    schema = options.get("schema")
    kinds = check_kinds(options.get("kinds"), None)
    named = [name for name, kind in kinds.items() if kind != "number"]
    for known in filter(None, (schema, schema and schema.candidates)):
        named += (name for name in known.columns if name not in known.numbers)
    return [*as_list(options.get("categorical", ())), *named]


def side_by_side(role: str, columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """(rows, p) float64 of p columns, if that fits in memory."""
    request = f"{rows:,} rows of {len(columns):,} columns"
    check_memory(role, request, 8 * rows * len(columns), "drop columns, or use a part of the rows")
    return np.stack(columns, axis=1) if columns else np.empty((rows, 0))


def _scales(numbers: np.ndarray, gaps: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation, without the NaN that the columns `gaps` have."""

    def total(less: np.ndarray | None = None) -> np.ndarray:
        """The sum of each column; or of its squares, once `less` is taken from it."""
        sums = np.zeros(numbers.shape[1])
        for start in range(0, len(numbers), BLOCK_ROWS):
            block = numbers[start : start + BLOCK_ROWS].astype(np.float64)
            if less is not None:
                np.square(np.subtract(block, less, out=block), out=block)
            if gaps:
                block[np.isnan(block)] = 0
            sums += block.sum(0)
        return sums

    count = np.full(numbers.shape[1], len(numbers))
    count[gaps] = [max(1, np.count_nonzero(~np.isnan(numbers[:, index]))) for index in gaps]
    mean = total() / count
    deviation = np.sqrt(total(less=mean) / count)
    # Rounding leaves a constant column a deviation near 0, where it should have 1.
    for index in np.flatnonzero(deviation <= 1e-6 * abs(mean)):
        if not (high := np.fmax.reduce(numbers[:, index])) > np.fmin.reduce(numbers[:, index]):
            mean[index], deviation[index] = np.nan_to_num(high), 1
    return mean, deviation


def _numbers_the_rows(column: Column, words: str, is_index: bool) -> bool:
    """An index or an id gives the label away in a table that is sorted by label."""
    named = INDEX_NAME.fullmatch(words) or NUMBER_NAME.fullmatch(words)
    if _is_counter(column):
        if not named:  # it may be a quantity, such as a year
            logging.getLogger(__name__).warning(
                "column %r counts the rows, so it is left out; to use it, list it in keep (--keep)",
                column.name,
            )
        return True
    if not named or _has_fractions(column.values):
        return False
    # An index starts again where frames were joined.
    return (is_index and column.categories is None) or _all_differ(column)


def _is_counter(column: Column) -> bool:
    """Whether it counts the rows, up or down. A long one may skip rows that were deleted.

    One whose numbers are too large for ages or years may count in any step.
    """
    if column.categories is not None:
        return False
    if len(values := column.values[~column.missing()]) < COUNTER_ROWS:
        return False
    rising = values if values[0] < values[-1] else values[::-1]
    if not (np.diff(rising[:COUNTER_ROWS]) >= 1).all():  # most columns end here
        return False
    steps = np.diff(rising)
    if not (steps >= 1).all() or _has_fractions(values):
        return False
    step = steps.min() if rising[-1] > LAST_YEAR else 1
    if len(values) < LONG_COUNTER_ROWS:
        blanks = len(column.values) - len(values)
        even = rising[-1] - rising[0] <= step * (len(steps) + blanks)
        return bool(even and (rising[0] in (0, 1) or rising[0] > LAST_YEAR))
    return bool((steps == step).mean() > 0.5)


def _has_fractions(numbers: np.ndarray | None) -> bool:
    return numbers is not None and bool((numbers > np.floor(numbers)).any())


def _all_differ(column: Column) -> bool:
    values = np.sort(column.values[~column.missing()])
    return bool((values[1:] != values[:-1]).all())


def _warn_of_a_sentinel(column: Column) -> None:
    """It may be a true value, so it is not refused."""
    values = column.values
    if column.categories is not None or (low := np.fmin.reduce(values)) not in SENTINELS:
        return
    if (values[values < 0] == low).all() and (values >= 0).any():
        warnings.warn(
            f"column {column.name!r}: {low:.0f}, first in row {(values == low).argmax() + 1}, "
            "is its only negative number; if it stands for a gap, leave those cells empty",
            stacklevel=1,
        )
