import pytest
import torch

from torchcb import Context, Spec
from torchcb.envs import Clicks, Environment, Linear, Nonlinear, Rounds
from torchcb.testing import check_env


@pytest.mark.parametrize("env", [Linear, Nonlinear, Clicks])
def test_it_conforms_and_pays_its_means_on_average(env):
    check_env(env)
    rounds = env().draw(0, 50_000)
    noise = rounds.rewards - rounds.means
    assert noise.mean().abs() < 4 * noise.std() / noise.numel() ** 0.5
    assert not torch.equal(env(seed=1).draw(0, 9).means, rounds.means[:9])


def test_batching_does_not_change_rounds_across_blocks():
    whole, env = Linear().draw(0, 9000), Linear()
    for start, stop in [(8999, 9000), (4000, 4200), (4096, 8192)]:
        assert torch.equal(env.draw(start, stop).rewards, whole.rewards[start:stop])


def test_clicks_are_rare():
    assert Clicks().draw(0, 100_000).rewards.mean() == pytest.approx(0.01, rel=0.05)


def test_regret_is_counted_on_means_against_the_best_allowed_action():
    env, mask = Environment(), torch.tensor([[True, True, False]] * 2)
    env.spec = Spec(0, 3)
    means = torch.tensor([[1.0, 4.0, 9.0]] * 2)
    rounds = Rounds(Context(mask=mask), rewards=-means, means=means)
    outcome = env.play(rounds, torch.tensor([0, 1]))
    assert (outcome.reward.tolist(), outcome.regret.tolist()) == ([-1, -4], [3, 0])
    with pytest.raises(ValueError, match="an allowed action"):
        env.play(rounds, torch.tensor([0, 2]))
