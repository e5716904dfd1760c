"""Turn a cell into tokens: stable hashes of its column and its value, with no vocabulary."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from itertools import chain
from typing import Any, Self

import numpy as np

from torchcb.core.memory import check_memory
from torchcb.core.tokens import number_token, token
from torchcb.data.columns import MISSING, TRUTHS, as_text, read_number

#: Tokens, each with its weight.
Bag = Sequence[tuple[int, float]]
KINDS = ("number", "category", "id", "list", "text", "date")
#: The most tokens of a row or an action. A text gives at most `MAX_WORDS` of them.
MAX_TOKENS, MAX_WORDS = 4096, 256
SEPARATOR = re.compile(r"[|;]")
#: Chinese, Japanese and Thai put no spaces between words, so each character counts as one.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
SENTENCE = re.compile(rf"[^\W\d]\S*\s+\S+\s+\S|[{UNSPACED}]{{4}}")
#: A column of this name is text, however short a cell of it is.
TEXT_NAME = re.compile(
    r"(.*[ _.-])?(text|query|prompt|message|question|title|subject|description|body|comment)", re.I
)
DATE_PARTS = ("weekday", "weekend", "month", "year", "day", "hour", "quarter of the day")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


def bag_of(column: str, cell: Any, kind: str | None = None) -> Bag:
    """The tokens of a plain cell. With no kind, what the cell holds decides."""
    if cell is None:
        return ()
    if isinstance(cell, dict):
        return [pair for key, part in cell.items() for pair in bag_of(f"{column}.{key}", part)]
    if isinstance(cell, list):
        return _of_list(column, cell)
    if type(cell) is float and kind in (None, "number") and not cell.is_integer():
        return ((number_token(column), cell),)
    short = not isinstance(cell, str) or len(cell) < 200
    return (_of_short_value if short else _of_value)(column, cell, kind)


def text_of(column: str, cell: Any, kind: str | None = None) -> str:
    """What a plain cell adds to its row's text."""
    if isinstance(cell, dict):
        return joined(text_of(key, part) for key, part in cell.items())
    if isinstance(cell, str) and (kind or kind_of(column, cell)) == "text":
        return cell.strip()
    return ""


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


@lru_cache(2**12)
def _is_text_name(column: str) -> bool:
    return bool(TEXT_NAME.fullmatch(column))


def kind_of(column: str, text: str) -> str:
    """Whether one cell's text is a number, a date, a list, free text or an id."""
    if _is_text_name(column):
        return "text"
    if text.isalpha() and text.isascii() and len(text) > 4:  # most cells end here
        return "id"
    if (number := read_number(text)) is not None and abs(number) <= 1e50:
        return "number"
    if ISO_DATE.fullmatch(text):
        return "date"
    if SEPARATOR.search(text) and max(part.count(" ") for part in SEPARATOR.split(text)) < 4:
        return "list"
    return "text" if SENTENCE.search(text[:200]) else "id"


def read_date(text: str, kind: str = "date") -> datetime | None:
    """A date in the `strptime` format that follows a colon in the kind, or else in ISO 8601."""
    if format := kind.partition(":")[2]:
        with suppress(ValueError):
            return datetime.strptime(text, format)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return None


def _of_value(column: str, cell: str | float, kind: str | None) -> Bag:
    if not (text := str(cell).lower() if isinstance(cell, bool) else as_text(cell)):
        return ()
    if text.lower() in ("true", "false"):
        text = text.lower()
    whole = token(column, text), 1.0
    match kind or kind_of(column, text):
        case "number":
            number = TRUTHS.get(text, read_number(text))
            if number is None or abs(number) > 1e50:
                raise ValueError(f"column {column!r}: expected a number, got {cell!r:.40}")
            pair = () if math.isnan(number) else ((number_token(column), number),)
            # A whole number may be a quantity or an id, so it is both.
            exact = token(column, text.removesuffix(".0")), 1.0
            return (*pair, exact) if not kind and number.is_integer() else pair
        case "list":
            return _shared(column, SEPARATOR.split(text))
        case "text":
            return _shared(column, WORD.findall(text.casefold())[:MAX_WORDS])
        case found if found.startswith("date"):
            if date := read_date(text, found):
                return _of_date(column, date)
            if text.casefold() in MISSING:
                return ()
            if kind:
                raise ValueError(f"column {column!r}: expected a date, got {cell!r:.40}")
    return (whole,)


_of_short_value = lru_cache(2**16, typed=True)(_of_value)


def _of_date(column: str, date: datetime) -> Bag:
    """The parts are those that were written, in whatever time zone that was."""
    parts = date.weekday(), date.weekday() > 4, date.month, date.year, date.toordinal()
    timed = date.time() != time.min  # a data frame gives a plain date as its midnight
    named = zip(DATE_PARTS, (*parts, date.hour, date.hour // 6) if timed else parts, strict=False)
    return [(token(f"{column}.{name}", str(part)), 1.0) for name, part in named]


def _of_list(column: str, entries: list[Any]) -> Bag:
    """Floats are a vector, whose places are columns. Anything else is a set of tags."""
    if any(isinstance(entry, float | dict | list) for entry in entries):
        kinds = ["number" if type(entry) in (int, float) else None for entry in entries]
        bags = map(bag_of, (f"{column}.{place}" for place in range(len(entries))), entries, kinds)
        return list(chain.from_iterable(bags))
    return _shared(column, [str(entry) for entry in entries if entry is not None])


def _shared(column: str, values: list[str]) -> Bag:
    """n different values weigh 1 / sqrt(n) each, so that a long list counts like one value."""
    distinct = dict.fromkeys(filter(None, map(as_text, values)))
    return [(token(column, value), len(distinct) ** -0.5) for value in distinct]


@dataclass(eq=False)
class Bags:
    """Many bags of tokens, end to end, with one entry of padding after the last."""

    tokens: np.ndarray
    values: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, bags: Sequence[Bag], place: str) -> Self:
        sizes = np.fromiter(map(len, bags), np.int64, len(bags))
        if sizes.max(initial=0) > MAX_TOKENS:
            raise ValueError(
                f"{place}: expected at most {MAX_TOKENS:,} tokens, got {sizes.max():,}"
            )
        pairs = np.fromiter(chain(*bags, [(0, 0.0)]), "i8, f8")
        return cls(pairs["f0"].copy(), pairs["f1"].copy(), sizes.cumsum() - sizes, sizes)

    def take(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the weights of the (...) bags, padded with 0: each (..., n)."""
        sizes = self.sizes[index][..., None]
        steps = np.arange(most := sizes.max(initial=0))
        request = f"{sizes.size:,} rows or actions of up to {most:,} tokens"
        check_memory("rows", request, 64 * sizes.size * most, "act on fewer at a time")
        places = np.where(steps < sizes, self.starts[index][..., None] + steps, -1)
        return self.tokens[places], self.values[places]
