"""Slates: their probabilities, their feedback, and the effect of position."""

import itertools

import pytest
import torch

import torchcb
from torchcb import Bandit, Spec, SquareCB, envs, functional
from torchcb.oracles import Ridge
from torchcb.testing import check_env

LIKED = torch.tensor([0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


def taught(**options):
    agent = SquareCB(Ridge(Spec(1, 6)), **options)
    decision = agent.act(torch.zeros(600, 1))
    agent.learn(decision, LIKED[decision.action])
    return agent


def played(env, rounds, **options):
    agent = SquareCB(Ridge(env.spec), **options)
    for drawn in torchcb.training.RoundStream(env, rounds):
        decision = agent.act(drawn.context, slots=env.slots)
        agent.learn(decision, env.play(drawn, decision.action).reward)
    return agent


@pytest.mark.parametrize("floor", [0, 0.1])
def test_slates_are_as_frequent_as_their_propensities_say(floor):
    agent, size = taught(gamma=15, floor=floor), 40_000
    mask = torch.tensor([True, False, True, True, False, True])
    decision = agent.act(torch.zeros(size, 1), mask=mask, slots=3)
    assert decision.action.shape == decision.propensity.shape == (size, 3)
    assert agent.rounds == 600 + size
    slates, index, counts = decision.action.unique(dim=0, return_inverse=True, return_counts=True)
    assert slates.tolist() == list(map(list, itertools.permutations([0, 2, 3, 5], 3)))
    chance = index.bincount(decision.propensity.prod(1)) / counts
    assert chance.sum() == pytest.approx(1)
    assert ((counts - size * chance).abs() < 4 * (size * chance).sqrt()).all()


def test_each_place_is_a_masked_round_from_one_pass_of_the_oracle():
    agent, x, calls = taught(optimism=0, gamma_scale=0.1), torch.zeros(1, 1), []
    agent.oracle.register_forward_hook(lambda *_: calls.append(1))
    decision, left = agent.act(x, slots=4), torch.ones(6, dtype=torch.bool)
    assert len(calls) == 1
    for place, action in enumerate(decision.action[0]):
        torch.testing.assert_close(decision.probs[:, place], agent.probs(x, mask=left))
        left[action] = False


def test_swap_weights_give_neighbours_the_same_actions(stream):
    scores, size = LIKED[:4].double(), 50_000

    def weighting(mask):
        return functional.inverse_gap_weighting(scores, 30, mask)

    draws = torch.rand(size, 3, generator=stream, dtype=torch.float64)
    action, probs = functional.sample_slate(weighting, torch.ones(size, 4, dtype=torch.bool), draws)
    weights = functional.swap_weights(weighting, action, probs)
    for place in range(2):
        upper, lower = (action[:, place + step].bincount(weights[:, place]) for step in (0, 1))
        torch.testing.assert_close(upper / size, lower / size, atol=0.004, rtol=0)


@pytest.mark.parametrize("decay", [0.5, 1.0])
def test_it_learns_the_effect_of_position_and_invents_none(decay):
    agent = played(env := envs.Ranking(decay=decay), 20_000)
    rates = decay ** torch.arange(3.0).double()
    torch.testing.assert_close(agent.examination.rates, rates, rtol=0.25, atol=0)
    rounds = env.draw(10**5, 10**5 + 2000)
    decision = agent.act(rounds.context, slots=3)
    errors = (decision.extras["predictions"] - rounds.means).gather(1, decision.action)
    assert errors.mean(0).abs().max() < 0.08


@pytest.mark.parametrize("clicks", [True, False])
def test_a_low_place_does_not_count_against_an_action(clicks, stream):
    agent, rates = SquareCB(Ridge(Spec(1, 6)), gamma=20), torch.tensor([1, 0.5, 0.25])
    for _ in range(60):
        decision = agent.act(torch.zeros(200, 1), slots=3)
        seen = torch.rand(200, 3, generator=stream) < rates
        liked = LIKED[decision.action]
        agent.learn(
            decision, seen * (torch.bernoulli(liked, generator=stream) if clicks else liked)
        )
    torch.testing.assert_close(decision.extras["predictions"][0].float(), LIKED, atol=0.06, rtol=0)


def test_unseen_places_teach_nothing(unchanged):
    agent = taught()
    decision = agent.act(torch.zeros(2, 1), slots=2)
    with unchanged(agent):
        agent.learn(decision, [[None, None], [torch.nan, None]])
        for wrong in ([1.0, 0.0], [[1.0, torch.inf], [0, 0]], [[1, 0, 0], [0, 0, 0]]):
            with pytest.raises(ValueError, match="reward: expected"):
                agent.learn(decision, wrong)
    agent.learn(decision[1], [[0.5, None]])
    assert agent.learned == 601


def test_named_candidates_and_a_catalogue_take_slates(tmp_path):
    table = envs.Table({"size": [1.0, 2, 3, 4]}, ["a", "b", "c", "a"], slots=2)
    torchcb.train(known := SquareCB(Ridge(table.spec)), table, out=tmp_path, device="cpu")
    offers = [["c", "new", "a"], ["b", "a"]]
    for agent in (Bandit(), known):
        decision = agent.act([{"size": 1.0}, {"size": 2.0}], actions=offers, slots=2)
        assert sorted(decision.names[1]) == ["a", "b"]
        assert len(set(decision.names[0]) & set(offers[0])) == 2
        drawn = decision.probs.gather(2, decision.action[..., None])[..., 0]
        torch.testing.assert_close(drawn, decision.propensity)
        before = agent.learned
        agent.learn(decision, [[1, 0], [0, None]])
        assert agent.learned == before + 3


def test_a_saved_agent_continues_exactly(tmp_path):
    agent = played(env := envs.Ranking(), 100)
    torchcb.save(agent, tmp_path / "agent.pt")
    twin, rounds = torchcb.load(tmp_path / "agent.pt"), env.draw(100, 200)
    for each in (agent, twin):
        decision = each.act(rounds.context, slots=3)
        each.learn(decision, env.play(rounds, decision.action).reward)
    torch.testing.assert_close(twin.state_dict(), agent.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_filled_is_refused(unchanged):
    agent, x = taught(), torch.zeros(2, 1)
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    with unchanged(agent):
        with pytest.raises(ValueError, match=r"at least 3 allowed actions.* got 2 in row 1"):
            agent.act(x, mask=mask, slots=3)
        for slots in (0, 1.5, True, 10**12):
            with pytest.raises(ValueError, match="slots: expected"):
                agent.act(x, slots=slots)
    with pytest.raises(ValueError, match="LinUCB cannot fill a slate"):
        torchcb.LinUCB(agent.spec).act(x, slots=2)
    with pytest.raises(ValueError, match="slots: expected at most 2"):
        envs.Table({"size": [1.0, 2]}, ["a", "b"], slots=3)


def test_a_table_pays_each_place():
    table = envs.Table([[0.5]], rewards=[[1.0, 5, 3]], slots=2)
    outcome = table.play(rounds := table.draw(0, 1), torch.tensor([[2, 0]]))
    assert (outcome.reward.tolist(), outcome.regret.tolist()) == ([[3, 1]], [4])
    with pytest.raises(ValueError, match="different actions"):
        table.play(rounds, torch.tensor([[1, 1]]))
    check_env(envs.Ranking)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_refund_or_noise_does_not_hide_the_effect_of_position(noise, stream):
    agent, means = SquareCB(Ridge(Spec(1, 5))), torch.tensor([0.6, 0.5, 0.4, 0.3, 0.2])
    rates = torch.tensor([1, 0.5, 0.25])
    for step in range(40):
        decision = agent.act(torch.randn(250, 1, generator=stream), slots=3)
        mean = means[decision.action] * rates
        noisy = mean + noise * torch.randn(mean.shape, generator=stream)
        reward = noisy if noise else mean.bernoulli(generator=stream)
        reward[0, 0] = -5 if step == 1 else reward[0, 0]
        agent.learn(decision, reward)
    assert agent.examination.rates.tolist() == pytest.approx(rates.tolist(), abs=0.12)
