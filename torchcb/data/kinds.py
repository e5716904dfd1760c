"""Decide which of a table's columns become tokens, and of what kind."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice, product

import numpy as np

from torchcb.data.columns import DATE, MISSING, Column, any_nested, find
from torchcb.data.tokens import KINDS, SENTENCE, kind_of, read_date

#: The most values that are one-hot encoded, in a table without tokens and in one with them.
MAX_CATEGORIES, FEW_CATEGORIES = 1000, 32
#: So many different cells are looked at.
SAMPLE = 2000
DAYS = [
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
    *(
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d/%m/%y",
        "%m/%d/%y",
        "%d-%m-%Y",
        "%m-%d-%Y",
        "%d-%m-%y",
        "%m-%d-%y",
    ),
]
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def check_kinds(kinds: Mapping[str, str] | None, names: list[str] | None) -> dict[str, str]:
    """The kinds that a user gave, under the names of these columns, if they are known."""
    if not isinstance(kinds or {}, Mapping):
        raise ValueError(f"kinds: expected such as {{'user': 'id'}}, got {kinds!r:.60}")
    for name, kind in (kinds := kinds or {}).items():
        if kind not in KINDS and not str(kind).startswith("date:"):
            raise ValueError(
                f"kinds: expected one of {', '.join(KINDS)} for {name!r}, got {kind!r}"
            )
    return {name if names is None else find(name, names, "kinds"): k for name, k in kinds.items()}


def holds_lists(cells: np.ndarray) -> bool:
    return cells.dtype == object and any_nested(cells.tolist())


def date_kind(column: Column) -> str | None:
    """If the texts are mostly dates, "date", or "date:FORMAT" where they are not in ISO 8601."""
    texts = _sample(column)
    if 2 * sum(bool(DATE.fullmatch(text)) for text in texts) <= len(texts):
        return None
    every = [text for text in column.categories or () if text.casefold() not in MISSING]
    formats = [*(day + clock for day, clock in product(DAYS, CLOCKS)), *map(str.strip, CLOCKS[1:])]
    kinds = ["date"] if all(map(read_date, texts)) else [f"date:{format}" for format in formats]
    fitting = [kind for kind in kinds if read_date(texts[0], kind)]
    kinds = [kind for kind in fitting if all(read_date(text, kind) for text in texts)]
    if fitting and not kinds:
        kind = max(fitting, key=lambda kind: sum(bool(read_date(text, kind)) for text in texts))
        odd = {text for text in texts if not read_date(text, kind)}
        advice = f"; write them all like {texts[0]!r}, or list the column as categorical"
        column.refuse(column.where(odd.__contains__), "dates of one format", advice)
    if len(kinds) > 1:
        kinds = [kind for kind in kinds if all(read_date(text, kind) for text in every)]
    if len({tuple(read_date(text, kind) for text in texts) for kind in kinds}) > 1:
        raise ValueError(
            f"column {column.name!r}: {texts[0]!r} may have the day or the month first; "
            f"give its kind (--kinds) as {' or '.join(map(repr, kinds))}"
        )
    return next(iter(kinds), None)


def text_kind(column: Column) -> str:
    """Whether a column of texts is best read as a "list", as "text" or as an "id"."""
    votes = Counter(kind_of(column.name, text) for text in _sample(column))
    if 5 * votes["list"] > votes.total() and votes["list"] > votes["text"]:
        return "list"
    return "text" if 2 * (votes["text"] + votes["list"]) > votes.total() else "id"


def is_too_varied(column: Column) -> bool:
    """Whether it has too many different texts to be one-hot encoded."""
    count = len(column.categories or ())
    return count > MAX_CATEGORIES or count > max(20, 0.9 * len(column.values))


def has_words(column: Column) -> bool:
    texts = _sample(column)
    return 2 * sum(" " in text or bool(SENTENCE.search(text)) for text in texts) > len(texts)


def count_recurring(column: Column) -> int:
    """How many values a column of whole numbers has, if they recur; or else 0."""
    values = column.values[~column.missing()]
    if (values != np.floor(values)).any():
        return 0
    return count if 2 * (count := len(np.unique(values))) <= len(values) else 0


def _sample(column: Column) -> list[str]:
    given = (text for text in column.categories or () if text.casefold() not in MISSING)
    return list(islice(given, SAMPLE))
