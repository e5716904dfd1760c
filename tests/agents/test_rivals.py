"""The formulas of the agents over a regression oracle, against cases worked by hand."""

import math

import pytest
import torch

import torchcb
from torchcb import Oracle, Spec
from torchcb.agents import RegressionAgent, boltzmann, chance_of_best, first_order_weighting
from torchcb.envs import Linear
from torchcb.oracles import Kernel, Ridge

SCORES = torch.tensor([[0.9, 0.5, 0.1]], dtype=torch.float64)
X = torch.zeros(1, 1)


class Fixed(Oracle):
    def forward(self, context):
        return SCORES.expand(len(context), -1)

    def width(self, context):
        return torch.tensor([0.0, 0.5, 0.1]).expand(len(context), -1)

    def update(self, context, action, reward):
        pass


def after(agent, rewards):
    agent.optimism = 0  # the rule alone
    agent.learn(agent.act(X.expand(len(rewards), 1)), rewards)
    return agent.probs(X)[0].tolist()


@pytest.mark.parametrize(
    ("agent", "options", "expected"),
    [
        (torchcb.Greedy, {}, [1, 0, 0]),
        (torchcb.EpsilonGreedy, {"epsilon": 0.3}, [0.8, 0.1, 0.1]),
        (torchcb.EpsilonGreedy, {}, [7 / 9, 1 / 9, 1 / 9]),  # (3 / 81)^(1/3) = 1/3
        (torchcb.ExploreFirst, {"budget": 80}, [1, 0, 0]),
        (torchcb.ExploreFirst, {"budget": 81}, [1 / 3] * 3),
        (torchcb.Boltzmann, {"temperature": 0.8 / math.log(2)}, [4 / 7, 2 / 7, 1 / 7]),
        (torchcb.UCB, {"scale": 0.7}, [1, 0, 0]),
        (torchcb.UCB, {"scale": 0.9}, [0, 1, 0]),
        (torchcb.Thompson, {"scale": 0.8}, [0.8413, 0.1587, 0]),  # one deviation behind
        (torchcb.FALCON, {"gamma_scale": 5 / 240**0.5}, [59 / 77, 1 / 7, 1 / 11]),
        (torchcb.FastCB, {"gamma_scale": 1 / 120**0.5}, [59 / 77, 1 / 7, 1 / 11]),
        (
            torchcb.FastCB,
            {"gamma_scale": 9 / 120**0.5, "small": "reward"},
            [59 / 77, 1 / 7, 1 / 11],
        ),
    ],
)
def test_by_hand(agent, options, expected):
    """After 80 rewards with range 1 and deviation 1/2."""
    assert after(agent(Fixed(), **options), [0, 1] * 40) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["Boltzmann", "FALCON", "FastCB", "Thompson", "UCB"])
def test_play_is_uniform_until_two_rewards_differ(name):
    assert after(getattr(torchcb, name)(Fixed()), [-500] * 80) == pytest.approx([1 / 3] * 3)


def test_fastcb_ignores_the_scale_of_the_losses_and_obeys_its_inequality(stream):
    predicted, true = 0.02 + 0.98 * torch.rand(2, 5000, 4, generator=stream).double() ** 2
    for gamma in (8, 100, 10_000):
        p = first_order_weighting(1 - predicted, gamma, small_losses=True)
        torch.testing.assert_close(p, first_order_weighting(1 - predicted / 7, gamma, True))
        loss = (p * true).sum(1)
        error = (p * (predicted - true) ** 2 / (predicted + true)).sum(1)
        assert (loss - true.amin(1) <= 5 * 4 / gamma * loss + 7 * gamma * error).all()


def test_boltzmann_survives_extremes():
    scores, mask = torch.tensor([[1e30, -1e30, 1e38]]), torch.tensor([[True, True, False]])
    assert boltzmann(scores, 1e300, mask).tolist() == [[1, 0, 0]]
    assert boltzmann(scores, 0, mask).tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize("actions", [2, 5, 50])
def test_chance_of_best_is_how_often_a_draw_is_best(actions, stream, device):
    means = torch.randn(10, actions, generator=stream) / 3
    deviations = 10 ** (-2 * torch.rand(10, actions, generator=stream))
    winners = (means + deviations * torch.randn(40_000, 10, actions, generator=stream)).argmax(2)
    frequency = torch.stack([row.bincount(minlength=actions) for row in winners.T]) / 40_000
    chances = chance_of_best(means.to(device), deviations.to(device)).cpu()
    assert (chances - frequency).abs().max() < 0.015


def test_chance_of_best_without_doubt_is_greedy():
    means = torch.tensor([[1.0, 1.0, 0.0], [1.0, 1.0, 0.0], [1.0, 1.0, 1.0]])
    deviations = torch.tensor([[0, 0, 0], [0, 0, 0.01], [0, 0, 1]])
    expected = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [0.25, 0.25, 0.5]]).double()
    torch.testing.assert_close(chance_of_best(means, deviations), expected, atol=0.01, rtol=0)


def test_falcon_changes_its_policy_only_when_the_rewards_have_doubled(play):
    env = Linear(3, 4)
    agent, x, changes = torchcb.FALCON(Ridge(env.spec)), env.draw(0, 5).context.x, []
    for t in range(70):
        before = agent.probs(x)
        play(agent, env, t + 1, t)
        changes += [t + 1] * (not torch.equal(before, agent.probs(x)))
    assert changes == [2, 4, 8, 16, 32, 64]
    assert agent.updates == 6
    assert [agent.next_boundary(t) for t in (0, 2, 63, 64)] == [2, 4, 64, 128]


def test_explore_first_learns_from_its_budget_alone(tmp_path):
    env = Linear(3, 8)
    agent = torchcb.ExploreFirst(Ridge(Spec(3, 8, horizon=1000)))
    assert torchcb.train(agent, env, 1000, tmp_path, batch_size=70).updates == 1
    assert (agent.end, agent.oracle.rewards.count, agent.unused) == (200, 200, 800)
    with pytest.raises(ValueError, match="horizon"):
        agent.act(torch.zeros(1, 3))


def test_explore_first_splits_a_batch_and_uses_late_rewards(unchanged):
    agent = torchcb.ExploreFirst(Ridge(Spec(1, 3)), budget=4)
    decision = agent.act(torch.ones(10, 1))
    with unchanged(agent.oracle):
        agent.learn(decision[5:], torch.ones(5))
    agent.learn(decision[:5], torch.arange(5))
    assert (agent.oracle.rewards.high, agent.unused, agent.updates) == (3, 6, 1)


@pytest.mark.parametrize("rule", [torchcb.UCB, torchcb.Thompson])
def test_means_and_widths_come_from_one_call(rule, play, monkeypatch):
    env = Linear(2, 3)
    play(agent := rule(Kernel(env.spec)), env, 20, batch_size=20)
    for method in ("forward", "width"):
        monkeypatch.setattr(Kernel, method, lambda *_: pytest.fail("asked apart"))
    assert agent.probs(torch.ones(1, 2)).sum() == pytest.approx(1)


def test_ucb_over_ridge_uses_each_rows_own_width(play):
    env = Linear(2, 3)
    play(agent := torchcb.UCB(Ridge(env.spec), scale=5), env, 200, batch_size=20)
    context = env.draw(200, 300).context
    best = (agent.score(context)["scores"] + 5 * agent.oracle.width(context)).argmax(1)
    assert torch.equal(agent.probs(context).argmax(1), best)


def test_an_oracle_without_a_width_is_refused():
    with pytest.raises(ValueError, match="UCB needs one with a width"):
        torchcb.UCB(Oracle())


def test_a_users_formula_is_checked():
    class Careless(RegressionAgent):
        def explore(self, predictions, context):
            return predictions

    with pytest.raises(ValueError, match="rows that add up to 1"):
        Careless(Fixed()).act(X)
