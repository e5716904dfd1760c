"""What the command line asks of every section."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """The subjects to time, and how much work to give them.

    Attributes:
        only: The names of the subjects; all of them if it is empty.
        scale: Multiplies the counts of rounds, rows and repeats.
        patience: Multiplies the time that a cell may take.
        workers: The number of a grid's cells that run at once.
        tables: Files for the section "tables".
    """

    only: tuple[str, ...] = ()
    scale: float = 1.0
    patience: float = 1.0
    workers: int = 2
    tables: tuple[Path, ...] = ()

    def count(self, usual: int) -> int:
        return max(1, round(usual * self.scale))

    def wants(self, subject: str) -> bool:
        """Whether the subject is named in full, or by one of the parts between its commas."""
        return not self.only or bool({subject, *subject.split(", ")} & set(self.only))
