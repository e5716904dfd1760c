import copy
from functools import cache

import pytest
import torch

from .roster import build, problem

ROUNDS = 150


@cache
def _rounds(product):
    return problem("ProductReduction" if product else "").draw(0, 1000)


@pytest.fixture
def context(name):
    """Twenty rounds that the agent has not met."""
    return _rounds(name == "ProductReduction").context[-20:]


@pytest.fixture
def sets(stream):
    return torch.randn(20, 6, 3, generator=stream) / 2


@pytest.fixture(scope="session")
def _trained():
    return {}


@pytest.fixture
def trained(name, play, _trained):
    """A copy of the agent after `ROUNDS` rounds of its problem, which it plays once a session."""
    if name not in _trained:
        play(agent := build(name), problem(name), ROUNDS, batch_size=50)
        _trained[name] = agent
    return copy.deepcopy(_trained[name])
