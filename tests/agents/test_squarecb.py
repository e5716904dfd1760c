import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from torchcb import Oracle, Spec, SquareCB, oracles
from torchcb.core import generator
from torchcb.envs import Clicks, Linear
from torchcb.oracles import MLP, Ridge

SPEC = Spec(2, 3)
X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
NAN = float("nan")


class Fixed(Oracle):
    def __init__(self, *scores):
        super().__init__()
        self.scores = torch.tensor(scores)

    def forward(self, context):
        return self.scores.expand(len(context), -1)

    def update(self, context, action, reward):
        pass


def test_one_round_at_a_time_is_the_lectures_four_steps():
    env, gamma, actions = Linear(3, 4), 30.0, 4
    rounds = env.draw(0, 300)
    spec = replace(env.spec, reward_range=(-9, 9))
    agent = SquareCB(Ridge(spec, centre=False), gamma=gamma, seed=5, clip=False)
    uniforms = torch.rand(300, generator=generator(5, "sample"), dtype=torch.float64).numpy()
    gram, moment = np.tile(np.eye(4), (actions, 1, 1)), np.zeros((actions, 4))
    for t, (x, rewards) in enumerate(zip(rounds.context.x, rounds.rewards.numpy(), strict=True)):
        z = np.append(x.numpy().astype(float), 1)
        y = np.array([z @ np.linalg.solve(gram[a], moment[a]) for a in range(actions)])
        b = y.argmax()
        p = 1 / (actions + gamma * (y[b] - y))
        tied = y == y[b]  # only while actions are untried
        p[tied] = (1 - p[~tied].sum()) / tied.sum()
        a = np.searchsorted(p.cumsum(), uniforms[t])
        gram[a] += np.outer(z, z)
        moment[a] += z * rewards[a]

        decision = agent.act(x[None])
        agent.learn(decision, rewards[decision.action.numpy()])
        assert decision.action.item() == a
        np.testing.assert_allclose(decision.probs[0], p, rtol=1e-7)


def test_propensities_are_the_sampled_frequencies(device):
    agent = SquareCB(Fixed(0.9, 0.5, 0.1, 2.0), gamma=10, floor=0.05)
    decision = agent.act(torch.zeros(100_000, 1, device=device), mask=[True, True, True, False])
    expected = torch.tensor([59 / 77, 1 / 7, 1 / 11]) * 0.85 + 0.05
    frequency = decision.action.bincount(minlength=4) / 100_000
    torch.testing.assert_close(frequency[:3], expected, rtol=0, atol=0.005)
    assert frequency[3] == 0
    torch.testing.assert_close(decision.propensity.float(), expected[decision.action])


def test_play_is_uniform_until_two_rewards_differ():
    agent = SquareCB(Fixed(1.0, 0.0))
    agent.learn(agent.act(torch.zeros(999, 1)), np.full(999, 0.1))
    assert agent.probs(X).tolist() == [[0.5, 0.5]] * 2
    agent.learn(agent.act(torch.zeros(20, 1)), [0.1] * 19 + [1])  # scales wait for 2% more rows
    assert agent.probs(X)[0, 0] > 0.9


def test_the_theorems_gamma():
    spec = Spec(2, 3, reward_range=(-1, 3), horizon=4)
    agent = SquareCB(Ridge(spec), gamma="theorem", oracle_regret=5, delta=0.1)
    decision = agent.act(X, mask=[[True, True, True], [True, False, True]])
    expected = [math.sqrt(k * 4 / (5 + math.log(20))) / 4 for k in (3, 2)]
    assert decision.extras["gamma"].tolist() == pytest.approx(expected)
    with pytest.raises(ValueError, match="reward: expected -1 to 3"):
        agent.learn(decision, [0, 3.5])
    with pytest.raises(ValueError, match="horizon"):
        agent.act(torch.zeros(3, 2))


def test_a_callable_gamma_gets_the_number_of_the_next_reward():
    agent = SquareCB(Ridge(SPEC), gamma=lambda t: 10 * t)
    agent.learn(agent.act(X), [0, 1])
    assert agent.act(X).extras["gamma"].tolist() == [30, 30]


@pytest.mark.parametrize(
    "option",
    [
        {"gamma": -1},
        {"gamma": math.inf},
        {"gamma": NAN},
        {"gamma": "auto"},
        {"gamma": "theorem"},
        {"floor": 2},
        {"optimism": -1},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_degenerate_setting_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        SquareCB(Fixed(0.0, 1.0), **option)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": torch.zeros(2)}, r"x: expected shape \(\w+, 2\), got \(2,\)"),
        ({"x": torch.zeros(0, 2)}, "at least one row"),
        ({"x": [[0, 1], [NAN, 0]]}, "x: expected finite numbers.*, got nan in row 1"),
        ({"x": [["a", "b"]]}, "x: expected a tensor or an array of numbers"),
        ({"x": X, "mask": [[True] * 3, [False] * 3]}, "at least one allowed action.* row 1"),
        ({"x": X, "mask": torch.ones(2, 3)}, "mask: expected booleans"),
        ({"x": X, "mask": [True, True]}, r"mask: expected shape \(2, 3\)"),
        ({"x": X, "action_features": torch.zeros(3, 1)}, "action_features: expected none"),
        ({"choices": torch.zeros(2, 2, 2)}, "cannot play a product context"),
    ],
)
def test_a_bad_context_is_refused_and_changes_nothing(inputs, message, unchanged):
    agent = SquareCB(Ridge(SPEC))
    with unchanged(agent), pytest.raises(ValueError, match=message):
        agent.act(**inputs)


@pytest.mark.parametrize("oracle", [Ridge, MLP, oracles.default])
@pytest.mark.parametrize(
    ("change", "reward", "message"),
    [
        ({}, [0, NAN], "reward: .* row 1"),
        ({}, [math.inf, 0], "reward: .* row 0"),
        ({}, [0, 1e200], "reward: .* row 1"),
        ({}, [[0], [1]], "reward: expected shape"),
        ({"propensity": torch.tensor([0.5, 0])}, [0, 1], "propensity: .* row 1"),
        ({"propensity": torch.tensor([50, 0.5])}, [0, 1], "propensity: .* row 0"),
        ({"action": torch.tensor([0, 3])}, [0, 1], "action: .* row 1"),
        ({"action": torch.tensor([-1, 0])}, [0, 1], "action: .* row 0"),
    ],
)
def test_bad_feedback_is_refused_and_changes_nothing(oracle, change, reward, message, unchanged):
    agent = SquareCB(oracle(SPEC))
    decision = replace(agent.act(X), **change)
    with unchanged(agent), pytest.raises(ValueError, match=message):
        agent.learn(decision, reward)


def test_an_oracles_nan_or_wrong_shape_is_named():
    with pytest.raises(ValueError, match="Fixed's predictions: expected finite"):
        SquareCB(Fixed(0.0, NAN)).act(X)
    with pytest.raises(ValueError, match=r"Fixed's predictions: expected shape \(2, 3\)"):
        SquareCB(Fixed(0.0, 1.0), spec=SPEC).act(X)
    assert SquareCB(Fixed(0.0, NAN)).act(X, mask=[True, False]).action.tolist() == [0, 0]


def test_a_frame_of_floats_and_booleans_is_numbers():
    frame = pd.DataFrame({"a": [0.5, 2.0], "b": [True, False]})
    assert SquareCB(Ridge(SPEC)).act(frame).context.x.tolist() == [[0.5, 1], [2, 0]]


def test_a_decision_owns_its_context():
    x = np.ones((2, 2))
    decisions = [SquareCB(Ridge(SPEC)).act(given) for given in (x, torch.from_numpy(x))]
    x[:] = 7
    assert [decision.context.x.max().item() for decision in decisions] == [1, 1]


@pytest.mark.parametrize("oracle", [Ridge, MLP, oracles.default])
def test_the_rewards_unit_does_not_matter(oracle, play):
    env = Linear(4, 3)
    plain = play(SquareCB(oracle(env.spec)), env, 600).sum()
    scaled = play(SquareCB(oracle(env.spec)), env, 600, reward=lambda r: 1000 * r - 500).sum()
    assert scaled.item() == pytest.approx(plain.item(), rel=0.05)
    assert plain < 0.4 * play(SquareCB(Fixed(0.0, 0.0, 0.0)), env, 600).sum()


def test_it_learns_from_rare_clicks(play):
    env = Clicks()
    regret, means = play(SquareCB(Ridge(env.spec)), env, 100_000), env.draw(0, 10_000).means
    assert regret[-10_000:].sum() < 0.5 * (means.amax(1) - means.mean(1)).sum()


@pytest.mark.parametrize("oracle", [Ridge, oracles.default])
def test_a_new_action_is_tried_promptly(oracle):
    agent, catalogue = SquareCB(oracle(Spec(0, None, action_features=4))), torch.eye(4)
    pays = torch.tensor([0.2, 0.5, 0.4, 0.9])
    for offered in [3] * 50 + [4] * 30:
        decision = agent.act(action_features=catalogue[:offered].expand(10, -1, -1))
        agent.learn(decision, pays[decision.action])
    assert decision.probs[0, 3] > 0.9


@pytest.mark.parametrize("oracle", [Ridge, oracles.default])
def test_an_action_that_was_masked_is_tried_promptly(oracle):
    agent, pays = SquareCB(oracle(Spec(1, 4))), torch.tensor([0.2, 0.5, 0.4, 0.9])
    for offered in [3] * 50 + [4] * 30:
        decision = agent.act(torch.ones(10, 1), mask=torch.arange(4) < offered)
        agent.learn(decision, pays[decision.action])
    assert decision.probs[0, 3] > 0.9


def test_seeds_repeat_and_differ(play):
    env = Linear(4, 3)
    runs = [play(SquareCB(Ridge(env.spec), seed=seed), env, 60) for seed in (0, 0, 1)]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_acting_keeps_no_memory():
    agent = SquareCB(MLP(SPEC))
    sizes = {key: value.shape for key, value in agent.state_dict().items()}
    decisions = [agent.act(X) for _ in range(50)]
    assert {key: value.shape for key, value in agent.state_dict().items()} == sizes
    assert not any(decision.probs.requires_grad for decision in decisions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_learns_under_the_callers_grad_mode(mode, play):
    env = Linear(4, 3)
    inside, outside = SquareCB(MLP(env.spec)), SquareCB(MLP(env.spec))
    with mode():
        regret = play(inside, env, 30)
    assert torch.equal(regret, play(outside, env, 30))


@pytest.mark.parametrize("oracle", [Ridge, MLP])
@pytest.mark.parametrize("features", [None, torch.eye(3)])
def test_tensors_are_made_on_the_inputs_device(oracle, features):
    spec = replace(SPEC, action_features=0 if features is None else 3)
    agent = SquareCB(oracle(spec), floor=0.1)
    with torch.device("meta"):
        for _ in range(2):
            decision = agent.act(X, features, mask=[True, True, False])
            agent.learn(decision, [0, 1])
        assert agent.probs(X, features).device.type == "cpu"


def test_a_batch_that_cannot_fit_is_refused_with_its_size(unchanged):
    agent = SquareCB(Ridge(Spec(1, 10_000)))
    with (
        unchanged(agent),
        pytest.raises(ValueError, match=r"actions would need 5,960.5 GiB"),
    ):
        agent.act(torch.zeros(10_000_000, 1))
