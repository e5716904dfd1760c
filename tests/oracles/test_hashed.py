import numpy as np
import pytest
import torch

from torchcb import Context, Spec
from torchcb.core import Requests
from torchcb.data import Schema
from torchcb.envs import News
from torchcb.functional import kalman_step
from torchcb.oracles import Hashed, Mixture, Ridge, default
from torchcb.testing import check_oracle

SCHEMA = Schema(open=True)


def rounds(rows, first=0):
    context = SCHEMA.context(Requests.of(rows, ["a", "b"]))
    context.round += first
    return context


def teach(oracle, rows, rewards, first=0):
    oracle.update(rounds(rows, first), torch.zeros(len(rows), dtype=torch.int64), rewards)


@pytest.mark.parametrize("spec", [Spec(4, 3), Spec(2, None, 3)])
def test_it_conforms_on_plain_columns(spec, device):
    check_oracle(lambda spec: Hashed(spec, bits=12).to(device), spec)


def test_the_default_conforms_on_tokens(device):
    check_oracle(lambda spec: default(spec).to(device), env=News(publishers=10))


def test_a_kalman_step_gives_the_exact_marginals(stream):
    mean, variance, noise = (torch.rand(n, generator=stream).double() + 0.1 for n in (5, 5, 3))
    features, y = torch.randn(3, 5, generator=stream).double(), torch.ones(3).double()
    covariance = (variance.reciprocal().diag() + features.T @ (features / noise[:, None])).inverse()
    exact = covariance @ (mean / variance + features.T @ (y / noise)), covariance.diagonal()
    torch.testing.assert_close(
        kalman_step(mean, variance, features, y - features @ mean, noise), exact
    )


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (0, -1), (5, 1e-6), (-1e6, 1e4)])
@pytest.mark.parametrize("noisy", [False, True])
def test_it_finds_the_means_of_clicks_and_of_amounts_in_any_unit(origin, unit, noisy):
    rng, oracle, means = (
        np.random.default_rng(0),
        Hashed(SCHEMA.spec(), 12),
        np.array([0.1, 0.3, 0.8]),
    )
    users = rng.integers(3, size=3000)
    rewards = (
        means[users] + 0.3 * rng.normal(size=3000) if noisy else rng.random(3000) < means[users]
    )
    teach(oracle, [{"user": f"u{user}"} for user in users], origin + unit * rewards)
    predicted, widths = oracle.estimate(rounds([{"user": f"u{user}"} for user in range(4)]))
    np.testing.assert_allclose((predicted[:3, 0] - origin) / unit, means, atol=0.05)
    assert oracle.link.logistic != noisy
    assert widths[:3, 0].max() < widths[3, 0]


def test_a_third_value_keeps_what_clicks_taught():
    oracle, rows = Hashed(SCHEMA.spec(), 12), [{"user": "u0"}, {"user": "u1"}]
    teach(oracle, rows * 1000, ([0, 1] * 9 + [1, 0]) * 100)
    teach(oracle, [{"user": "u2"}], [0.5])
    assert not oracle.link.logistic
    assert oracle(rounds(rows))[:, 0].tolist() == pytest.approx([0.1, 0.9], abs=0.07)


def test_a_burst_of_clicks_in_one_batch_does_not_overshoot():
    rng, oracle = np.random.default_rng(0), Hashed(SCHEMA.spec(), 12)
    teach(oracle, [{"user": f"u{i % 20}"} for i in range(3000)], rng.random(3000) < 0.01)
    teach(oracle, [{"user": "keen"}] * 64, [0, 1] * 32)
    assert 0.2 < oracle(rounds([{"user": "keen"}]))[0, 0] < 0.65


def test_with_a_half_life_old_rewards_fade():
    means = []
    for half_life in (None, 100):
        oracle = Hashed(SCHEMA.spec(), 10, half_life)
        teach(oracle, [{"user": "old"}, {"user": "other"}] * 500, [1, 0.1] * 499 + [0.9, 0])
        teach(oracle, [{"user": "other"}] * 100, [0.1, 0] * 50, first=5000)
        means.append(oracle(rounds([{"user": "old"}]))[0, 0])
    assert means[0] > 0.9 > 0.5 > means[1]


def test_it_learns_which_field_matters():
    rng, oracle = np.random.default_rng(0), Hashed(SCHEMA.spec(), 16)
    (shop, junk), effects = rng.integers(300, size=(2, 6000)), rng.normal(size=300)
    rows = [{"shop": f"s{s}", "junk": f"j{j}"} for s, j in zip(shop, junk, strict=True)]
    teach(oracle, rows, effects[shop] + rng.normal(size=6000))
    spread = {
        n: oracle(rounds([{n: f"{n[0]}{i}"} for i in range(300)]))[:, 0].std() for n in rows[0]
    }
    assert spread["junk"] < 0.15 < 0.8 < spread["shop"]


def test_a_full_table_keeps_its_frequent_values_and_gives_a_new_one_no_others_weight():
    rng, oracle = np.random.default_rng(0), Hashed(SCHEMA.spec(), 10)
    regular = rng.random(8000) < 0.1
    rows = [{"user": "regular" if r else f"u{i}"} for i, r in enumerate(regular)]
    teach(oracle, rows, rng.random(8000) < np.where(regular, 0.9, 0.2))
    means = oracle(rounds([{"user": "regular"}, *({"user": f"new{i}"} for i in range(50))]))[:, 0]
    assert means[0] > 0.8
    assert len(means[1:].unique()) == 1
    assert len(oracle.state_dict()["table.used"]) == 2**10


def test_an_oracle_that_cannot_read_tokens_refuses_them():
    with pytest.raises(ValueError, match="Ridge cannot read ids, lists, text or dates"):
        Ridge(Spec(2, 2, tokens=True))


def test_a_resting_oracle_is_seldom_asked_and_can_come_back(stream, monkeypatch):
    spec, asked = Spec(1, 1), []
    blind = Ridge(spec, penalty=1e12)
    mixture = Mixture(spec, [blind, eager := Ridge(spec, half_life=3)], resting=True)

    def learn(batches, slope):
        for _ in range(batches):
            x, noise = torch.randn(2, 64, 1, generator=stream).double()
            context = Context(x, round=torch.arange(64) + mixture.rows)
            mixture.update(context, torch.zeros(64, dtype=torch.int64), (slope * x + noise)[:, 0])
        return context

    context = learn(40, slope=0)
    assert (mixture.lost, mixture.stacking.weights.tolist()) == ([1], pytest.approx([1, 0]))
    monkeypatch.setattr(
        eager, "absorb", lambda *rows: asked.append(1) or Ridge.absorb(eager, *rows)
    )
    monkeypatch.setattr(eager, "forward", None)
    mixture(context)
    monkeypatch.delattr(eager, "forward")
    learn(64, slope=0)
    assert len(asked) == 2
    learn(200, slope=3)
    assert mixture.stacking.weights[1] > 0.5
