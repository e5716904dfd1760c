import importlib.util
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest

import torchcb

GATED = """
import os, pathlib, time, torchcb

class Gated(torchcb.SquareCB):
    '''Notes each start, and from seed 2 on waits until there is a file named open.'''

    def __init__(self, spec, gate: str, seed: int = 0):
        pathlib.Path(gate, f"{seed}-{os.getpid()}-{time.time_ns()}.start").touch()
        while seed >= 2 and not pathlib.Path(gate, "open").exists():
            time.sleep(0.05)
        super().__init__(torchcb.oracles.Ridge(spec), seed=seed)
"""


@pytest.fixture
def sweep(tmp_path):
    """A short sweep into the folder out, by default on a small linear problem."""

    def sweep(agents, problems=None, seeds=2, **options):
        problems = problems or {"linear": partial(torchcb.envs.Linear, features=3, actions=3)}
        options = {"out": tmp_path / "out", "rounds": 30, "device": "cpu"} | options
        return torchcb.sweep(agents, problems, seeds, progress=False, **options)

    return sweep


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write a user's module and import it, from a folder that no other process searches."""

    def load(source, name="own"):
        (path := tmp_path / f"{name}.py").write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(source, path, "exec"), vars(module))
        return module

    return load


class Gate:
    """A sweep of four seeds that stops halfway, with the last two runs under way."""

    def __init__(self, folder, agent):
        self.folder, self.agent, self.out = folder, agent, folder / "out"

    def starts(self):
        """The seed and the process of each run that has started."""
        return sorted(tuple(map(int, p.name.split("-")[:2])) for p in self.folder.glob("*.start"))

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def halfway(self):
        return len(self.starts()) == 4 and len(list(self.out.glob("runs/*.npz"))) == 2

    def open(self):
        (self.folder / "open").touch()

    @contextmanager
    def driver(self, *more):
        """The command, once it is halfway."""
        command = [sys.executable, "-m", "torchcb", "sweep", "--env", "Linear", "--seeds", "4"]
        command += ["--agents", "gated.Gated", "--agent.gate", self.folder, "--rounds", "60"]
        command += ["--device", "cpu", "--out", self.out, *more]
        with subprocess.Popen(command, cwd=self.folder) as process:
            try:
                self.until(lambda: self.halfway() or process.poll() is not None)
                assert process.poll() is None
                yield process
            finally:
                process.kill()

    def sweep(self, out, **options):
        """The same sweep, from Python."""
        agents = {"own": partial(self.agent, gate=str(self.folder))}
        problems = {"linear": torchcb.envs.Linear}
        return torchcb.sweep(agents, problems, 4, out, rounds=60, device="cpu", **options)


@pytest.fixture
def gate(tmp_path, load):
    return Gate(tmp_path, load(GATED, "gated").Gated)
