import pytest
import torch
from sklearn.datasets import load_digits
from torch.overrides import TorchFunctionMode

from torchcb import Context, LinUCB, Spec, SquareCB, oracles
from torchcb.core import memory
from torchcb.envs import Linear, Table, Trap
from torchcb.testing import check_oracle


class LargestTensor(TorchFunctionMode):
    """Notes the size of the largest tensor that is computed. Views of weights do not count."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None:
            self.size = max(self.size, result.numel())
        return result


def default(spec, seed=0):
    return SquareCB(oracles.default(spec, seed=seed), seed=seed)


@pytest.mark.parametrize(
    "spec", [Spec(4, 3), Spec((2, 2), None, 3), Spec(0, 4, 2), Spec(0, 3), Spec(300, 3)], ids=str
)
def test_conforms(spec):
    check_oracle(oracles.default, spec)


def test_it_makes_far_fewer_mistakes_on_digits_than_linucb(play, device):
    env = Table(*load_digits(return_X_y=True))
    ours, linear = (
        play(agent.to(device), env, 1500, batch_size=15).sum()
        for agent in (default(env.spec), LinUCB(env.spec))
    )
    assert ours < 0.6 * linear


def test_it_is_close_to_linucb_on_a_linear_problem(play):
    env = Linear(8, 5)
    ours, best = (play(a(env.spec), env, 2000, batch_size=10).sum() for a in (default, LinUCB))
    assert ours < 1.5 * best


def test_it_escapes_from_a_run_of_bad_luck(play):
    agent = default((env := Trap(chance=0.7)).spec)
    action = torch.arange(10) % 2
    agent.oracle.update(env.draw(0, 10).context, action, 0.5 * (1 - action))
    assert play(agent, env, 3000, batch_size=50)[-200:].mean() < 0.2 * 0.2


@pytest.mark.parametrize("pay", [0.9, 0.1])
def test_a_late_action_is_tried_and_kept_only_if_it_is_the_best(pay, stream):
    agent, items = default(Spec(0, None, 4)), torch.randn(21, 4, generator=stream)
    pays = torch.cat([0.6 * torch.rand(20, generator=stream), torch.tensor([pay])])
    plays = []
    for offered in [20] * 40 + [21] * 20:
        decision = agent.act(action_features=items[:offered].expand(25, -1, -1))
        agent.learn(decision, pays[decision.action])
        plays.append((decision.action == 20).sum().item())
    assert plays[-1] >= 23 if pay > 0.6 else sum(plays) <= 30


def test_play_is_uniform_until_two_rewards_differ():
    agent, x = default(Spec(2, 4)), torch.eye(2)
    for _ in range(10):
        agent.learn(agent.act(x), [-7, -7])
    assert agent.probs(x).unique().tolist() == [0.25]


def test_constant_duplicate_huge_and_outlying_columns_are_learned_from(stream):
    agent, mistakes = default(Spec(5, 2)), []
    for turn in range(40):
        z = torch.randn(20, generator=stream).double()
        x = torch.stack([1e6 * z + 1e12, 1e6 * z + 1e12, 0 * z + 3, 1e-9 * z, 0 * z], 1)
        x[0, 4] = 1e30 * (turn == 10)
        decision = agent.act(x)
        agent.learn(decision, right := decision.action == (z > 0))
        mistakes.append((~right).sum().item())
    assert sum(mistakes[20:]) < 20


@pytest.mark.parametrize("name", ["default", "Kernel", "ScaledRidge", "MLP", "NeuralLinear"])
def test_numbers_too_large_to_square_are_refused_and_change_nothing(name, unchanged):
    oracle = getattr(oracles, name)(Spec(1, 2))
    x = torch.tensor([[1], [1e200]], dtype=torch.float64)
    with unchanged(oracle), pytest.raises(ValueError, match=r"x: expected .* row 1"):
        oracle.update(Context(x), torch.tensor([0, 1]), torch.tensor([0.0, 1]))


@pytest.mark.parametrize("spec", [Spec(3, 4), Spec(3, 4, 2)], ids=str)
def test_every_tensor_is_made_on_the_inputs_device(spec, stream):
    agent = SquareCB(oracles.default(spec, capacity=8))
    x, features = torch.randn(30, 3, generator=stream), torch.randn(4, 2, generator=stream)
    with torch.device("meta"):
        for _ in range(3):
            decision = agent.act(x, features if spec.action_features else None)
            agent.learn(decision, x[:, 0] * decision.action)
    assert agent.probs(decision.context).isfinite().all()


def test_booleans_count_as_zeros_and_ones(stream):
    x = torch.randn(30, 3, generator=stream) > 0
    features = torch.randn(4, 2, generator=stream) > 0
    probs = []
    for dtype in (torch.bool, torch.float64):
        agent, given = default(Spec(3, 4, 2)), (x.to(dtype), features.to(dtype))
        decision = agent.act(*given)
        agent.learn(decision, x[:, 0] * decision.action)
        probs.append(agent.probs(*given))
    assert torch.equal(*probs)


def test_rewards_too_close_to_divide_by_are_survived(stream):
    agent, x = default(Spec(2, 3)), torch.randn(30, 2, generator=stream).double()
    for _ in range(3):
        agent.learn(agent.act(x), 1e-320 * x[:, 0])
    assert agent.probs(x).isfinite().all()


@pytest.mark.parametrize("spec", [Spec(16, 10**8), Spec(10**10, 2)], ids=str)
def test_a_problem_that_would_outgrow_memory_is_refused(spec):
    with pytest.raises(ValueError, match="GiB, over the limit"):
        oracles.default(spec)


@pytest.mark.parametrize(
    ("spec", "members"),
    [
        (Spec(16, 5000), ["MLP", "ScaledRidge"]),
        (Spec(255, 5000), ["MLP"]),
        (Spec(2000, 300), ["MLP"]),
        (Spec(2000, 3), ["Kernel", "MLP"]),
    ],
    ids=str,
)
def test_a_member_that_could_outgrow_memory_is_left_out(spec, members, stream):
    agent, x = default(spec), torch.randn(12, spec.size, generator=stream)
    agent.learn(agent.act(x), x[:, 0])
    assert [type(oracle).__name__ for oracle in agent.oracle.oracles] == members
    assert agent.probs(x).std(1).min() > 0


def test_the_network_alone_still_tries_a_late_action(stream):
    agent = SquareCB(oracles.default(Spec(300, 3), hidden=(16,), half_life=100))
    assert len(agent.oracle.oracles) == 1
    for offered in [2] * 15 + [3] * 10:
        x = torch.randn(20, 300, generator=stream)
        decision = agent.act(x, mask=torch.arange(3) < offered)
        agent.learn(decision, torch.tensor([0.0, 0.6, 1])[decision.action])
    assert decision.probs[:, 2].mean() > 0.8


@pytest.mark.parametrize("name", ["Kernel", "MLP", "NeuralLinear"])
@pytest.mark.parametrize("spec", [Spec(8, 10, 2), Spec(8, 10)], ids=str)
def test_tiles_bound_the_memory_and_change_nothing(name, spec, monkeypatch, stream):
    x, features = torch.randn(300, 8, generator=stream), torch.randn(300, 10, 2, generator=stream)
    context, oracle = (
        Context(x, features if spec.action_features else None),
        getattr(oracles, name)(spec),
    )
    oracle.update(context[:30], torch.arange(30) % 10, x[:30, 0])
    whole = oracle(context)
    monkeypatch.setattr(memory, "TILE", 5000)
    with LargestTensor() as largest:
        tiled = oracle(context)
    torch.testing.assert_close(tiled, whole, atol=1e-5, rtol=0)
    assert largest.size <= 2 * 5000
