"""The torchcb command. It imports a subcommand, and so torch, only once one is named."""

import argparse
import gc
import os
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

COMMANDS = {
    "train": "play an agent against a table or a simulation, with a live dashboard",
    "sweep": "play a grid of problems, agents, options and seeds, here or on a Ray cluster",
    "report": "draw a sweep's regret curves, and write its tables",
    "evaluate": "estimate what a policy would have earned, from a log of decisions",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand. A mistake gets one line and status 1, unless TORCHCB_TRACEBACK is set."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("torchcb", description="Contextual bandits in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1]).command
    try:
        _load(command).main(arguments[1:])
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("TORCHCB_TRACEBACK"):
            raise
        print(f"torchcb {command}: error: {_one_line(error)}", file=sys.stderr)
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


def _one_line(error: Exception) -> str:
    """The message, and the place in the user's own code if it was raised from there."""
    message = " ".join(str(error).split())
    if not isinstance(error, ValueError | OSError):
        message = f"{type(error).__name__}: {message}"
    libraries = [str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib"))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, libraries)):
            return f"{message} ({path.name}, line {frame.lineno})"
    return message
