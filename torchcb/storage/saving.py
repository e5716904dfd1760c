"""Save an agent to a file, and load it anywhere."""

import glob
import zipfile
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn
from torch.utils.serialization import config

from torchcb.core.files import remove_abandoned, replacing
from torchcb.core.state import check_savable
from torchcb.data import Schema
from torchcb.storage.recipes import build, describe

#: `torchcb.storage.migrations` brings the state of earlier formats up to date.
FORMAT = 3
#: The settings that say how an agent explores, and not what it has learned.
EXPLORATION = {
    *("floor", "gamma", "gamma_scale", "optimism", "oracle_regret", "delta"),
    *("epsilon", "budget", "temperature", "scale", "draws"),
}


def save(agent: nn.Module, path: str | PathLike[str]) -> None:
    """Write the agent's settings and its whole state. An old file is replaced atomically."""
    if not isinstance(agent, nn.Module):
        raise ValueError(f"agent: expected an agent, got {agent!r:.60}")
    write(Path(path).expanduser(), agent)


def load(path: str | PathLike[str], module: nn.Module | None = None, **own: Any) -> Any:
    """The agent in a saved file or in a run's checkpoint, on the CPU, ready to continue.

    The file holds no code, so what you wrote yourself is passed again.

    Args:
        path: The file.
        module: A new instance of your own network, oracle or agent. The state is loaded into it.
        own: Your other parts, by the name of the argument that took each: `gamma=schedule`.
            Also `seed`, for a replica with its own draws, and new values for the agent's
            exploration settings, such as `floor=0.05`.
    """
    return rebuild(read(Path(path).expanduser()), path, module, own)


def rebuild(
    saved: dict[str, Any], path: str | PathLike[str], module: nn.Module | None, own: dict[str, Any]
) -> Any:
    """The agent in what `read` gave."""
    spare, own = [] if module is None else [module], dict(own)
    recipe, seed = saved["recipe"], own.pop("seed", None)
    settings = EXPLORATION & own.keys() & recipe["settings"].keys() if "class" in recipe else ()
    gaps = {name: {"own": name} for name in settings}

    def fill(name: str, gap: dict[str, Any]) -> Any:
        if name in own:
            return own.pop(name)
        if gap["module"] and spare:
            return spare.pop()
        keyword = "module" if gap["module"] and module is None else name
        raise ValueError(
            f"{keyword}: {path} was saved with your own {gap['own']}; "
            f"pass one, as in torchcb.load(path, {keyword}=...)"
        )

    schema = saved.get("schema", {})
    encoder = own.pop("encoder", None) if schema.get("encoder") else None
    if encoder is not None and "encoder" in recipe["settings"]:
        gaps["encoder"], own["encoder"] = {"own": "encoder"}, encoder
    elif encoder is None and isinstance(named := schema.get("encoder"), dict):
        fill("encoder", named | {"module": False})
    agent = build(recipe | {"settings": recipe["settings"] | gaps}, fill)
    if unused := ["module"] * len(spare) + list(own):
        raise ValueError(
            f"{unused[0]}: {path} has no place for one of your own, and no such exploration setting"
        )
    for name, tensor in (*agent.named_parameters(), *agent.named_buffers()):
        if name in saved["state"]:  # it may have been cast since it was built
            tensor.data = tensor.data.to(saved["state"][name].dtype)
    if "gamma" in settings and getattr(agent, "fences", None):  # "theorem" kept none
        for name, tensor in agent.fences.state_dict(prefix="fences.").items():
            saved["state"].setdefault(name, tensor)
    agent.load_state_dict(saved["state"])
    if schema:
        agent.schema = Schema.from_plain(schema, encoder)
    if seed is not None:
        agent.reseed(seed)
    return agent


def write(path: Path, agent: nn.Module, **more: Any) -> None:
    """Save the agent and `more`, for the file's owner alone: an agent may hold users' rows."""
    with getattr(agent, "mutex", nullcontext()):
        write_contents(path, contents_of(agent) | more)


def contents_of(agent: nn.Module) -> dict[str, Any]:
    """What its file holds. The tensors are the agent's own, so hold its mutex or copy them."""
    check_savable(agent)
    contents = {"format": FORMAT, "recipe": describe(agent), "state": agent.state_dict()}
    if isinstance(schema := getattr(agent, "schema", None), Schema):
        contents["schema"] = schema.plain()
    return contents


def write_contents(path: Path, contents: dict[str, Any]) -> None:
    remove_abandoned(path.parent, glob.escape(path.name))
    with replacing(path, private=True) as file:
        _dump(contents, file)
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise ValueError(
                "state_dict: expected tensors and Python's own values, which load safely, "
                f"got {', '.join(sorted(unsafe))}"
            )


def read(path: Path, previous: Path | None = None) -> dict[str, Any]:
    """What `write` wrote. If the file is damaged, the error points to the `previous` one."""
    with path.open("rb") as file:
        try:
            _verify(file)
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except MemoryError:
            raise
        except Exception as error:
            message = f"path: {path} is damaged, or torchcb did not write it"
            if previous and previous.exists():
                message += f"; to go back one checkpoint, rename {previous.name} to {path.name}"
            raise ValueError(message) from error
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError(f"path: torchcb did not write {path}")
    if saved["format"] not in range(1, FORMAT + 1):
        raise ValueError(f"path: {path} has format {saved['format']}; it needs a newer torchcb")
    return saved


def _dump(contents: dict[str, Any], file: BinaryIO) -> None:
    try:
        with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
            torch.save(contents, file)
    except RuntimeError as error:
        # When a write fails, torch's attempt to close the archive hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _verify(file: BinaryIO) -> None:
    """torch writes a checksum for each part of its archive, but never reads one."""
    with zipfile.ZipFile(file) as archive:
        # torch leaves a part that is marked as a folder unread, and so gives it any contents.
        if archive.testzip() or any(part.external_attr & 0x10 for part in archive.infolist()):
            raise zipfile.BadZipFile("a part does not match its checksum")
    file.seek(0)
