import copy

import numpy as np
import pytest
import torch
from sklearn import linear_model

from torchcb import Context, Spec
from torchcb.core import memory
from torchcb.oracles import Ridge
from torchcb.testing import check_oracle


def with_one(x):
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], -1)


def direct(rows, rewards, queries, penalty, middle):
    inverse = np.linalg.inv(rows.T @ rows + penalty * np.eye(rows.shape[1]))
    leverage = np.einsum("...i,ij,...j", queries, inverse, queries)
    return middle + queries @ inverse @ rows.T @ (rewards - middle), leverage


def teach(oracle, context, action, reward, order):
    for rows in order.tensor_split([1, 2, 10, 50]):
        oracle.update(context[rows], action[rows], reward[rows])


def test_each_actions_model_is_a_direct_solve(stream, device):
    x, reward = torch.randn(200, 5, generator=stream), torch.randn(200, generator=stream) + 3
    action = torch.randint(3, (200,), generator=stream)  # the fourth action is never played
    oracle, context = Ridge(Spec(5, 4), penalty=2, centre=False).to(device), Context(x).to(device)
    order = torch.randperm(200, generator=stream)
    teach(oracle, context, action.to(device), reward.to(device), order)
    rows, r = with_one(x.double().numpy()), reward.double().numpy()
    for a in range(4):
        own = action.numpy() == a
        mean, leverage = direct(rows[own], r[own], rows, 2, (r.min() + r.max()) / 2)
        np.testing.assert_allclose(oracle(context)[:, a].cpu(), mean, rtol=1e-10)
        np.testing.assert_allclose(oracle.leverage(context)[:, a].cpu(), leverage, rtol=1e-10)


@pytest.mark.parametrize("columns", [3, 9])  # leverage is found one way for few, another for many
def test_the_shared_model_is_a_direct_solve_on_products(columns, stream, device, monkeypatch):
    monkeypatch.setattr(memory, "TILE", 500)
    x = torch.randn(90, 2, generator=stream)
    features = torch.randn(90, 4, columns, generator=stream)
    action, reward = torch.randint(4, (90,), generator=stream), torch.rand(90, generator=stream)
    oracle = Ridge(Spec(2, None, columns, reward_range=(0, 1)), centre=False).to(device)
    context = Context(x, features).to(device)
    teach(oracle, context, action.to(device), reward.to(device), torch.arange(90))
    products = np.einsum("bi,bkj->bkij", with_one(x.numpy()), with_one(features.numpy()))
    products = products.reshape(90, 4, -1)
    mean, leverage = direct(products[range(90), action], reward.double().numpy(), products, 1, 0.5)
    np.testing.assert_allclose(oracle(context).cpu(), mean, atol=1e-10)
    np.testing.assert_allclose(oracle.leverage(context).cpu(), leverage, atol=1e-10)


@pytest.mark.parametrize("offset", [0, 2020, 1.8e9])
def test_it_is_scikit_learns_ridge_whatever_the_offset(offset, stream, device):
    x = offset + torch.randn(200, 5, generator=stream).double()
    reward, action = 3 + torch.randn(200, generator=stream).double(), torch.arange(200) % 3
    oracle, context = Ridge(Spec(5, 4), penalty=2).to(device), Context(x).to(device)
    teach(oracle, context, action.to(device), reward.to(device), torch.arange(200))
    means = oracle(context).cpu()
    for a in range(3):
        fitted = linear_model.Ridge(2, solver="svd").fit(x[action == a], reward[action == a])
        np.testing.assert_allclose(means[:, a], fitted.predict(x), atol=1e-5)
    np.testing.assert_allclose(means[:, 3], reward.mean())  # the untried action
    torch.testing.assert_close(oracle.estimate(context)[1], oracle.width(context))


def test_no_offset_matters_with_action_features(stream):
    x, features = torch.randn(90, 2, generator=stream), torch.randn(90, 4, 3, generator=stream)
    action, reward, means = torch.arange(90) % 4, torch.rand(90, generator=stream), []
    for offset in (0, 1e6):
        oracle = Ridge(Spec(2, None, 3))
        context = Context(x.double() + offset, features.double() - offset)
        teach(oracle, context, action, reward, torch.arange(90))
        means.append(oracle(context))
    torch.testing.assert_close(*means)


@pytest.mark.parametrize("penalty", [4, 256])
def test_it_learns_the_penalty_that_made_the_weights(penalty, stream):
    x, action = torch.randn(8192, 20, generator=stream), torch.arange(8192) % 4
    weights = torch.randn(4, 20, generator=stream) / penalty**0.5
    reward = (x * weights[action]).sum(1) + torch.randn(8192, generator=stream)
    (oracle := Ridge(Spec(20, 4))).update(Context(x), action, 1000 * reward - 500)
    assert penalty / 2 <= oracle.fit.penalties[0] <= 2 * penalty


def test_vaw_counts_the_query_and_keeps_its_regret_bound(stream):
    """The rewards are an adversary's: always the end of the range farther from the prediction."""
    x = torch.nn.functional.normalize(torch.randn(400, 3, generator=stream).double())
    oracle, rows = Ridge(Spec(3, 1, reward_range=(0, 1)), vaw=True), with_one(x.numpy())
    rewards, loss = np.zeros(400), 0
    for t in range(400):
        prediction = oracle(Context(x[t : t + 1])).item()
        gram = np.eye(4) + rows[: t + 1].T @ rows[: t + 1]
        expected = 0.5 + rows[t] @ np.linalg.solve(gram, rows[:t].T @ (rewards[:t] - 0.5))
        assert prediction == pytest.approx(expected, abs=1e-10)
        rewards[t] = prediction < 0.5
        loss += (prediction - rewards[t]) ** 2
        oracle.update(Context(x[t : t + 1]), torch.tensor([0]), rewards[t : t + 1])
    best = np.linalg.lstsq(rows, rewards)[1].item()
    assert 0 < loss - best <= oracle.regret_bound(400)


def test_constant_duplicate_and_huge_columns_stay_accurate(stream):
    oracle = Ridge(Spec(6, 1))
    for _ in range(20):
        u, v = torch.randn(2, 20_000, generator=stream, dtype=torch.float64)
        columns = [1e6 * u, 1e6 * u, 1e6 * (u + v), 1e6 * v, 0 * u, 0 * u + 1e6]
        context = Context(torch.stack(columns, 1))
        oracle.update(context, torch.zeros(20_000, dtype=torch.int64), u - v)
    torch.testing.assert_close(oracle(context)[:, 0], u - v, rtol=0, atol=1e-4)
    assert oracle.width(context).isfinite().all()


def test_a_row_that_would_overflow_is_refused(unchanged):
    oracle, x = Ridge(Spec(1, 2)), torch.tensor([[1.0], [1e200]], dtype=torch.float64)
    with unchanged(oracle), pytest.raises(ValueError, match=r"x: .* 1e\+200"):
        oracle.update(Context(x), torch.tensor([0, 1]), torch.ones(2))


def test_a_model_too_large_is_refused_with_its_size():
    with pytest.raises(ValueError, match="GiB"):
        Ridge(Spec(100_000, 100))


@pytest.mark.parametrize("vaw", [False, True])
@pytest.mark.parametrize(
    "spec", [Spec(4, 3), Spec((2, 3), 4), Spec(0, 3), Spec(3, None, 2), Spec(0, 5, 2)], ids=str
)
def test_it_conforms(spec, vaw):
    check_oracle(lambda spec: Ridge(spec, vaw=vaw), spec)


def test_huge_duplicate_action_features_keep_their_leverage(stream):
    oracle, x = Ridge(Spec(2, None, 2), centre=False), torch.randn(40, 2, generator=stream).double()
    prices = torch.rand(40, 8, 1, generator=stream).double() + 1
    prices *= torch.logspace(6, 12, 40).view(-1, 1, 1)
    context = Context(x, prices.expand(-1, -1, 2))
    for row in context.split(1):
        oracle.update(row, torch.tensor([0]), torch.ones(1))
    last = context[-1:]
    products = np.einsum("bi,bkj->kij", with_one(last.x), with_one(last.action_features))
    expected = oracle.fit.leverage(torch.from_numpy(products).flatten(1)).T
    torch.testing.assert_close(oracle.leverage(last), expected, rtol=1e-5, atol=0)


def test_a_trained_ridge_takes_back_an_earlier_state_exactly(stream):
    oracle, context = Ridge(Spec(2, 1)), Context(torch.randn(260, 2, generator=stream))
    action, reward = torch.zeros(260, dtype=torch.int64), torch.rand(260, generator=stream)
    for row in range(260):
        if row == 256:  # the penalty was just learned, so the prior is not the mean
            state, means = copy.deepcopy(oracle.state_dict()), oracle(context)
        oracle.update(context[[row]], action[[row]], reward[[row]])
    assert state["prior"] != state["rewards.mean"]
    oracle.load_state_dict(state)
    assert torch.equal(oracle(context), means)


def test_it_learns_on_after_an_update_in_inference_mode(stream):
    context = Context(torch.randn(5, 2, generator=stream))
    action, reward = torch.zeros(5, dtype=torch.int64), torch.rand(5, generator=stream)
    means = []
    for inference in (False, True):
        oracle = Ridge(Spec(2, 2))
        with torch.inference_mode(inference):
            oracle.update(context, action, reward)
        oracle.update(context[:1], action[:1], reward[:1])
        means.append(oracle(context))
    assert torch.equal(*means)
