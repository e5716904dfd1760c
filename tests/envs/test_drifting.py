import torch

from torchcb.envs import Drifting, Linear
from torchcb.testing import check_env


def test_it_conforms():
    check_env(lambda: Drifting(period=30))


def test_the_best_action_moves_on_by_one_each_period():
    still, moving = (env.draw(0, 100) for env in (Linear(8, 5), Drifting(8, 5, period=15)))
    best = (still.means.argmax(1) + torch.arange(100) // 15) % 5
    assert torch.equal(moving.means.argmax(1), best)
    assert torch.equal(moving.rewards[15:30], still.rewards[15:30].roll(1, 1))
