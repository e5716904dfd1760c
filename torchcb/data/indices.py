"""Find the columns that only number a table's rows."""

import logging
import re

import numpy as np

from torchcb.data.columns import Column

#: In fewer rows than this, a real quantity may well run 1, 2, 3 and so on.
COUNTER_ROWS = 20
#: And in fewer than this, ages or years may run from any start up to the last of these.
LONG_COUNTER_ROWS, LAST_YEAR = 100, 3000
#: What programs call an index that they save; what people call an id; and a row's number.
INDEX_NAME = re.compile(r"|column0|unnamed: ?0(\.\d+)?|__index_level_0__|\.\.\.1|row\.?names")
ID_NAME = re.compile(
    r"(.*[ _.-]|user|customer|client|session|order|record|row)?(id|uu?id|guid)|id[ _.].*"
)
NUMBER_NAME = re.compile(r"#|key|serial|row.?num(ber)?|(.*[ _.-])?(idx|index|row|n[or]\.?)")


def is_named_id(name: str, numbers: np.ndarray | None) -> bool:
    """Whether a column is called an id, and has no fractions among any numbers."""
    return bool(ID_NAME.fullmatch(_words(name))) and not _has_fractions(numbers)


def numbers_the_rows(column: Column, headless: bool) -> bool:
    """An index or an id gives the label away in a table that is sorted by label."""
    words = _words(column.name)
    is_index = bool(INDEX_NAME.fullmatch(words)) and not headless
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
    return (is_index and column.categories is None) or all_differ(column)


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


def all_differ(column: Column) -> bool:
    values = np.sort(column.values[~column.missing()])
    return bool((values[1:] != values[:-1]).all())


def _words(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()
