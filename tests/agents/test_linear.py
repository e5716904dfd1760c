from functools import partial

import pytest
import torch
from torch.nn.functional import pad

import torchcb
from torchcb import LinTS, LinUCB, Spec
from torchcb.agents.linucb import confidence_radius
from torchcb.envs import Linear, Sphere
from torchcb.oracles import LeastSquares
from torchcb.testing import check_agent

BUILDERS = [LinUCB, partial(LinUCB, radius="theorem", floor=0.1), LinTS]
SPECS = [Spec(2, 3), Spec(0, None, 2), Spec(2, 3, 2)]


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("spec", SPECS)
def test_it_conforms(build, spec, device):
    check_agent(lambda spec: build(spec).to(device), spec)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("env", [Linear(2, 3), Sphere(2, 3)], ids=type)
def test_it_is_saved_and_makes_tensors_on_its_own_device(build, env, tmp_path):
    agent, rounds = build(env.spec), env.draw(0, 30)
    with torch.device("meta"):
        agent.learn(agent.act(rounds.context), rounds.rewards[:, 0])
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt")
    assert torch.equal(loaded.act(rounds.context).action, agent.act(rounds.context).action)


@pytest.mark.parametrize("build", [LinUCB, LinTS])
@pytest.mark.parametrize("env", [Linear(4, 3), Sphere(4)], ids=type)
def test_it_learns_as_well_in_another_unit(build, env, play):
    plain = play(build(env.spec), env, 3000, batch_size=20)
    scaled = play(build(env.spec), env, 3000, batch_size=20, reward=lambda r: 1000 * r - 500)
    assert plain[1500:].mean() < 0.01
    assert scaled.sum() == pytest.approx(plain.sum().item(), rel=0.02)


def test_linucb_on_a_case_worked_by_hand():
    # Action 0 has mean 1 and leverage 1/4; action 1 has 0 and 1. Sigma is 0.4.
    agent = LinUCB(Spec(0, 2))
    context = torchcb.Context(mask=torch.ones(5, 2, dtype=torch.bool))
    agent.oracle.update(context, torch.tensor([0, 0, 0, 0, 1]), [1, 1, 1, 1, 0])
    for radius, probs in (4.99, [1, 0]), (5.01, [0, 1]):
        agent.radius = radius
        assert agent.probs(context[:1]).tolist() == [probs]


def test_linucb_shares_ties():
    assert LinUCB(Spec(1, 3)).probs([[1]], mask=[True, False, True]).tolist() == [[0.5, 0, 0.5]]


def test_lints_plays_each_action_with_its_posterior_probability():
    agent = LinTS(Spec(0, 2), scale=1, draws=100_000)
    context = torchcb.Context(mask=torch.ones(4, 2, dtype=torch.bool))
    agent.oracle.update(context, torch.tensor([0, 1, 1, 1]), [1, 0, 0, 0])
    lead = torch.tensor((1 - 0) / (3 / 16 * (1 + 1 / 3)) ** 0.5)
    assert agent.probs(context)[0, 0] == pytest.approx(torch.special.ndtr(lead).item(), abs=0.005)


def test_lints_draws_follow_the_oracle_s_layout_of_action_features(stream):
    agent = LinTS(Spec(2, 2, 3), scale=1, draws=100_000)
    x, actions = torch.randn(9, 2, generator=stream), torch.randn(9, 2, 3, generator=stream)
    decision = agent.act(x, actions)
    agent.oracle.update(decision.context, decision.action, torch.randn(9, generator=stream))
    gaps = pad(actions[:, 0] - actions[:, 1], (0, 1))
    rows = (pad(x - agent.oracle.origin[:2], (0, 1), value=1)[:, :, None] * gaps[:, None]).flatten(
        1
    )
    means, errors = agent.oracle(decision.context), agent.oracle.fit.leverage(rows)[:, 0].sqrt()
    expected = torch.special.ndtr((means[:, 0] - means[:, 1]) / (agent.deviation * errors))
    torch.testing.assert_close(agent.probs(x, actions)[:, 0], expected, atol=0.006, rtol=0)


def test_the_ellipsoid_holds_theta_in_every_round(stream):
    runs, theta = 100, torch.tensor([0.6, -0.8]).double()
    fit, inside, gained = LeastSquares(2, models=runs), torch.ones(runs, dtype=torch.bool), 0
    for _ in range(50):
        x = torch.randn(runs, 2, generator=stream).double()
        gained += fit.leverage(x).diagonal().log1p()
        y = x @ theta + torch.randn(runs, generator=stream)
        fit.add(x, y[:, None], model=torch.arange(runs))
        distance = torch.linalg.solve(fit.root, fit.solution - theta[:, None]).norm(dim=(1, 2))
        inside &= distance <= confidence_radius(fit.log_determinant(), 1, 1, 1, 0.05)
    torch.testing.assert_close(fit.log_determinant(), gained)
    assert inside.sum() >= 95


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="radius: expected one of theorem"):
        LinUCB(SPECS[0], radius="wide")
    with pytest.raises(ValueError, match="draws: expected"):
        LinTS(SPECS[0], draws=0)


@pytest.mark.parametrize("build", [LinUCB, LinTS])
@pytest.mark.parametrize("unit", [1, 1000])
def test_equal_rewards_in_a_known_range_do_not_end_exploration(build, unit):
    agent, x = build(Spec(1, 2, reward_range=(0, unit))), torch.ones(1, 1)
    agent.oracle.update(torchcb.Context(x), torch.tensor([0]), torch.tensor([0.75 * unit]))
    assert agent.probs(x)[0, 1] > 0.2
