import pytest
import torch

from torchcb.envs import Trap, Wheel
from torchcb.testing import check_env


@pytest.mark.parametrize("env", [Trap, Wheel])
def test_conforms(env):
    check_env(env)


def test_the_wheels_prize_lies_outside_the_radius_in_each_actions_quadrant():
    rounds = Wheel(radius=0.8).draw(0, 4000)
    x, best = rounds.context.x, rounds.means.argmax(1)
    outside = x.norm(dim=1) > 0.8
    quadrant = torch.tensor([[3, 2], [4, 1]])[(x[:, 0] > 0).long(), (x[:, 1] > 0).long()]
    assert x.norm(dim=1).max() <= 1
    assert outside.double().mean().item() == pytest.approx(1 - 0.8**2, abs=0.03)
    assert torch.equal(best, quadrant * outside)
    assert rounds.means.unique().tolist() == pytest.approx([1, 1.2, 50])


def test_the_traps_better_action_is_the_risky_one():
    rounds = Trap(chance=0.7).draw(0, 4000)
    assert rounds.rewards[:, 0].unique().tolist() == [0.5]
    assert rounds.rewards[:, 1].unique().tolist() == [0, 1]
    assert rounds.rewards[:, 1].mean().item() == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize(("env", "name", "value"), [(Wheel, "radius", 2), (Trap, "chance", 0.5)])
def test_bad_settings_are_refused(env, name, value):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        env(**{name: value})
