import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchcb.reduction import design, g_optimal_design, quasi_random_directions, sphere_net


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def gram(arms, weights):
    return arms.T @ (weights[:, None] * arms)


def leverages(arms, weights):
    return ((arms @ torch.linalg.pinv(gram(arms, weights), rtol=1e-11)) * arms).sum(1)


ARMS = {
    "full rank": (normal(300, 6), 6),
    "rank-deficient": (normal(300, 3) @ normal(3, 9, seed=1), 3),
    "fewer arms than features": (normal(4, 9), 4),
    "duplicates and zeros": (torch.cat([normal(9, 3).repeat(20, 1), torch.zeros(5, 3)]), 3),
    "one arm": (normal(1, 4), 1),
    "one feature": (normal(30, 1), 1),
    "circle": (sphere_net(2, 0.01), 2),
    "sphere": (quasi_random_directions(8, 1000), 8),
}


@pytest.mark.parametrize("tolerance", [1, 0.1, 1e-4])
@pytest.mark.parametrize("name", ARMS)
def test_kiefer_wolfowitz(name, tolerance, device):
    arms, rank = ARMS[name]
    arms = arms.to(device)
    result = g_optimal_design(arms, tolerance)
    weights, leverage = result.weights, leverages(arms, result.weights)
    assert result.rank == rank
    assert weights.min() >= 0
    assert float(weights.sum()) == pytest.approx(1)
    assert float(weights @ leverage) == pytest.approx(rank)
    assert result.max_leverage == pytest.approx(float(leverage.max()))
    assert rank - 1e-9 <= result.max_leverage <= (1 + tolerance) * rank
    assert weights.count_nonzero() <= rank * (rank + 1) // 2 + 1
    pulls = (1000 * weights).ceil()
    assert leverages(arms, pulls).max() <= result.max_leverage / 1000 * (1 + 1e-9)


def test_a_basis_gets_equal_weights_and_inner_arms_none():
    basis = normal(4, 4)
    weights = g_optimal_design(torch.cat([basis / 2, basis]).numpy(), 1e-6).weights
    assert weights.tolist() == pytest.approx([0] * 4 + [0.25] * 4)


def test_zero_arms_have_rank_zero():
    weights, rank, max_leverage = g_optimal_design(np.zeros((3, 2), int))
    assert (weights.tolist(), rank, max_leverage) == ([1, 0, 0], 0, 0)


def test_duplicate_and_zero_arms_leave_the_optimum_alone():
    arms = normal(40, 4)
    padded = torch.cat([torch.zeros(3, 4), arms, arms[:25]])
    first, second = (gram(x, g_optimal_design(x, 1e-6).weights) for x in (arms, padded))
    assert_close(first, second, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_maps_and_units_change_nothing(dtype):
    arms = normal(100, 4)
    mapped = arms @ normal(4, 4, seed=1) * torch.tensor([1e-20, 1, 1e5, 1e20])
    result = g_optimal_design(mapped.to(dtype))
    assert result.rank == 4
    assert result.max_leverage == pytest.approx(float(leverages(arms, result.weights).max()), 1e-3)


def test_rounding_is_not_rank_but_a_faint_direction_is():
    arms = normal(4000, 3) @ normal(3, 10, seed=1)
    assert g_optimal_design(arms.float()).rank == 3
    arms[0] += 1e-7 * normal(10, seed=2)
    assert g_optimal_design(arms).rank == 4


def test_no_step_lowers_the_determinant(monkeypatch):
    monkeypatch.setattr(design, "_STEPS_PER_REFRESH", 1)
    arms, weights = normal(30, 4), torch.full((30,), 1 / 30, dtype=torch.float64)
    for _ in range(60):
        before = gram(arms, weights).logdet()
        weights = design._frank_wolfe(arms, weights, bound=4)
        assert gram(arms, weights).logdet() > before
    assert weights.count_nonzero() < 15


def test_the_rough_design_has_a_small_support():
    weights = g_optimal_design(quasi_random_directions(20, 4096), tolerance=1).weights
    assert weights.count_nonzero() <= 4 * 20 * math.log(math.log(20)) + 16


@pytest.mark.parametrize(
    ("arms", "tolerance", "message"),
    [
        (np.ones(3), 1, "arms: expected shape"),
        (np.ones((0, 3)), 1, "arms: expected shape"),
        ([[1.0], [math.nan]], 1, "arms: expected finite"),
        (np.eye(2), 0, "tolerance"),
        (np.eye(2), math.nan, "tolerance"),
    ],
)
def test_refusals(arms, tolerance, message):
    with pytest.raises(ValueError, match=message):
        g_optimal_design(arms, tolerance)


def test_tensors_are_made_on_the_inputs_device():
    arms, _ = ARMS["sphere"]
    with torch.device("meta"):
        result = g_optimal_design(arms, 1e-3)
    assert_close(result, g_optimal_design(arms, 1e-3))
