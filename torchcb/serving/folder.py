"""The files in a ledger's folder, and what to say when one is missing."""

import os
from pathlib import Path
from typing import Any

from torchcb.core.files import naming
from torchcb.storage import saving
from torchcb.storage.migrations import ledger as migration

CHECKPOINT, PREVIOUS, LOG, DATABASE = "checkpoint.pt", "previous.pt", "log.jsonl", "ledger.sqlite"


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut. Windows cannot open a folder to do so."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with naming(folder):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def has_files(folder: Path) -> bool:
    """A start that failed leaves an empty log and empty tables, which do not count."""
    log = folder / LOG
    return (folder / CHECKPOINT).exists() or (log.exists() and log.stat().st_size > 0)


def without_checkpoint(folder: Path) -> str:
    """What to say of a folder that has no checkpoint."""
    if (folder / PREVIOUS).exists():
        return f"{folder} lacks its {CHECKPOINT}; rename {PREVIOUS} to it, which loses nothing"
    advice = f"; if there was one, put its {CHECKPOINT} back" * (folder / DATABASE).exists()
    return f"there is no ledger in {folder}{advice}"


def read_checkpoint(folder: Path) -> dict[str, Any]:
    saved = saving.read(folder / CHECKPOINT, folder / PREVIOUS)
    if "ledger" not in saved:
        raise ValueError(f"folder: {folder} holds an agent, but no ledger")
    if not (migration.is_old(saved["ledger"]) or (folder / DATABASE).exists()):
        raise ValueError(f"folder: {folder} lacks its {DATABASE}; put it back")
    return saved
