"""What must hold for every agent over K actions, each in all its main forms."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

import torchcb
from torchcb import Spec, agents, catalogue
from torchcb.cli import main
from torchcb.envs import Linear, Sphere
from torchcb.oracles import NeuralLinear, Ridge
from torchcb.testing import check_agent


def over(agent, oracle=Ridge, **fixed):
    return lambda spec, **options: agent(oracle(spec), **fixed | options)


small_network = partial(NeuralLinear, hidden=(16, 8))
AGENTS = {
    "Boltzmann": over(torchcb.Boltzmann),
    "EXP4": partial(torchcb.EXP4, policies=32),
    "EpsilonGreedy": over(torchcb.EpsilonGreedy),
    "EpsilonGreedy-constant": over(torchcb.EpsilonGreedy, epsilon=0.1),
    "ExploreFirst": over(torchcb.ExploreFirst, budget=100),
    "FALCON": over(torchcb.FALCON),
    "FastCB": over(torchcb.FastCB),
    "FastCB-reward": over(torchcb.FastCB, small="reward"),
    "Greedy": over(torchcb.Greedy),
    "LinTS": torchcb.LinTS,
    "LinUCB": torchcb.LinUCB,
    "PolicyEpsilonGreedy": torchcb.PolicyEpsilonGreedy,
    "PolicyEpsilonGreedy-finite": partial(torchcb.PolicyEpsilonGreedy, policies=32),
    "PolicyExploreFirst": partial(torchcb.PolicyExploreFirst, budget=100),
    "PolicyExploreFirst-finite": partial(torchcb.PolicyExploreFirst, policies=32, budget=100),
    "SpannerIGW": over(torchcb.SpannerIGW),
    "SquareCB": over(torchcb.SquareCB),
    "Thompson": over(torchcb.Thompson),
    "Thompson-neural": over(torchcb.Thompson, small_network),
    "UCB": over(torchcb.UCB),
    "UCB-neural": over(torchcb.UCB, small_network),
    "Uniform": torchcb.Uniform,
}
CLASSES = [name for name in AGENTS if "-" not in name]
every_agent = pytest.mark.parametrize("name", AGENTS)


@pytest.fixture
def trained(play, device):
    """An agent that has played sets of actions in 3 dimensions, whose number may vary."""

    def trained(name, rounds=150, reward=lambda r: r, **options):
        env = Sphere(features=3, actions=6)
        agent = AGENTS[name](replace(env.spec, actions=None), **options).to(device)
        if rounds:
            play(agent, env, rounds, batch_size=25, reward=reward)
        return agent

    return trained


@pytest.fixture
def sets(stream):
    return torch.randn(20, 6, 3, generator=stream) / 2


def test_no_agent_is_left_out():
    assert set(CLASSES) == set(catalogue.names(torchcb.Agent)) & set(agents.__all__)


@every_agent
@pytest.mark.parametrize(
    "spec", [Spec(4, 3), Spec(2, None, action_features=3, reward_range=(0, 1))], ids=["x", "sets"]
)
def test_conforms(name, spec, device):
    if name == "SpannerIGW" and not spec.action_features:
        with pytest.raises(ValueError, match="SpannerIGW needs action_features"):
            AGENTS[name](spec)
    else:
        check_agent(lambda spec: AGENTS[name](spec).to(device), spec)


@every_agent
def test_continues_exactly_from_a_file(name, trained, play, device, tmp_path):
    agent, env = trained(name, rounds=75, floor=0.01, seed=3), Sphere(features=3, actions=6)
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt").to(device)
    assert torch.equal(*(play(one, env, 200, 75, batch_size=25) for one in (agent, loaded)))
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


@every_agent
def test_propensities_are_the_sampled_frequencies(name, trained, sets):
    agent, draws = trained(name, floor=0.002), 4000
    probs = agent.probs(action_features=sets[0])[0]
    decision = agent.act(action_features=sets[0].expand(draws, -1, -1))
    torch.testing.assert_close(decision.propensity, probs[decision.action])
    frequency = decision.action.bincount(minlength=6) / draws
    assert ((frequency - probs).abs() < 5 * (probs * (1 - probs) / draws).sqrt()).all()


@every_agent
@pytest.mark.parametrize("rounds", [0, 150])
def test_a_masked_action_is_as_good_as_absent(name, rounds, trained, sets):
    agent, mask = trained(name, rounds), torch.tensor([1, 0, 1, 1, 0, 1], dtype=torch.bool)
    probs = agent.probs(action_features=sets, mask=mask).cpu()
    assert (probs[:, ~mask] == 0).all()
    without = agent.probs(action_features=sets[:, mask]).cpu()
    torch.testing.assert_close(probs[:, mask], without, rtol=0, atol=1e-5)
    alone = torch.eye(6, dtype=torch.bool)
    assert torch.equal(
        agent.act(action_features=sets[:6], mask=alone).action.cpu(), torch.arange(6)
    )
    with pytest.raises(ValueError, match="at least one allowed action"):
        agent.act(action_features=sets, mask=torch.zeros(6, dtype=torch.bool))


@every_agent
def test_ties_are_shared(name, trained, stream):
    # Halves of whole numbers, in 16 places, so that twins get the same score to the last bit.
    twins = (torch.randint(-2, 3, (20, 8, 3), generator=stream) / 2).repeat(1, 2, 1)
    probs = trained(name).probs(action_features=twins)
    torch.testing.assert_close(probs[:, :8], probs[:, 8:])


@every_agent
def test_permuting_actions_permutes_probs(name, trained, sets):
    agent, order = trained(name), [3, 0, 5, 1, 4, 2]
    permuted = agent.probs(action_features=sets[:, order])
    expected = agent.probs(action_features=sets)[:, order]
    torch.testing.assert_close(permuted, expected, rtol=0, atol=1e-5)


@every_agent
def test_floor(name, trained, sets):
    agent = trained(name, floor=0.1)
    assert agent.act(action_features=sets).probs.min() >= 0.1 - 1e-12
    with pytest.raises(ValueError, match="floor: expected at most 1/12"):
        agent.act(action_features=sets.repeat(1, 2, 1))


@every_agent
def test_the_unit_of_reward_does_not_matter(name, trained, sets):
    plain, scaled = trained(name), trained(name, reward=lambda r: 1000 * r - 500)
    probs = (agent.probs(action_features=sets) for agent in (plain, scaled))
    torch.testing.assert_close(*probs, rtol=0, atol=1e-3)


@every_agent
def test_seeds_differ_and_repeat(name, trained, play):
    """The floor gives a deterministic agent something to draw."""
    env = Sphere(features=3, actions=6)
    first, again, other = (
        play(trained(name, 0, floor=0.05, seed=seed), env, 50, batch_size=25) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@every_agent
def test_stays_finite_on_constant_duplicate_and_huge_columns(name, device, stream):
    agent = AGENTS[name](Spec(3, 4, action_features=3)).to(device)
    for _ in range(6):
        column = torch.randn(25, 5, 1, generator=stream)
        columns = torch.cat([1e6 * column, 1e6 * column, torch.ones_like(column)], 2)
        decision = agent.act(columns[:, 0], columns[:, 1:])
        assert (decision.probs >= 0).all()
        assert (decision.probs.sum(1) - 1).abs().max() < 1e-9
        agent.learn(decision, column[:, 0, 0])


@every_agent
def test_takes_whole_numbers_after_floats(name, trained, sets):
    agent, twin = trained(name, 25), trained(name, 25)
    for one, features in ((agent, (4 * sets).round()), (twin, (4 * sets).round().long())):
        one.learn(one.act(action_features=features), sets[:, 0, 0])
    torch.testing.assert_close(*(one.probs(action_features=sets) for one in (agent, twin)))


@every_agent
def test_refuses_an_impossible_propensity(name, trained, sets, unchanged):
    agent = trained(name, 25)
    decision = agent.act(action_features=sets)
    for propensity in (0, 50):
        decision.propensity[7] = propensity
        with unchanged(agent), pytest.raises(ValueError, match=r"propensity.*row 7"):
            agent.learn(decision, torch.ones(20))


@every_agent
def test_makes_tensors_on_its_own_device(name, play, sets):
    env = Sphere(features=3, actions=6)
    agent, mask, reward = AGENTS[name](env.spec), sets[..., 0] > -9, sets[:, 0, 0]
    with torch.device("meta"):
        for allowed in (None, mask, None):
            agent.learn(decision := agent.act(action_features=sets, mask=allowed), reward)
    assert decision.probs.device.type == "cpu"


@pytest.mark.parametrize("name", [name for name in AGENTS if name != "Uniform"])
def test_learns(name, play, device):
    env = Sphere(features=3, actions=6, noise=0.2)
    regret, blind = (
        play(AGENTS[one](env.spec).to(device), env, 1000, batch_size=25)[-300:].mean()
        for one in (name, "Uniform")
    )
    assert regret < 0.4 * blind


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [
        ("Boltzmann", "temperature", [0, -1, float("inf")]),
        ("EXP4", "eta_scale", [0]),
        ("EXP4", "policies", [0, 2.5, None, torch.nn.Linear(1, 1), [min, max]]),
        ("EpsilonGreedy", "epsilon", [0, 1.5, "fast", float("nan")]),
        ("ExploreFirst", "budget", [0, 0.5, None]),
        ("FALCON", "gamma_scale", [0]),
        ("FastCB", "gamma_scale", [0]),
        ("FastCB", "small", ["gain"]),
        ("LinTS", "draws", [0]),
        ("LinTS", "scale", [0]),
        ("PolicyEpsilonGreedy", "epsilon", [0]),
        ("PolicyEpsilonGreedy", "lr", [0]),
        ("PolicyEpsilonGreedy", "policies", [0, "linear", torch.nn.ReLU()]),
        ("PolicyExploreFirst", "budget", [0, None]),
        ("SpannerIGW", "gamma_scale", [0]),
        ("Thompson", "scale", [0]),
        ("UCB", "scale", [0, float("nan")]),
        *[(name, "floor", [-0.1, 2]) for name in CLASSES],
    ],
)
def test_refuses_a_degenerate_setting_by_name(name, option, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{option}: expected"):
            AGENTS[name](Sphere().spec, **{option: value})


@pytest.mark.parametrize("name", CLASSES)
def test_refuses_a_product_context(name):
    with pytest.raises(ValueError, match="product context"):
        AGENTS[name](Spec(0, 2, coordinates=3))


@pytest.mark.parametrize("name", CLASSES)
def test_runs_from_the_command(name, tmp_path):
    oracle = ["--oracle", "NeuralLinear"] if name in ("UCB", "Thompson") else []
    options = ["--env", "Sphere", "--rounds", "30", "--batch-size", "10", "--out", str(tmp_path)]
    assert main(["train", "--agent", name, *oracle, *options, "--device", "cpu"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["rounds"] == 30
    assert (result["policy_regret"] is not None) == (name == "EXP4")


@pytest.mark.parametrize("name", [name for name in AGENTS if name != "SpannerIGW"])
def test_plays_a_single_action(name, play):
    env = Linear(features=2, actions=1)
    assert (play(AGENTS[name](env.spec), env, 120, batch_size=30) == 0).all()


@pytest.mark.parametrize(
    ("name", "option"),
    [("LinTS", "draws"), ("EXP4", "policies"), ("PolicyExploreFirst", "policies")],
)
def test_refuses_a_setting_that_cannot_fit_in_memory(name, option):
    with pytest.raises(ValueError, match=f"^{option}: .* would need [0-9,.]+ GiB"):
        AGENTS[name](Sphere().spec, **{option: 10**13})
