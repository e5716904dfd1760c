"""A log of one record a line, held as its text until a record is asked for."""

from pathlib import Path

import numpy as np

from torchcb.core.memory import check_memory
from torchcb.data.text import opened

#: The characters that are read at once.
BLOCK = 2**22


class Lines:
    """A file's lines, which are counted from 0. It may be gzipped.

    Attributes:
        text: The file in UTF-8, with a line feed after every line.
        starts: Where each line starts in `text`, and then where the last one ends.
    """

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.text, starts = path, bytearray(), [np.zeros(1, np.int64)]
        with opened(path, encoding) as file:
            while block := file.read(BLOCK).encode():
                size = len(self.text) + len(block)
                check_memory(str(path), "its text", size, "use a part of the file")
                starts.append(np.flatnonzero(np.frombuffer(block, np.uint8) == 10))
                starts[-1] += len(self.text) + 1
                self.text += block
        if not self.text.endswith(b"\n"):
            self.text += b"\n"
            starts.append(np.array([len(self.text)]))
        self.starts = np.concatenate(starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def span(self, first: int, stop: int) -> bytearray:
        """The lines from `first` up to `stop`, without the last line feed."""
        return self.text[self.starts[first] : self.starts[min(stop, len(self))] - 1]

    def blocks(self) -> list[tuple[int, int]]:
        """The `first` and `stop` of spans of about `BLOCK` bytes, which cover the file."""
        firsts = np.unique(self.starts.searchsorted(range(0, len(self.text), BLOCK), "right") - 1)
        return list(zip(firsts.tolist(), [*firsts[1:].tolist(), len(self)], strict=True))

    def error(self, line: int, cause: object) -> ValueError:
        return ValueError(f"{self.path}: line {line + 1}: {cause}")

    def refuse(self, lines: np.ndarray, cause: str) -> None:
        """Raise an error about the first of these lines, if there are any."""
        if len(lines):
            raise self.error(int(lines[0]), cause)
