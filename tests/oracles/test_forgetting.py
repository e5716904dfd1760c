import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import pad

import torchcb
from torchcb import Context, Spec, SquareCB
from torchcb.core import generator, pick
from torchcb.envs import Drifting
from torchcb.oracles import MLP, Ridge, default
from torchcb.testing import check_oracle

SMALL_MLP = partial(MLP, hidden=(16,), lr=0.01, replays=16)


def test_ridge_is_weighted_by_the_decisions_round_in_any_order_of_arrival(device):
    rounds, stream = Drifting(3, 2, period=100).draw(0, 300), generator(0, "order")
    action = torch.randint(2, (300,), generator=stream)
    reward = pick(rounds.rewards, action).double()
    oracle = Ridge(Spec(3, 2), half_life=40, centre=False).to(device)
    for rows in torch.randperm(300, generator=stream).split(7):
        oracle.update(rounds.context[rows].to(device), action[rows].to(device), reward[rows])
    x = pad(rounds.context.x.double(), (0, 1), value=1)
    for model in range(2):
        weighted = x.T * (action == model) * 0.5 ** ((299 - torch.arange(300).double()) / 40)
        expected = torch.linalg.solve(weighted @ x + torch.eye(4), weighted @ reward)
        torch.testing.assert_close(
            oracle.fit.solution[model, :, 0].cpu(), expected, atol=1e-9, rtol=0
        )


def test_a_refused_row_does_not_age_the_model():
    oracle, action = Ridge(Spec(1, 2), half_life=10), torch.tensor([0])
    oracle.update(Context(torch.ones(1, 1)), action, [1])
    before = copy.deepcopy(oracle.state_dict())
    huge = Context(torch.full((1, 1), 1e200, dtype=torch.float64), round=torch.tensor([50]))
    with pytest.raises(ValueError, match="of size at most 1e50"):
        oracle.update(huge, action, [1])
    torch.testing.assert_close(oracle.state_dict(), before, atol=0, rtol=0)


def test_old_news_that_comes_late_does_not_sway_a_network(device):
    oracle, x = SMALL_MLP(Spec(1, 1), half_life=50).to(device), torch.ones(500, 1, device=device)
    action = torch.zeros(500, dtype=torch.int64, device=device)
    for first, reward in ((1000, 1.0), (0, 0.0)):
        rounds = torch.arange(first, first + 500, device=device)
        oracle.update(Context(x, round=rounds), action, torch.full((500,), reward))
    assert oracle(Context(x[:1])).item() > 0.9


@pytest.mark.parametrize("kind", [Ridge, SMALL_MLP, default], ids=["ridge", "mlp", "default"])
def test_forgetting_halves_the_regret_after_a_change(kind):
    env, after = Drifting(4, 3, period=1500), {}
    for half_life in (None, 100):
        agent, after[half_life] = SquareCB(kind(env.spec, half_life=half_life)), 0
        for start in range(0, 3000, 50):
            rounds = env.draw(start, start + 50)
            outcome = env.play(rounds, (decision := agent.act(rounds.context)).action)
            agent.learn(decision, outcome.reward)
            after[half_life] += outcome.regret.sum().item() * (start >= 1500)
    assert after[100] < after[None] / 2


@pytest.mark.parametrize("kind", [Ridge, SMALL_MLP, default], ids=["ridge", "mlp", "default"])
def test_an_oracle_that_forgets_conforms_and_is_saved_as_such(kind, tmp_path):
    check_oracle(partial(kind, half_life=500))
    torchcb.save(SquareCB(kind(Spec(2, 2), half_life=500)), tmp_path / "agent.pt")
    assert torchcb.load(tmp_path / "agent.pt").oracle.half_life == 500
    with pytest.raises(ValueError, match="half_life: expected a finite number of at least 1"):
        kind(Spec(2, 2), half_life=0.99)


def test_the_theorem_does_not_cover_a_ridge_that_forgets():
    spec = Spec(2, 2, reward_range=(0, 1), horizon=100)
    with pytest.raises(ValueError, match="oracle_regret"):
        SquareCB(Ridge(spec, half_life=10), gamma="theorem")


@pytest.mark.parametrize("oracle", [Ridge, torchcb.oracles.default])
def test_one_huge_reward_is_forgotten(oracle, stream):
    agent, hits = torchcb.SquareCB(oracle(torchcb.Spec(2, 3), half_life=100)), []
    for batch in range(130):
        x = torch.randn(50, 2, generator=stream)
        decision = agent.act(x)
        hits.append((decision.action == (x[:, 0] > 0)).double())
        reward = torch.bernoulli(0.2 + 0.6 * hits[-1], generator=stream)
        reward[0] = 1e4 if batch == 10 else reward[0]
        agent.learn(decision, reward)
    assert torch.cat(hits[-20:]).mean() > 0.75
