import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from torchcb.logs import estimators
from torchcb.logs.intervals import cressie_read_interval, padded_interval, quantile


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


WEIGHT, REWARD = tensor(0, 1, 2, 6), tensor(1, 0, 1, 1)
PARTS = WEIGHT, REWARD - 0.5, tensor(0.2, 0.4, 0.6, 0.4)


def test_cases_worked_by_hand():
    assert estimators.ips(WEIGHT, REWARD) == 2
    assert estimators.snips(WEIGHT, REWARD) == pytest.approx(8 / 9)
    assert estimators.doubly_robust(*PARTS) == pytest.approx(0.4 + 3.5 / 4)
    assert estimators.self_normalised_dr(*PARTS) == pytest.approx(0.4 + 3.5 / 9)
    assert estimators.switch_dr(*PARTS, 2) == pytest.approx(0.4 + 0.5 / 4)
    assert estimators.shrinkage_dr(*PARTS, 4) == pytest.approx(0.4 + (-0.8 + 1 + 0.6) / 8)
    assert estimators.effective_sample_size(WEIGHT) == pytest.approx(81 / 41)


def test_cressie_read_gives_missing_weight_the_mean_reward():
    assert estimators.cressie_read(WEIGHT / 9, REWARD) == pytest.approx(2 / 9 + 0.75 * 0.75)


def test_cressie_read_regresses_excess_weight_away():
    line = np.polyfit([0, *WEIGHT], [0, *(WEIGHT * REWARD)], 1)
    assert estimators.cressie_read(WEIGHT, REWARD) == pytest.approx(np.polyval(line, 1))


@pytest.mark.parametrize("mean", [0.9, 1.1])
def test_the_cressie_read_interval_solves_its_optimisation(mean):
    rng, n = np.random.default_rng(0), 40
    weight, reward = rng.exponential(size=n), rng.random(n)
    weight *= mean / weight.mean()

    def solve(objective, unseen, *more):
        """Over the shares of the n rows, and that of an unseen row of weight `unseen`."""
        heavy = unseen > 0

        def parts(z):
            shares = np.append(z[:n], 0 if heavy else z[n]) / (n + 1)
            mass = z[n] if heavy else 0
            return shares, mass, (((n + 1) * shares - 1) ** 2).sum()

        equal = [
            lambda z: parts(z)[0].sum() - 1,
            lambda z: parts(z)[0][:n] @ weight + parts(z)[1] - 1,
        ]
        constraints = [{"type": "eq", "fun": rule} for rule in equal]
        constraints += [{"type": "ineq", "fun": lambda z, f=f: f(*parts(z))} for f in more]
        start = np.ones(n + 1)
        return minimize(
            lambda z: objective(*parts(z)), start, constraints=constraints, tol=1e-12
        ).fun

    least = solve(lambda shares, mass, divergence: divergence, np.inf if mean < 1 else 0)

    def plausible(shares, mass, divergence):
        return least + quantile(0.95, n) ** 2 - divergence

    def end(sign, earned):
        def value(shares, mass, divergence):
            return sign * (shares[:n] @ (weight * reward) + mass * earned)

        return sign * min(solve(value, unseen, plausible) for unseen in (0, np.inf))

    found = cressie_read_interval(torch.tensor(weight), torch.tensor(reward), (0, 1))
    assert found == pytest.approx((end(1, 0), end(-1, 1)), abs=1e-5)


def test_padding_widens_the_normal_interval_towards_the_surprise():
    terms = torch.zeros(1000, dtype=torch.float64)
    low, high = padded_interval(0.0, terms, (0, 1))
    assert low == 0
    assert high == pytest.approx((0.5 + 1.9623 * 0.5**0.5) / 1000, rel=1e-4)
    terms[::2] = 1
    assert padded_interval(0.5, terms, (0, 0)) == pytest.approx((0.469, 0.531), abs=1e-3)
