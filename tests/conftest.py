import copy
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
