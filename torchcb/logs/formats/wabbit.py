"""Vowpal Wabbit's text format for contextual bandits, with one line an event or several.

The labels are read at once, and every line is checked. Features are parsed as they are asked for.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchcb.core import Requests
from torchcb.core.checks import check_count
from torchcb.core.memory import check_memory
from torchcb.core.requests import MAX_ACTIONS, MAX_ENTRIES, plain
from torchcb.data import Column
from torchcb.logs.formats.lines import Lines
from torchcb.logs.formats.namespaces import NUMBER, as_action, from_text, read_number
from torchcb.logs.raw import RawRows

BLANK, SHARED, UNLABELLED, LABELLED = range(4)
#: What comes before a line's first bar.
HEAD = re.compile(rb"\n([^|\n]*)")
#: Most heads are one sound label, and perhaps a tag. Those are read together.
USUAL = re.compile(rb"(\d{1,9}:-?\d{1,20}(?:\.\d*)?:(?:0\.0{0,9}[1-9]\d*|1)) (?:'[!-~]* |[!-~]*)")
LABEL = re.compile(rf"\d+:{NUMBER.pattern}:(0?\.\d+|1\.?0*)|shared", re.ASCII)
#: Features with neither of these are sound: a colon before anything but a plain word or a number of
#: modest size, and a namespace with a scale.
DOUBTS = (
    re.compile(rb":(?!-?\d{1,20}\.?\d*(?:e-\d+|)[ |\n]|(?![nN][aA][nN]\b|[iI][nN][fF])[a-zA-Z])"),
    re.compile(rb"\|[^ |\n:]*:"),
)


class Label(NamedTuple):
    """What a line says before its features. `action` is -1 if it is no number."""

    kind: int
    action: int = -1
    cost: float = 0
    probability: float = 0
    #: The actions that it lists, if there are several.
    allowed: tuple[int, ...] = ()


def parse_vw(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """One event in Vowpal Wabbit's text format as a raw row and its actions, to pass to `act`.

    A lone line is a row, with no actions. Labels and tags are left out.
    """
    lines = [line for line in text.replace("\r", "").split("\n") if line.strip()]
    if not lines or not all("|" in line for line in lines):
        raise ValueError(f"text: expected lines with features after a '|', got {text!r:.60}")
    shared = len(lines) == 1 or read_label(lines[0].partition("|")[0]).kind == SHARED
    row = from_text(lines[0]) if shared else {}
    return row, [as_action(from_text(line)) for line in lines[shared:]]


def read_label(head: str) -> Label:
    """The label in what precedes a line's first bar."""
    before, _, rest = head.partition("\t") if "\t" in head else ("", "", head)
    words, ignored = rest.split(), before.split()
    if words and (words[-1].startswith("'") or not rest[-1].isspace()):  # a tag
        ignored.append(words.pop())
    if not words and (meant := list(filter(LABEL.fullmatch, ignored))):
        raise ValueError(
            f"expected a space after {meant[0]!r:.40}, which Vowpal Wabbit would not read as a "
            "label; if it is a tag, start it with '"
        )
    if words == ["shared"]:
        return Label(SHARED)
    observed, listed = None, []
    for word in words:
        action, *outcome = word.split(":")
        listed.append(int(action) if action.isdecimal() and len(action) < 10 else -1)
        if action == "shared" or len(outcome) not in ((2,) if listed[-1] < 0 else (0, 2)):
            raise ValueError(f"expected a label as action:cost:probability, got {head!r:.60}")
        if outcome:
            if observed:
                raise ValueError(f"expected one action with a cost, got {head!r:.60}")
            cost, chance = (
                read_number(outcome[0], "the cost"),
                read_number(outcome[1], "the probability"),
            )
            if not 1e-37 < chance <= 1:
                raise ValueError(f"expected a probability above 0 and at most 1, got {chance}")
            observed = listed[-1], cost, chance
    allowed = tuple(listed) if len(listed) > 1 else ()
    return Label(LABELLED, *observed, allowed) if observed else Label(UNLABELLED, allowed=allowed)


def read(lines: Lines, actions: Any, multiline: bool) -> dict[str, Any]:
    """The arguments of `Log`.

    Args:
        lines: The file.
        actions: For events of one line, K or the names of the actions from 1 to K.
        multiline: An event has a line for each action. Otherwise the file shows whether it has.
    """
    scan = _Scan(lines)
    if not len(scan.labelled):
        raise ValueError(
            f"{lines.path}: expected a label such as 1:0.5:0.25 on some line, got none"
        )
    filled = scan.kind != BLANK
    edges = np.flatnonzero(np.diff(filled, prepend=False, append=False))
    first, stop = edges[::2], edges[1::2]  # of each run of lines that are not blank
    if not multiline:
        labels = scan.labelled.searchsorted(stop) - scan.labelled.searchsorted(first)
        blocks = np.count_nonzero((labels <= 1) & (stop - first > 1))
        multiline = (scan.kind == SHARED).any() or (blocks > (labels > 1).sum() and not actions)
    if multiline and actions is not None:
        raise ValueError("actions: expected none for a log that has a line for each action")
    parts = _multiline(scan, first, stop) if multiline else _single_line(scan, actions)
    events = len(first) if multiline else int(filled.sum())
    outcome = {"reward": 0.0 - scan.cost, "propensity": scan.probability}
    return parts | outcome | {"unlabelled": events - len(scan.labelled)}


class _Scan:
    """The labels of a file whose lines are all sound.

    Attributes:
        kind: Each line's.
        labelled: The lines that have a cost. `action`, `cost` and `probability` are theirs.
        allowed: For the places in `labelled` of those that list actions, the lists.
    """

    def __init__(self, lines: Lines) -> None:
        self.lines, self.allowed, self._count = lines, dict[int, tuple[int, ...]](), 0
        kinds, outcomes = zip(*(self._block(*block) for block in lines.blocks()), strict=True)
        self.kind = np.concatenate(kinds)
        self.labelled = np.flatnonzero(self.kind == LABELLED)
        action, self.cost, self.probability = np.concatenate(outcomes).T.copy()
        self.action = action.astype(np.int64)

    def _block(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        parts = HEAD.split(b"\n" + self.lines.span(first, stop))
        heads, bodies = parts[1::2], parts[2::2]
        distinct = list(dict.fromkeys(heads))
        places = dict(zip(distinct, range(len(distinct)), strict=True))
        index = np.fromiter(map(places.__getitem__, heads), np.int64, len(heads))
        sizes = np.fromiter(map(len, bodies), np.int64, len(bodies))
        table, lists, faults = _read_labels(distinct)
        faults = [(heads.index(head), cause) for head, cause in faults]
        barless = (sizes == 0) & (table[index, 0] != BLANK)
        for line in np.flatnonzero(barless)[:1].tolist():
            cause = f"expected features after a '|', got {heads[line].decode()!r:.60}"
            faults.insert(0, (line, cause))
        for line in sorted(set(_doubtful(bodies, sizes))):
            try:
                plain(from_text(bodies[line].decode()), "its features")
            except ValueError as error:
                faults.append((line, str(error)))
                break
        if faults:
            line, cause = min(faults, key=lambda fault: fault[0])
            raise self.lines.error(first + line, cause)

        kind = table[index, 0].astype(np.int8)
        kind[(sizes > 0) & (kind == BLANK)] = UNLABELLED
        index = index[kind == LABELLED]
        if lists:
            listing = enumerate(map(lists.get, index.tolist()), self._count)
            self.allowed |= {place: allowed for place, allowed in listing if allowed}
        self._count += len(index)
        return kind, table[index, 1:]


def _read_labels(heads: list[bytes]) -> tuple[np.ndarray, dict[int, tuple[int, ...]], list[Any]]:
    """(n, 4) the numbers of each `Label`, the lists of allowed actions, and the first fault."""
    labels = [(match := USUAL.fullmatch(head)) and match[1] for head in heads]
    usual = np.fromiter(map(bool, labels), bool, len(heads))
    table, lists = np.full((len(heads), 4), float(LABELLED)), dict[int, tuple[int, ...]]()
    numbers = b":".join(filter(None, labels)).split(b":") if usual.any() else []
    table[usual, 1:] = np.fromiter(map(float, numbers), float, len(numbers)).reshape(-1, 3)
    for place in np.flatnonzero(~usual).tolist():
        try:
            label = read_label(text) if (text := heads[place].decode()).strip() else Label(BLANK)
        except ValueError as error:
            return table, lists, [(heads[place], str(error))]
        table[place] = label[:4]
        if label.allowed:
            lists[place] = label.allowed
    return table, lists, []


def _doubtful(bodies: list[bytes], sizes: np.ndarray) -> Iterator[int]:
    """The lines whose features have to be parsed, to know that they are sound."""
    yield from np.flatnonzero(sizes > 2 * MAX_ENTRIES).tolist()
    text, ends = b"\n".join([*bodies, b""]), (sizes + 1).cumsum()
    for doubt in DOUBTS if b":" in text else ():
        found = [match.start() for match in doubt.finditer(text)]
        yield from ends.searchsorted(found, "right").tolist()


def _single_line(scan: _Scan, actions: Any) -> dict[str, Any]:
    """Actions count from 1, or from 0 if the log has an action 0."""
    lines, low, high = scan.lines, scan.action.copy(), scan.action.copy()
    for place, allowed in scan.allowed.items():
        low[place], high[place] = min(allowed), max(allowed)
    base = int(not (low == 0).any())
    lines.refuse(scan.labelled[low < 0], "expected a whole number as each action")
    if actions is None:
        actions = min(int(high.max()) + 1 - base, MAX_ACTIONS)
        if actions < 2:
            raise ValueError(
                f"{lines.path}: it shows one action; pass actions (--actions), how many there are"
            )
    counted = isinstance(actions, int | np.integer)
    count = check_count("actions", actions) if counted else len(actions)
    if count > MAX_ACTIONS:
        raise ValueError(f"actions: expected at most {MAX_ACTIONS:,}, got {count:,}")
    wrong = high >= base + count
    lines.refuse(scan.labelled[wrong], f"expected actions from {base} to {base + count - 1}")
    names = list(map(str, range(base, base + count) if counted else actions))
    mask = None
    if scan.allowed:
        check_memory(str(lines.path), f"a mask of {count:,} actions", len(low) * count)
        mask = np.ones((len(low), count), bool)
        for place, allowed in scan.allowed.items():
            mask[place] = False
            mask[place, [action - base for action in allowed]] = True
    rows = RawRows(
        _Events(lines, scan.labelled, scan.labelled + 1, np.ones(len(low), bool)),
        np.arange(len(low)),
    )
    return {
        "features": rows,
        "action": Column("action", scan.action - base, names),
        "actions": names,
        "mask": mask,
    }


def _multiline(scan: _Scan, first: np.ndarray, stop: np.ndarray) -> dict[str, Any]:
    """The action is the line that has the cost, whatever number it gives."""
    lines, shared, apart = scan.lines, scan.kind[first] == SHARED, "a blank line between events"
    misplaced = np.setdiff1d(np.flatnonzero(scan.kind == SHARED), first, assume_unique=True)
    event = first.searchsorted(scan.labelled, "right") - 1
    second = scan.labelled[1:][np.diff(event) == 0]
    lines.refuse(
        misplaced[misplaced < second.min(initial=len(lines))],
        f"expected the shared line first, and {apart}",
    )
    lines.refuse(second, f"expected one cost in an event, and {apart}")
    sizes = stop - first - shared
    lines.refuse(first[sizes == 0], "expected a line for each action after the shared one")
    lines.refuse(
        first[sizes > MAX_ACTIONS], f"expected at most {MAX_ACTIONS:,} actions, and {apart}"
    )
    first, stop, shared = first[event], stop[event], shared[event]
    rows = RawRows(_Events(lines, first, stop, shared), np.arange(len(event)), sizes[event])
    return {"features": rows, "action": scan.labelled - first - shared}


@dataclass(eq=False)
class _Events:
    """Parses the events that run from the lines `first` up to `stop`."""

    lines: Lines
    first: np.ndarray
    stop: np.ndarray
    shared: np.ndarray

    def __call__(self, events: np.ndarray) -> Requests:
        requests, known = Requests([], []), dict[str, Any]()
        for event in events.tolist():
            lines = self.lines.span(self.first[event], self.stop[event]).decode().split("\n")
            requests.rows.append(from_text(lines.pop(0)) if self.shared[event] else {})
            bodies = [line[line.index("|") :] for line in lines]
            known |= {body: as_action(from_text(body)) for body in bodies if body not in known}
            requests.actions.append([known[body] for body in bodies])
        return requests
