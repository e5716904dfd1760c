"""The torchcb command. It imports a subcommand, and so torch, only once one is named."""

import argparse
import gc
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torchcb.cli.options import refuse_unknown

COMMANDS = {
    "train": "play an agent against a table or a simulation, with a live dashboard",
    "sweep": "play a grid of problems, agents, options and seeds, here or on a Ray cluster",
    "report": "draw a sweep's regret curves, and write its tables",
    "evaluate": "estimate what a policy would have earned, from a log of decisions",
    "serve": "put a live agent behind HTTP, with its log and its dashboard",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. An error gets status 1 and one line, below the user's own frames.

    Set TORCHCB_TRACEBACK for the whole traceback.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("torchcb", description="Contextual bandits in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1]).command
    try:
        if command == "train":
            refuse_unknown(arguments[1:])
        _load(command).main(arguments[1:])
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("TORCHCB_TRACEBACK"):
            raise
        frames = _own_frames(error)
        sys.stderr.writelines(traceback.format_list(frames))
        print(f"torchcb {command}: error: {_one_line(error, frames)}", file=sys.stderr)
        return 1
    return 0


def _load(command: str) -> ModuleType:
    """Import it with the garbage collector off, which would spend a second on torch and Lightning.

    Freezing then keeps the collector off those objects in forked workers and at exit.
    """
    gc.disable()
    try:
        return import_module(f"torchcb.cli.{command}")
    finally:
        gc.freeze()
        gc.enable()


def _one_line(error: BaseException, frames: list[traceback.FrameSummary]) -> str:
    """The message, the place in the user's own code, and any note on what has been kept."""
    message = str(error)
    if not isinstance(error, ValueError | OSError | argparse.ArgumentError):
        message = f"{type(error).__name__}: {message}"
    if frames:
        message += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    for note in getattr(error, "__notes__", ()):
        message = f"{message.removesuffix('.')}; {note}"
    return " ".join(message.split())


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The part of the traceback, or else of its cause's, that lies in the user's own code."""
    libraries = [str(Path(__file__).parents[1]), sysconfig.get_path("stdlib")]
    libraries += [*site.getsitepackages(), site.getusersitepackages()]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if (path := Path(frame.filename)).is_file() and not any(map(path.is_relative_to, libraries))
    ]
    return frames or (_own_frames(error.__cause__) if error.__cause__ else [])
