"""torchcb serve"""

import gc
import hashlib
import os
import secrets
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import torch

from torchcb.agents import Agent
from torchcb.bandit import Bandit
from torchcb.cli.options import tensorboard_line
from torchcb.serving.folder import CHECKPOINT, DATABASE, LOG, PREVIOUS, has_files
from torchcb.serving.ledger import Ledger
from torchcb.storage.saving import load, save

#: The settings of a new folder. A used one keeps its own, apart from those that are given.
DEFAULTS = {"window": 600.0, "default": 0.0, "explore": 0.2, "capacity": 1_000_000}
#: Each agent that --replace took out of service, and the digest of the file that went live last.
RETIRED, ORIGIN = "retired-{}.pt", "origin.sha256"
NEEDED = ("fastapi", "prometheus_client", "uvicorn")


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchcb serve",
        description="Put a live agent behind HTTP: POST /decide and /reward, and GET /health, "
        "/metrics and /openapi.json. An empty folder starts a Bandit(), and a used one continues.",
    )
    add = parser.add_argument
    add("folder", metavar="DIR", help="holds the agent, the pending decisions and the log")
    add("--agent", metavar="FILE", help="start from a saved agent or a run's checkpoint.pt")
    add("--replace", action="store_true", help="put --agent live in a folder that has another")
    add("--host", default="127.0.0.1", help="any but loopback needs a token in TORCHCB_TOKEN")
    add("--port", type=int, default=8000, metavar="N", help="by default 8000; 0 picks a free one")
    add("--seed", type=int, help="fixes a new agent's draws; by default, replicas differ")
    add("--follow", nargs="+", default=[], metavar="LOG", help="other replicas' logs to learn from")
    add("--skip-errors", action="store_true", help="in a used folder, go on where learning raises")
    add = parser.add_argument_group("Settings that the folder keeps").add_argument
    for name, kind, metavar, purpose in (
        ("window", float, "SECONDS", "how long a decision waits for its rewards"),
        ("default", float, "REWARD", "the reward of a decision that gets none"),
        ("explore", float, "SHARE", "the share of decisions that are drawn uniformly"),
        ("capacity", int, "N", "the most pending decisions"),
    ):
        add(f"--{name}", type=kind, metavar=metavar, help=f"{purpose}; at first {DEFAULTS[name]:,}")
    return parser


def main(arguments: list[str]) -> None:
    options = make_parser().parse_args(arguments)
    if not all(map(find_spec, NEEDED)):
        raise ValueError("it needs FastAPI; in torchcb's folder, run pip install '.[serve]'")
    from torchcb.serving.server import app, guard, running

    guard.check_access(options.host, token := os.environ.get(guard.TOKEN) or None)
    if options.replace and not options.agent:
        raise ValueError("--replace: expected --agent, the agent to put live")
    if "OMP_NUM_THREADS" not in os.environ:  # batches are small, and idle threads spin
        torch.set_num_threads(1)
    with running.bind(options.host, options.port) as listener, open_ledger(options) as ledger:
        status, folder = ledger.status, Path(options.folder).expanduser()
        announcement = (
            f"{type(ledger.agent).__name__} has learned {status['learned']:,} rewards, and "
            f"{status['pending']:,} decisions are pending. The window is {ledger.window:g} s.\n"
            f"Logging to {folder / LOG}. To watch: {tensorboard_line(folder)}\n"
            f"Serving on {running.address(listener)}"
        )
        application = app.make_app(ledger, token)
        gc.freeze()  # a full collection would hold up every request
        running.run(application, listener, announcement)


def open_ledger(options: Namespace) -> Ledger:
    """A new ledger or the folder's own, with its dashboard, and learning in the background."""
    folder = Path(options.folder).expanduser()
    file = Path(options.agent).expanduser() if options.agent else None
    given = {name: value for name in DEFAULTS if (value := getattr(options, name)) is not None}
    digest = _digest(file) if file else None
    seed = secrets.randbits(48) if options.seed is None else options.seed
    with ExitStack() as opened:
        if has_files(folder) or ((folder / PREVIOUS).exists() and (folder / DATABASE).exists()):
            ledger = Ledger.load(folder, dashboard=True, skip_errors=options.skip_errors)
            opened.enter_context(ledger)
            # The command that started a folder must be safe to run again, as after a crash.
            replacing = file and not _is_live(file, digest, folder)
            if replacing and not options.replace:
                raise ValueError(
                    f"--agent: {folder} has another agent; to continue with it, leave out "
                    "--agent, and to put this one in its place, add --replace"
                )
            agent = _servable(load(file, seed=seed) if file and replacing else ledger.agent)
            ledger.configure(**given, hold=True)
            if replacing:
                _replace(ledger, agent, folder)
        else:
            agent = _servable(load(file, seed=seed)) if file else Bandit(seed=seed)
            settings: dict[str, Any] = DEFAULTS | given
            ledger = opened.enter_context(Ledger(agent, folder=folder, dashboard=True, **settings))
        if digest:
            (folder / ORIGIN).write_text(digest)
        ledger.start(options.follow)
        opened.pop_all()
    return ledger


def _replace(ledger: Ledger, agent: Agent, folder: Path) -> None:
    """The old agent gets a file of its own, which no later change of agent overwrites."""
    names = (folder / RETIRED.format(number) for number in count(1))
    save(ledger.agent, retired := next(name for name in names if not name.exists()))
    try:
        ledger.agent = agent
    except ValueError:
        retired.unlink()
        raise
    print(f"The old agent is now {retired}.")


def _is_live(file: Path, digest: str | None, folder: Path) -> bool:
    origin = folder / ORIGIN
    return file.samefile(folder / CHECKPOINT) or (origin.exists() and origin.read_text() == digest)


def _digest(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


def _servable(agent: Agent) -> Agent:
    schema = getattr(agent, "schema", None)
    if (spec := getattr(agent, "spec", None)) and spec.interval:
        raise ValueError("agent: the server cannot play an interval of actions; use a Ledger")
    if not (schema and (schema.open or schema.actions or schema.candidates)):
        raise ValueError(
            "agent: expected one that reads raw rows, such as a Bandit() or one that was trained "
            f"on a table or a log; this {type(agent).__name__} takes only tensors"
        )
    return agent
