"""The defaults on rewards as they really come: freaks, jackpots, rare clicks and late arrivals."""

import numpy as np
import pytest
import torch
from torch import nn

import torchcb
from torchcb import Log, Spec, SquareCB, oracles
from torchcb.core import generator, pick, seeded
from torchcb.oracles import Ridge

SPEC = Spec(4, 4)


class Averages(torchcb.Oracle):
    """A user's oracle with no width, which predicts 0 for an untried action."""

    def __init__(self, spec):
        super().__init__(spec)
        self.sums, self.counts = torch.zeros(spec.actions), torch.ones(spec.actions)

    def forward(self, context):
        return (self.sums / self.counts).expand(len(context), -1)

    def update(self, context, action, reward):
        self.sums.index_add_(0, action, reward)
        self.counts.index_add_(0, action, torch.ones_like(reward))


def network(spec):
    with seeded(0):
        return oracles.Neural(nn.Linear(4, spec.actions), spec, lr=0.01)


def small_default(spec):
    return oracles.default(spec, capacity=50, hidden=(16,), replays=4)


def regret_after(agent, freak):
    stream, regret = generator(0, "freak"), 0
    weights = torch.randn(4, 4, generator=stream)
    for start in range(0, 6000, 100):
        means = torch.sigmoid((x := torch.randn(100, 4, generator=stream)) @ weights)
        played = pick(means, (decision := agent.act(x)).action)
        reward = torch.bernoulli(played, generator=stream)
        reward[0] = freak if start == 1000 else reward[0]
        agent.learn(decision, reward)
        regret += (start > 1000) * (means.amax(1) - played).sum().item()
    return regret


@pytest.mark.parametrize("oracle", [Ridge, small_default])
def test_one_freak_reward_costs_little(oracle):
    totals = {
        freak: sum(regret_after(SquareCB(oracle(SPEC), seed=seed), freak) for seed in range(3))
        for freak in (1, 1e4, -1e4)
    }
    assert max(totals.values()) < 1.3 * totals[1]


def test_without_clipping_it_costs_much():
    raw, clipped = (SquareCB(Ridge(SPEC), clip=clip) for clip in (False, True))
    assert regret_after(raw, 1e4) > 5 * regret_after(clipped, 1e4)


def share_of_the_last(agent, rounds, chances, prizes, arrival=0, offset=0):
    """How much of the last 1,000 rounds goes to the last action, which joins at `arrival`."""
    stream, shares = generator(agent.seed, "offers"), []
    for start in range(0, rounds, 100):
        mask = [True] * (len(chances) - 1) + [start >= arrival]
        action = (decision := agent.act(torch.randn(100, 4, generator=stream), mask=mask)).action
        won = torch.bernoulli(torch.tensor(chances)[action], generator=stream)
        agent.learn(decision, offset + won * torch.tensor(prizes)[action])
        shares.append((action == len(chances) - 1).double().mean().item())
    return np.mean(shares[-10:])


@pytest.mark.parametrize(("chance", "prize", "floor"), [(0.05, 30, 0), (0.005, 400, 0.1)])
def test_an_action_whose_rare_jackpots_make_it_best_is_found(chance, prize, floor):
    """It must pay out twice, which takes luck or a floor. A chance p needs 1 / (25 p^2) plays."""
    agents = [SquareCB(Ridge(Spec(4, 3)), floor=floor, seed=seed) for seed in range(5)]
    rounds, chances = 20_000 + int(100 / chance), [0.5, 0.4, chance]
    shares = [share_of_the_last(agent, rounds, chances, [1, 1, prize]) for agent in agents]
    assert np.median(shares) > 0.5
    assert np.median([agent.rewards.high for agent in agents]) == prize


@pytest.mark.parametrize("oracle", [Ridge, oracles.Kernel, small_default, network, Averages])
def test_every_oracle_tries_a_new_best_action(oracle):
    agent = SquareCB(oracle(SPEC))
    assert share_of_the_last(agent, 4000, [0.5, 0.6, 0.7, 0.9], [1] * 4, arrival=2000) > 0.5


def test_a_new_action_is_tried_though_its_prediction_is_far_below_every_reward():
    agent, chances = SquareCB(Averages(SPEC)), [0.5, 0.6, 0.7, 0.9]
    assert share_of_the_last(agent, 4000, chances, [1] * 4, arrival=2000, offset=10) > 0.5


def test_one_freak_among_clicks_cancels_no_ceiling():
    agent = SquareCB(Ridge(SPEC))
    for rewards in ([0, 1] * 50, [1e4] + [0] * 99):
        agent.learn(agent.act(torch.ones(100, 4)), rewards)
    assert (agent.rewards.high, agent.rewards.highs) == (2, 1 + 50 / 4)


def test_a_ledger_logs_the_raw_reward(tmp_path):
    with torchcb.Ledger(SquareCB(Ridge(SPEC)), 1, tmp_path) as ledger:
        ledger.reward(ledger.act(torch.ones(99, 4), now=0)[0], [0, 1] * 49 + [1e4], now=0)
        ledger.advance(1)
    assert ledger.agent.rewards.high == 2
    assert Log.from_file(tmp_path / "log.jsonl").reward.max() == 1e4


def test_after_a_warm_start_on_rare_clicks_it_beats_the_logger():
    """The logger plays the best offer in 80% of rounds. Its 200 publishers have no effect."""
    rng, rates, odds = np.random.default_rng(0), np.array([0.02, 0.03, 0.02]), [0.1, 0.8, 0.1]
    sizes = np.arange(1, 201) ** -1.2
    publishers = [f"p{i}" for i in rng.choice(200, 60_000, p=sizes / sizes.sum())]
    action = rng.choice(3, 60_000, p=odds)
    table = {"publisher": publishers, "action": action, "propensity": np.take(odds, action)}
    log = Log.from_table(table | {"reward": rng.random(60_000) < rates[action]})
    torchcb.warm_start(agent := SquareCB(Ridge(log.spec)), log)
    assert agent.probs({"publisher": publishers[:2000]})[:, 1].mean() > 0.8
    unseen = agent.act({"publisher": "brand-new"}).extras["predictions"][0]
    assert unseen.tolist() == pytest.approx(rates, abs=0.005)
