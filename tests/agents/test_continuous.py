"""An interval of actions: true densities, and learning from the point that was played."""

import pytest
import torch

import torchcb
from torchcb import Spec, SquareCB, envs, oracles
from torchcb.testing import check_env


def taught(interval=(2, 2.5), best=2.3, **options):
    agent = SquareCB(oracles.Ridge(Spec(1, None, interval=interval)), **options)
    for _ in range(20):
        decision = agent.act(torch.zeros(20, 1))
        agent.learn(decision, -((decision.action - best) ** 2))
    return agent


def test_actions_are_as_dense_as_their_propensities_say():
    size = 50_000
    decision = taught(gamma=3000).act(torch.zeros(size, 1))
    assert decision.action.min() >= 2
    assert decision.action.max() <= 2.5
    assert decision.propensity.max() > 10 * decision.propensity.min()
    # Over any stretch, 1 / density adds up to its length. These stretches ignore the cells.
    stretch = ((decision.action - 2) / 0.5 * 37).long()
    lengths, squares = (stretch.bincount(decision.propensity**-power) for power in (1, 2))
    assert ((lengths - size * 0.5 / 37).abs() < 4 * squares.sqrt()).all()


def test_it_finds_the_best_action_with_cells_that_narrow():
    agent = taught()
    assert SquareCB(oracles.Ridge(agent.spec)).probs([[0.0]]).shape == (1, 8)
    assert agent.probs([[0.0]]).shape == (1, 22)
    assert agent.act(torch.zeros(101, 1)).action.median() == pytest.approx(2.3, abs=0.5 / 22)


def test_a_table_pays_the_distance_to_its_label(tmp_path, stream):
    x, noise = torch.rand(2, 600, generator=stream).numpy()
    x = x.round()  # so that a model which is linear in x can be right
    users = [f"user{row % 300}" for row in range(600)]
    for name, more in (("plain", {}), ("tokens", {"user": users})):
        kinds = dict.fromkeys(more, "id")
        table = envs.Table(
            {"x": x, "dose": 10 + 30 * x + 10 * noise} | more, "dose", kinds=kinds, continuous=True
        )
        assert table.spec.interval == pytest.approx((10, 50), abs=0.5)
        agent = SquareCB((oracles.Hashed if more else oracles.Ridge)(table.spec))
        result = torchcb.train(
            agent, table, out=tmp_path / name, device="cpu", batch_size=20, delay=5
        )
        assert result.regret == pytest.approx(-result.reward)
        assert result.regret / 600 < 7  # the median dose errs by 15
        loaded = torchcb.load(tmp_path / name / "checkpoint.pt")
        assert loaded.act({"x": 1, "user": "user1"}).names[0] > 35


def test_pricing_pays_its_stated_means():
    check_env(envs.Pricing)
    rounds, price = (env := envs.Pricing()).draw(0, 40_000), torch.full((40_000,), 45.0)
    outcome, means = env.play(rounds, price), env.revenue(rounds, torch.linspace(0, 100, 201))
    assert outcome.reward.mean() == pytest.approx(means[:, 90].mean().item(), abs=0.4)
    torch.testing.assert_close(outcome.regret, means.amax(1) - means[:, 90], atol=0.02, rtol=0)


def test_refusals(unchanged):
    agent, x = taught(), torch.zeros(1, 1)
    for wrong in ({"actions": 3}, {"interval": (1, 1)}, {"interval": 5}, {"action_features": 3}):
        with pytest.raises(ValueError, match="interval"):
            Spec(**{"features": 1, "actions": None, "interval": (0, 1)} | wrong)
    with pytest.raises(ValueError, match="LinUCB cannot play an interval"):
        torchcb.LinUCB(agent.spec)
    with pytest.raises(ValueError, match="expected a number"):
        envs.Table({"x": [1.0, 2]}, ["low", "high"], continuous=True)
    decision = agent.act(x)
    decision.action += 1
    with unchanged(agent):
        with pytest.raises(ValueError, match=r"action: expected numbers from 2 to 2\.5"):
            agent.learn(decision, [1.0])
        for name, value in {"slots": 2, "mask": [True], "action_features": [[0, 1]]}.items():
            with pytest.raises(ValueError, match=f"{name}: expected none"):
                agent.act(x, **{name: value})


def test_a_floor_that_the_cells_would_outgrow_is_refused_at_once():
    with pytest.raises(ValueError, match=r"floor: .*0\.0156"):
        SquareCB(torchcb.oracles.Ridge(Spec(2, None, interval=(0, 1))), floor=0.05)
