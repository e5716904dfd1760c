"""Decide what each column of a table holds: numbers, or categories."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

#: How people write a missing value, in any letter case; and a missing number.
UNKNOWN = {"?", "#n/a", "n/a", "<na>", "na", "nan", "null", "\\n"}
MISSING = UNKNOWN | {"", "-", "--", ".", "none"}
TRUTHS = {"false": 0.0, "true": 1.0}
#: A number with a decimal comma, separators, a currency, a percent sign or a short unit.
NUMBER_LIKE = re.compile(r"[^\w<>]{0,3}\d[\d.,'\s]*([eE][-+]?\d+)?(\W{0,2}|\s[^\W\d]{1,3})")
#: A plain number's sign, whole part and decimals, without the zeros that pad them.
PADDED = re.compile(r"(?:\+|(-))?0*(0|[1-9]\d*)(?:\.(\d*[1-9])?0*)?")
#: Such as 12kg or USD 12. A few of them are categories, as 3G and 4G are.
MEASURE, FEW_MEASURES = re.compile(r"([A-Z]{3} |[<>~] ?)?-?\d[\d.,]* ?[^\d\s]{0,8}"), 10
#: A scale such as 1, 2, 3, more has few levels, and each has this share of the rows or more.
FEW_LEVELS, COMMON_LEVEL = 12, 0.005
#: What Excel, Sheets and Calc save for a formula that failed, in several languages.
FORMULA_ERROR = re.compile(
    r"#[¡¿]?(REF|VALUE|DIV/0|NAME|NUM|NULL?|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR"
    r"|BEZUG|WERT|ZAHL|VALEUR|NOM|NOMBRE|VALOR|NULO|RIF|VALORE|NOME|NÚM)[!?]"
    r"|#(NV|N/D|GETTING_DATA)|Err:5\d\d"
)
#: A month's name or its short form, but not "Market" or "Octane".
MONTH = (
    r"jan(u[a-z]*)?|feb(r[a-z]*)?|mar(ch)?|apr(il)?|may|ju[nl][eiy]?|aug(ust)?|sept?|oct(ob[a-z]*)?"
    r"|(sept|nov|dec)(emb[a-z]*)?"
)
#: Such as 2024-01-31, 31.1.24, 2024-01, 31 Jan 2024, Jan-24, Jan 31, 2024 or 23:59.
DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|(19|20)\d\d[-/](0\d|1[012])"
    rf"|(\d\d?\W{{0,2}})?({MONTH})\W{{1,2}}[\d, ]{{2,8}}"
    r"|\d\d?:\d\d(:\d\d)?( ?[ap]m)?)(,?[ T]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Column:
    """Numbers, with NaN where one is missing; or indices into `categories`, where "" is missing.

    Numbers may come with the `cells` that they were read from, for a message to quote.
    """

    name: str
    values: np.ndarray
    categories: list[str] | None = None
    cells: np.ndarray | None = None

    def missing(self) -> np.ndarray:
        if self.categories is None:
            return np.isnan(self.values)
        return self.values == (self.categories.index("") if "" in self.categories else -1)

    def where(self, test: Callable[[str], bool]) -> np.ndarray:
        """True for the rows whose category passes the test."""
        return np.array(list(map(test, self.categories or ())), dtype=bool)[self.values]

    def refuse(self, rows: np.ndarray, expected: str, advice: str = "") -> None:
        """Raise an error about the first of `rows` that is True, if there is one."""
        if rows.any():
            row = int(rows.argmax())
            raise ValueError(
                f"column {self.name!r}: expected {expected}, "
                f"got {self._quote(row)} in row {row + 1}{advice}"
            )

    def _quote(self, row: int) -> str:
        cell = self.values[row].item()
        if self.categories is not None:
            cell = self.categories[cell]
        elif np.isnan(cell) and self.cells is not None:
            if self.cells[row] is np.ma.masked:
                cell = ""
            elif self.cells.dtype.kind != "f":
                cell = as_text(self.cells[row])
        return "an empty cell" if cell == "" else f"{cell!r:.40}"


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_named(table: Any) -> bool:
    """Whether it is a data frame or a mapping, whose columns have names."""
    return isinstance(table, Mapping) or hasattr(table, "columns")


def as_columns(table: Any, role: str = "features") -> dict[str, np.ndarray]:
    """The columns of a data frame, a mapping of names to arrays, or a 2-D array."""
    if is_named(table):
        names = table if isinstance(table, Mapping) else table.columns
        return {str(name): as_cells(table[name]) for name in names}
    cells = as_array(table)
    if cells.ndim != 2:
        raise ValueError(f"{role}: expected shape (rows, columns), got {cells.shape}")
    return {str(index): column for index, column in enumerate(cells.T)}


def as_cells(values: Any) -> np.ndarray:
    """One column, in which a list is one cell."""
    if isinstance(values, list | tuple) and any_nested(values):
        return np.fromiter(values, object, len(values))
    return as_array(values)


def any_nested(cells: Iterable[Any]) -> bool:
    """Whether any of the cells is a list or a record."""
    nested = list, tuple, set, dict, np.ndarray
    return any(issubclass(kind, nested) for kind in set(map(type, cells)))


def as_array(values: Any) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asanyarray(values)
    if array.dtype.kind == "M":  # in nanoseconds, its cells would be whole numbers
        return array.astype("datetime64[us]", copy=False)
    # A data frame's column of whole numbers with gaps comes as floats, which round long ids.
    foreign = hasattr(values, "to_list") and not isinstance(values.dtype, np.dtype)
    if foreign and array.dtype == np.float64 and are_long(array).any():
        return np.array(values.to_list(), dtype=object)
    # Among texts, NumPy would spell a missing value as the text "nan", and 1 as "1.0".
    mixed = array.dtype.kind == "U" and isinstance(values, list | tuple)
    return np.array(values, dtype=object) if mixed else array


def find(name: str, names: Collection[str], role: str) -> str:
    """The column that `name` means, apart from letter case and surrounding spaces."""
    return name if name in names else find_all(name, names, role)[0]


def find_all(wanted: str | Iterable[str], names: Collection[str], role: str) -> list[str]:
    """`find` for one name or many."""
    exact, loose, found = set(names), defaultdict(list), []
    if not exact.issuperset(wanted := as_list(wanted)):
        for name in names:
            loose[_plain(name)].append(name)
    for name in wanted:
        if len(matches := [name] if name in exact else loose[_plain(name)]) != 1:
            every = list(names)
            shown = ", ".join(every if len(every) <= 20 else [*every[:12], "...", *every[-5:]])
            raise ValueError(f"{role}: expected one column named {name!r} among {shown}")
        found += matches
    return found


def among(wanted: Iterable[str], names: Iterable[str]) -> set[str]:
    """The columns that any of `wanted` may mean. Unlike `find_all`, it refuses nothing."""
    loose = set(map(_plain, wanted))
    return {name for name in names if _plain(name) in loose}


def as_list(wanted: str | Iterable[str]) -> list[str]:
    """One name or many."""
    return [wanted] if isinstance(wanted, str) else list(wanted)


def parse(name: str, cells: np.ndarray, categorical: bool = False) -> Column:
    """Numbers if all the cells are numbers or missing, or else categories in order of appearance.

    A column that is mostly like numbers but is not numeric is refused, unless it is a scale of a
    few common levels, or `categorical`.
    """
    if cells.ndim != 1:
        raise ValueError(f"column {name!r}: expected one value a row, got shape {cells.shape}")
    if not categorical and (numbers := read_numbers(cells)) is not None:
        return Column(name, numbers, cells=cells)
    column = _categories(name, cells)
    if not categorical:
        refuse_near_numbers(column)
    return column


def factorise(cells: Any) -> tuple[np.ndarray, list[Any]]:
    """Each cell's index among the different cells, and those. A gap is None or NaN."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufM" and not np.ma.is_masked(cells):
        distinct, codes = np.unique(np.asarray(cells), return_inverse=True)
        return codes, distinct.tolist()
    raw = cells.tolist() if isinstance(cells, np.ndarray) else cells
    keys = raw if set(map(type, raw)) <= {str, type(None)} else list(map(_key, raw))
    firsts = dict(zip(keys, raw, strict=True))
    index = dict(zip(firsts, range(len(firsts)), strict=True))
    return np.fromiter(map(index.__getitem__, keys), np.int64, len(keys)), list(firsts.values())


def _key(cell: Any) -> str:
    """As keys, True and 1 would be the same, two NaN would differ, and a list cannot be one."""
    return repr(cell.tolist() if isinstance(cell, np.ndarray | Tensor) else cell)


def read_numbers(cells: np.ndarray) -> np.ndarray | None:
    """The cells in float64, with NaN for a missing one; None if any is not a number."""
    if cells.dtype.kind in "biuf":
        return np.ma.filled(cells.astype(np.float64, copy=False), np.nan)
    numbers = []
    for cell in cells.tolist():
        if (number := read_number(cell if isinstance(cell, str) else as_text(cell))) is None:
            return None
        numbers.append(number)
    return np.array(numbers, dtype=np.float64)


def read_number(text: str) -> float | None:
    """The number that a text spells: NaN for a missing one, and None for a word."""
    try:
        return None if "_" in text else float(text)  # Python would read "3_1" as 31
    except ValueError:
        return np.nan if text.strip().casefold() in MISSING else None


def is_number(text: str) -> bool:
    """Whether a text spells a finite number, and not a word or a gap."""
    return (number := read_number(text)) is not None and math.isfinite(number)


def as_text(cell: Any) -> str:
    """The category that a cell stands for; "" for a missing one."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    text = str(cell)
    return "" if text in ("None", "nan", "<NA>", "NaT") else text.removesuffix(".0")


def spelling(text: str) -> str:
    """What "Yes", "yes." and "yes" have in common, or "01.10" and "1.1"."""
    if number := PADDED.fullmatch(text := _plain(text)):
        text = "{}{}.{}".format(*number.groups(""))
    return text.rstrip(".")


def refuse_respellings(
    column: Column, remedy: str = "list the column as categorical", letters: bool = False
) -> None:
    """Refuse a "Yes" or a "yes." among "yes", where each text would stand for another thing.

    Codes of one letter often do differ by case, so "A" among "a" is refused only with `letters`.
    """
    spellings: dict[str, str] = {}
    for index, text in enumerate(column.categories or ()):
        loose = spelling(text)
        doubtful = len(loose) > 1 or loose.isdecimal() or (letters and loose.isalpha())
        if doubtful and (first := spellings.setdefault(loose, text)) != text:
            advice = f"; if they do differ, {remedy}"
            column.refuse(column.values == index, f"the one spelling {first!r}", advice)


def refuse_rounded_ids(name: str, cells: np.ndarray) -> None:
    """Refuse ids that come as floats, if several of them may have become one."""
    if cells.dtype.kind == "f":
        column = parse(name, cells)
        advice = "; give long ids as text"
        column.refuse(are_long(column.values), "an id that float64 holds exactly", advice)


def are_long(numbers: np.ndarray) -> np.ndarray:
    """True where float64 cannot tell a whole number from the next."""
    return np.abs(numbers) >= 2.0**53


def refuse_formula_errors(column: Column) -> None:
    """Refuse a "#REF!" where a label or an action should be."""
    if column.categories is not None:
        errors = column.where(lambda text: bool(FORMULA_ERROR.fullmatch(text)))
        column.refuse(errors, "a value", "; mend the spreadsheet's formula, or delete the row")


def refuse_doubtful_actions(
    column: Column, remedy: str = "list the column as categorical", scales: bool = False
) -> None:
    """Refuse what would become an action by mistake: "NA", a respelling, a word among numbers.

    With `scales`, that word may be a level, as in 1, 2, 3, more.
    """
    if column.categories is not None:
        refuse_formula_errors(column)
        unknown = column.where(lambda text: text.casefold() in UNKNOWN)
        column.refuse(unknown, "a known value", f"; if that is one, {remedy}")
        refuse_respellings(column, remedy, letters=True)
        numbers = set(filter(is_number, column.categories))
        if _are_most(numbers, counts := _counts(column)) and not (scales and _is_scale(counts)):
            words = column.where(lambda text: text != "" and text not in numbers)
            column.refuse(words, "a number like the rest", f"; if that is an action, {remedy}")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _categories(name: str, cells: np.ndarray) -> Column:
    raw = cells.tolist()
    kinds = set(map(type, raw))
    if any(issubclass(kind, list | dict | np.ndarray) for kind in kinds):
        raise ValueError(
            f"column {name!r}: expected one number or text a row, got lists or records; "
            "give each entry a column of its own, or drop the column"
        )
    if len(kinds - {type(None)}) > 1:  # as keys, True and 1 would be the same
        raw = list(map(as_text, raw))
    index: dict[str, int] = {}
    codes = {cell: index.setdefault(as_text(cell), len(index)) for cell in dict.fromkeys(raw)}
    return Column(name, np.fromiter(map(codes.__getitem__, raw), np.int64, len(raw)), list(index))


def _counts(column: Column) -> dict[str, int]:
    """How many rows each category has."""
    return dict(zip(column.categories or (), np.bincount(column.values).tolist(), strict=True))


def _are_most(texts: Collection[str], counts: Mapping[str, int]) -> bool:
    """Whether these are most of the counted texts, by their variety or by their rows."""
    rows = sum(counts[text] for text in texts)
    return 2 * len(texts) > len(counts) or 2 * rows > sum(counts.values())


def _is_scale(counts: Mapping[str, int]) -> bool:
    """Whether these texts are a few common levels, as 1, 2, 3, more and 0, 1, 2, 5+ are.

    A "$5" or a "1,500" is no level, but a number that was saved with its format.
    """
    given = {text: rows for text, rows in counts.items() if text.casefold() not in MISSING}
    words = (text.removesuffix("+") for text in given)
    return (
        len(given) <= FEW_LEVELS
        and min(given.values()) >= max(2, COMMON_LEVEL * sum(given.values()))
        and not any(
            (NUMBER_LIKE.fullmatch(word) and not is_number(word)) or FORMULA_ERROR.fullmatch(word)
            for word in words
        )
    )


def refuse_near_numbers(column: Column) -> None:
    """Refuse texts that are mostly dates or like numbers."""
    first = islice(_counts(column).items(), 10_000)
    given = {text: rows for text, rows in first if text.casefold() not in MISSING}
    if _are_most(dates := set(filter(DATE.fullmatch, given)), given):
        advice = "; write them in one way, such as 2024-01-31, or list the column as categorical"
        column.refuse(column.where(dates.__contains__), "dates of one format", advice)
    alike = {text for text in given if NUMBER_LIKE.fullmatch(text) or read_number(text) is not None}
    measures = set(filter(MEASURE.fullmatch, given))
    alike |= measures if len(measures) > FEW_MEASURES else set()
    if _are_most(alike, given) and not _is_scale(given):
        advice = "; write plain numbers such as 1234.5, or list the column as categorical"
        words = column.where(lambda text: read_number(text) is None)
        column.refuse(words, "a number like the rest", advice)
