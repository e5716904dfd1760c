"""Policy classes, classification oracles, EXP4, and regret against the best policy."""

import math

import pytest
import torch
from torch import nn

import torchcb
from torchcb import EXP4, Context, PolicyEpsilonGreedy, PolicyExploreFirst, Spec
from torchcb.agents import LinearPolicies, PolicyClass
from torchcb.core import memory, seeded
from torchcb.envs import Clicks, Linear, Nonlinear
from torchcb.training import PolicyRegret


class Constant(PolicyClass):
    """Policy n always plays action n."""

    def forward(self, context):
        return torch.eye(self.count, device=context.device).expand(len(context), -1, -1)


def test_exp4_is_exponential_weights_on_importance_weighted_losses():
    env = Clicks(features=2, actions=3, rate=0.3)
    agent, losses = EXP4(env.spec, policies=7), torch.zeros(7, dtype=torch.float64)
    for t in range(60):
        rounds = env.draw(t, t + 1)
        advice = agent.policy_class(rounds.context)[0]
        weights = (-math.sqrt(math.log(7) / (3 * (t + 1))) * losses).softmax(0)
        decision = agent.act(rounds.context)
        torch.testing.assert_close(decision.probs[0], weights @ advice)
        agent.learn(decision, reward := env.play(rounds, decision.action).reward)
        losses += advice[:, decision.action[0]] * (1 - reward) / decision.propensity


def test_exp4_stays_under_its_bound(tmp_path):
    env = Clicks(features=2, actions=3, rate=0.5)
    agent, bound = EXP4(env.spec, policies=20), 2 * math.sqrt(3 * 10_000 * math.log(20))
    uniform = torchcb.Uniform(env.spec)
    results = [
        torchcb.train(
            one, env, 10_000, tmp_path / name, callbacks=[PolicyRegret(agent.policy_class)]
        )
        for name, one in (("exp4", agent), ("uniform", uniform))
    ]
    assert results[0].policy_regret < bound < results[1].policy_regret


def test_enumeration_undoes_a_lopsided_log():
    """Action 0 is logged nine times as often as the better action 1."""
    agent = PolicyEpsilonGreedy(Spec(1, 2), Constant(2), epsilon=0.2)
    decision = agent.act(torch.zeros(10, 1))
    decision.action = torch.tensor([0] * 9 + [1])
    decision.propensity = torch.tensor([0.9] * 9 + [0.1], dtype=torch.float64)
    agent.learn(decision, [0.5] * 9 + [0.6])
    assert (agent.classifier.gains(0) / 10 * 0.1).tolist() == pytest.approx([0.5, 0.6])
    assert agent.probs(torch.zeros(1, 1))[0].tolist() == pytest.approx([0.1, 0.9])


def test_ascent_weighs_rows_by_their_propensities():
    """One action must serve two kinds of round. Unweighted rows would favour action 0."""

    class Blind(nn.Module):
        def __init__(self):
            super().__init__()
            self.logits = nn.Parameter(torch.zeros(2))

        def forward(self, x):
            return self.logits.expand(len(x), 2)

    agent = PolicyEpsilonGreedy(Spec(1, 2), Blind(), epsilon=0.2)
    decision = agent.act(torch.zeros(400, 1))
    rich, usual = torch.arange(400) % 2, torch.arange(400) >= 40
    decision.action = torch.where(usual, 1 - rich, rich)
    decision.propensity = torch.where(usual, 0.9, 0.1).double()
    agent.learn(decision, rich + 0.4 * decision.action)
    assert agent.probs(torch.zeros(1, 1))[0].tolist() == pytest.approx([0.1, 0.9])


def test_a_users_module_trains_acts_in_eval_mode_and_reloads(play, tmp_path):
    def network():
        with seeded(0):
            return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))

    env = Nonlinear(features=2, actions=3, noise=0.1)
    agent = PolicyEpsilonGreedy(env.spec, network())
    regret = play(agent, env, 2000, batch_size=50)
    assert regret[-500:].mean() < regret[:50].mean() / 2
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded, x = torchcb.load(tmp_path / "agent.pt", network().eval()), env.draw(0, 500).context.x
    assert torch.equal(loaded.probs(x), agent.probs(x))


def test_explore_firsts_budget_counts_the_class():
    assert PolicyExploreFirst(Spec(1, 4, horizon=1000), policies=1000).end == 303


def test_a_policy_with_no_allowed_action_plays_uniformly():
    context = Context(mask=torch.tensor([[False, True, True]]))
    mixed = Constant(3).mix(context, torch.tensor([0.5, 0.5, 0], dtype=torch.float64))
    assert mixed.tolist() == [[0, 0.75, 0.25]]


def test_tiles_change_nothing(monkeypatch, stream):
    rounds, linear = Linear(3, 4).draw(0, 50), LinearPolicies(Spec(3, 4), 9)
    weights, advice = torch.rand(50, 9, generator=stream).double(), linear(rounds.context)
    monkeypatch.setattr(memory, "TILE", 1200)
    mixed = linear.mix(rounds.context, weights)
    torch.testing.assert_close(mixed, torch.einsum("bn,bnk->bk", weights, advice))
    earned = linear.earnings(rounds.context, rounds.means.unsqueeze(2))[:, 0]
    torch.testing.assert_close(earned, torch.einsum("bnk,bk->n", advice, rounds.means.double()))


def test_following_one_linear_policy_is_its_part_of_the_class():
    context, linear = Linear(3, 4).draw(0, 50).context, LinearPolicies(Spec(3, 4), 9)
    assert torch.equal(linear.mix(context, torch.eye(9).double()[5]), linear(context)[:, 5])


def test_a_round_that_cannot_fit_is_refused_with_its_size(monkeypatch, unchanged):
    spec, sets = Spec(0, None, action_features=2), torch.ones(1, 5000, 2)
    finite, trained, sampling = EXP4(spec), PolicyEpsilonGreedy(spec), torchcb.LinTS(spec)
    decision = trained.act(action_features=sets)
    monkeypatch.setattr("torchcb.core.memory.memory_limit", lambda: 2**20)
    for agent in (finite, sampling):
        with unchanged(agent), pytest.raises(ValueError, match=r"5,?000.* would need .* GiB"):
            agent.act(action_features=sets)
    with unchanged(trained), pytest.raises(ValueError, match=r"minibatch .* would need"):
        trained.learn(decision, [1])


@pytest.mark.parametrize("advice", [[[2.0, -1.0]], [[0.2, 0.2]], [[math.nan, 1]], [1.0, 0.0]])
def test_a_class_that_gives_no_distributions_is_named(advice):
    class Broken(PolicyClass):
        def forward(self, context):
            return torch.tensor([advice])

    with pytest.raises(ValueError, match="Broken's policies"):
        EXP4(Spec(1, 2), Broken(1)).act(torch.zeros(1, 1))


def test_policy_regret_is_logged_reported_and_resumed(tmp_path, play, events, device):
    env = Linear(3, 4)
    regret, rounds = play(EXP4(env.spec, 9).to(device), env, 300, batch_size=10), env.draw(0, 300)
    advice, means = LinearPolicies(env.spec, 9)(rounds.context), rounds.means.double()
    expected = torch.einsum("bnk,bk->n", advice, means).max() - (means.amax(1) - regret).sum()
    for total in (150, 300):
        options = {"batch_size": 10, "resume": True, "device": device}
        result = torchcb.train(EXP4(env.spec, 9), env, total, tmp_path, **options)
    assert result.policy_regret == pytest.approx(expected.item())
    assert result.policy_regret < result.regret
    assert events(tmp_path)["regret/best_policy"][-1] == (300, pytest.approx(expected.item()))


def test_policy_regret_over_part_of_a_run_is_not_reported(tmp_path):
    env = Linear(3, 4)
    for total, callbacks in ((20, []), (40, [PolicyRegret(Constant(4))])):
        agent = torchcb.Uniform(env.spec)
        result = torchcb.train(agent, env, total, tmp_path, resume=True, callbacks=callbacks)
        assert result.policy_regret is None


def test_many_actions_are_advised_on_a_few_rounds_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "TILE", 40_000)
    agent, sizes = EXP4(Spec(1, 1000), policies=4), []
    agent.policy_class.register_forward_hook(lambda *call: sizes.append(call[-1].numel()))
    agent.act(torch.ones(30, 1))
    assert max(sizes) <= 10_000


def test_ascent_survives_a_tiny_propensity(stream):
    agent, x = PolicyEpsilonGreedy(Spec(2, 3)), torch.randn(16, 2, generator=stream)
    decision = agent.act(x)
    decision.propensity[0] = 1e-60
    agent.learn(decision, x[:, 0])
    assert agent.probs(x).isfinite().all()


@pytest.mark.parametrize("build", [EXP4, PolicyEpsilonGreedy])
def test_a_lone_action_never_gets_a_probability_above_1(build):
    for count in range(2, 60):
        agent = build(Spec(1, 2), policies=count)
        follow = agent.probs if build is EXP4 else agent.classifier
        assert follow(Context(torch.ones(1, 1), mask=torch.tensor([[True, False]]))).max() <= 1
