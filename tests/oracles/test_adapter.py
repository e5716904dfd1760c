import pytest
import torch
from torch import nn

from torchcb import SquareCB, oracles
from torchcb.core import seeded
from torchcb.envs import Linear


@pytest.mark.parametrize(
    "oracle", [oracles.MLP, oracles.default, lambda spec: oracles.Neural(nn.Linear(4, 3), lr=0.01)]
)
def test_an_oracle_learns_under_the_callers_autocast(oracle, play):
    env, regrets = Linear(4, 3), []
    env.draw(0, 1)  # samples the rounds in full precision
    for enabled in (False, True):
        with seeded(0):
            agent = SquareCB(oracle(env.spec))
        with torch.autocast("cpu", enabled=enabled):
            regrets.append(play(agent, env, 400, batch_size=20).sum())
            assert torch.is_autocast_cache_enabled()
    assert regrets[1] < 1.5 * regrets[0]
