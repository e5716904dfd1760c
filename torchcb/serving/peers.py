"""Learn from the logs of other ledgers as they grow, each line once."""

import hashlib
import logging
from itertools import islice
from pathlib import Path

from torchcb.serving import journal
from torchcb.serving.named import is_named
from torchcb.serving.pending import Batch, joined
from torchcb.serving.store import Store


class Peer:
    """Another ledger's log. It is known by its first line, so it may move or be a copy."""

    def __init__(self, log: Path, own: Path | None) -> None:
        self.log, self.own, self.trouble = log, own, ""

    def read(self, store: Store, limit: int, round: int) -> bool:
        """Make events of its next lines, as if of `round`. Returns whether more may wait."""
        try:
            name, lines, size = self._next(store, limit, round)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            if self.trouble != (trouble := f"{type(error).__name__}: {error}"):
                logging.getLogger(__name__).warning("Cannot follow %s now. %s", self.log, trouble)
            self.trouble = trouble
            return False
        self.trouble = ""
        if lines:
            with store.transaction(sync=False) as state:
                store.teach(joined(lines))
                state.places[name] = size
        return len(lines) == limit

    def _next(self, store: Store, limit: int, round: int) -> tuple[str, list[Batch], int]:
        """The log's name, the decisions on its next lines, and the byte at which those end."""
        if not self.log.stat().st_size:
            return "", [], 0
        if (name := _name(self.log)) and self.own and name == _name(self.own):
            raise ValueError("it is this ledger's own log, or began as a copy of it")
        start = store.state.places.get(name, 0)
        texts = list(islice(journal.whole_lines(self.log, start), limit if name else 0))
        lines = [journal.parse_line(text, round)[0] for text in texts]
        if not all(is_named(line.layout) for line in lines):
            raise ValueError("it holds encoded rows, and not raw rows with named actions")
        return name, lines, start + sum(map(len, texts))


def _name(log: Path) -> str:
    first = next(journal.whole_lines(log), b"")
    return hashlib.blake2b(first, digest_size=8).hexdigest() if first else ""
