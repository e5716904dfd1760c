"""The folder of one run, and the files in it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from torchcb.core.files import locking, remove_abandoned, replacing
from torchcb.monitoring.events import PREFIX

CHECKPOINT, CONFIG, CURVES, RESULT = "checkpoint.pt", "config.yaml", "curves.csv", "result.json"
PREVIOUS = "previous.checkpoint"
EVENTS = f"{PREFIX}.*"


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e3, which PyYAML takes for text and other readers for a number."""


_Dumper.add_implicit_resolver("!number", re.compile(r"^[-+.\d][\w.+-]*$"), list("-+.0123456789"))


def new_folder(name: str) -> Path:
    """Make runs/NAME-1, or the first of runs/NAME-2, ... that is free."""
    for number in count(1):
        try:
            (path := Path("runs", f"{name}-{number}")).mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


def locked(path: Path) -> AbstractContextManager:
    """Make the folder if need be, and keep other processes out of it."""
    if path.is_file():
        raise ValueError(f"out: expected a folder, got the file {path}")
    path.mkdir(parents=True, exist_ok=True)
    return locking(path, f"out: another process is running in {path}")


class RunFolder:
    """A run's folder. Its logs only grow, so a checkpoint records how long each one is."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()  # the working directory may change during the run
        self.checkpoint, self.curves = path / CHECKPOINT, path / CURVES
        self.previous = path / PREVIOUS

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder for this process, unless that would overwrite another run."""
        with locked(self.path):
            played = bool(self._logs()) or (self.path / RESULT).exists()
            if not resume and (played or self.checkpoint.exists() or (self.path / CONFIG).exists()):
                raise ValueError(f"out: {self.path} holds a run; resume it, or name a new folder")
            if played and not self.checkpoint.exists():
                raise ValueError(f"resume: {self.path} holds a run, but not its {CHECKPOINT}")
            for name in (CHECKPOINT, CONFIG, RESULT):
                remove_abandoned(self.path, name, locked=True)
            yield

    def log_sizes(self) -> dict[str, int]:
        """The length of each log, once that much of it is safely on disk."""
        for path in self._logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        return {path.name: path.stat().st_size for path in self._logs()}

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop what was written after a checkpoint. The resumed run writes it again."""
        for path in self._logs():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        (self.path / RESULT).unlink(missing_ok=True)

    def write_config(self, config: Mapping[str, Any]) -> None:
        with replacing(self.path / CONFIG) as file:
            yaml.dump(
                dict(config), file, _Dumper, encoding="utf-8", allow_unicode=True, sort_keys=False
            )

    def write_result(self, result: Mapping[str, Any]) -> None:
        with replacing(self.path / RESULT) as file:
            file.write(json.dumps(result, indent=2).encode() + b"\n")

    def _logs(self) -> list[Path]:
        return [*self.path.glob(EVENTS), *self.path.glob(CURVES)]
