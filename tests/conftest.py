import copy
import http.client
import json
import os
import signal
import sys
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def stream():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def play():
    """Plays rounds `start` to `stop` in the plain loop, and gives each round's regret."""

    def play(agent, env, stop, start=0, batch_size=None, reward=lambda r: r):
        regrets = []
        while start < stop:
            size = batch_size or max(1, start // 50)
            rounds = env.draw(start, start := min(stop, start + size))
            decision = agent.act(rounds.context)
            outcome = env.play(rounds, decision.action)
            agent.learn(decision, reward(outcome.reward))
            regrets.append(outcome.regret)
        return torch.cat(regrets)

    return play


@pytest.fixture
def unchanged():
    """A context manager that fails if the module's state differs at its end."""

    @contextmanager
    def unchanged(module):
        before = copy.deepcopy(module.state_dict())
        yield
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    return unchanged


@pytest.fixture
def events():
    """Reads a folder's event files record by record, as {tag: [(round, value), ...]}."""

    def events(folder):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        points = defaultdict(list)
        for path in sorted(folder.glob("events.out.tfevents.*")):
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    kind = value.WhichOneof("value")
                    points[value.tag].append((event.step, kind and getattr(value, kind)))
        return dict(points)

    return events


class Server:
    """torchcb serve on a free port of loopback. It is forked, which spares it the imports."""

    def __init__(self, *arguments):
        from torchcb.cli import main
        from torchcb.monitoring import live  # noqa: F401
        from torchcb.serving.server import app, running  # noqa: F401

        assert not any(str(argument).startswith("--host") for argument in arguments)
        reading, writing = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # of forking beside threads
            self.pid = os.fork()
        if not self.pid:
            status = 70
            try:
                sys.stdout, sys.stderr = open(writing, "w"), sys.__stderr__  # noqa: SIM115
                status = main(["serve", *map(str, arguments), "--port", "0"])
            finally:
                os._exit(status)
        os.close(writing)
        with open(reading) as printed:
            line = next((line for line in printed if line.startswith("Serving on")), None)
        self.port = line and int(line.rpartition(":")[2])

    def call(self, path, body=None, **headers):
        """The status and the answer of a POST, or with no body, of a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        text = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        try:
            connection.request("GET" if body is None else "POST", path, text, headers)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, (json.loads if is_json else bytes.decode)(response.read())
        finally:
            connection.close()

    def wait_for(self, **counts):
        for _ in range(1500):
            if counts.items() <= (health := self.call("/health")[1]).items():
                return health
            time.sleep(0.02)
        raise AssertionError(f"expected {counts}, got {health}")

    def stop(self, number=signal.SIGTERM):
        """Its exit status."""
        if self.pid:
            if self.port:
                os.kill(self.pid, number)
            self.status, self.pid = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), 0
        return self.status


@pytest.fixture
def serve():
    """Starts a `Server` with the command's arguments, and in the end kills any that still runs."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    servers = []
    yield lambda *arguments: servers.append(Server(*arguments)) or servers[-1]
    for server in servers:
        server.stop(signal.SIGKILL)
