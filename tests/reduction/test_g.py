import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchcb.reduction import (
    RunningBestAction,
    best_action,
    best_actions,
    expected_best_action,
    ties,
)

DTYPES = [torch.float32, torch.float64]
# N, n, K, d: between them they take every layout of the scores and both ways of summing.
SHAPES = [
    (8, 210, 40, 16),
    (1, 1, 1, 1),
    (5, 3, 1, 5),
    (1, 300, 7, 5),
    (300, 1, 7, 5),
    (3, 2, 5000, 5),
    (70, 150, 2, 16),
    (530, 140, 9, 16),
    (40, 33, 6, 130),
]


def problem(shape, device="cpu", dtype=torch.float64, seed=0):
    count, size, actions, features = shape
    rng = np.random.default_rng(seed)
    thetas = torch.tensor(rng.normal(size=(count, features)), device=device, dtype=dtype)
    sets = torch.tensor(rng.normal(size=(size, actions, features)), device=device, dtype=dtype)
    mask = rng.random((size, actions)) < 0.6
    mask[np.arange(size), rng.integers(actions, size=size)] = True
    return (
        thetas,
        sets,
        torch.tensor(mask, device=device),
        torch.tensor(rng.random(size)).to(device),
    )


def naive_index(thetas, sets, mask=None):
    scores = np.einsum("id,tkd->tik", thetas.double().cpu(), sets.double().cpu())
    if mask is not None:
        scores = np.where(mask.cpu()[:, None], scores, -np.inf)
    return torch.from_numpy(scores.argmax(2)).to(sets.device)


def mean_of(sets, index, weights=None):
    chosen = sets.double()[torch.arange(len(sets))[:, None], index].cpu()
    mean = np.average(chosen, axis=0, weights=None if weights is None else weights.cpu())
    return torch.from_numpy(mean).to(sets)


def played(thetas, sets, mask=None):
    """What an agent would choose, a theta at a time: (n, N)."""
    return torch.stack(
        [best_action(theta.expand(len(sets), -1), sets, mask) for theta in thetas], 1
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_a_naive_search(shape, dtype, device):
    thetas, sets, mask, weights = problem(shape, device, dtype)
    close = {"rtol": 0, "atol": 8 * torch.finfo(dtype).eps}
    for allowed, shares in [(None, None), (mask, weights)]:
        index = naive_index(thetas, sets, allowed)
        assert_close(best_actions(thetas, sets, allowed), index)
        assert_close(played(thetas[:3], sets, allowed), index[:, :3])
        g = expected_best_action(thetas, sets, allowed, shares)
        assert_close(g, mean_of(sets, index, shares), **close)


@pytest.mark.parametrize("tile", [1, 100, 3000])
def test_tiling_changes_nothing(tile, monkeypatch, device):
    monkeypatch.setattr(ties, "_CPU_TILE", tile)
    monkeypatch.setattr(ties, "_GPU_TILE", tile)
    thetas, sets, mask, weights = problem((37, 45, 4, 5), device)
    thetas[::3], sets[::4] = thetas[::3].round(), sets[::4].round()
    index = naive_index(thetas, sets, mask)
    assert_close(best_actions(thetas, sets, mask), index)
    assert_close(played(thetas[:2], sets, mask), index[:, :2])
    assert_close(expected_best_action(thetas, sets, mask, weights), mean_of(sets, index, weights))


def test_example_one_of_the_paper(device):
    sets = torch.tensor([[[1.0], [-1.0]], [[1.0], [-9.0]]], device=device)
    mask = torch.tensor([[True, True], [True, False]], device=device)
    g = expected_best_action(torch.tensor([[0.3], [-0.3], [0.0]], device=device), sets, mask)
    assert g.tolist() == [[1.0], [0.0], [1.0]]


def test_two_opposite_contexts(device):
    sets = torch.stack([torch.eye(2), -torch.eye(2)]).to(device)
    thetas = torch.tensor([[0.8, 0.6], [0.6, 0.8]], device=device)
    g = expected_best_action(thetas, sets)
    assert g.tolist() == [[0.5, -0.5], [-0.5, 0.5]]
    assert (g @ thetas[0]).tolist() == pytest.approx([0.1, -0.1], abs=1e-6)


@pytest.mark.parametrize("actions", [2, 3])
def test_gaussian_actions_give_the_expected_maximum(actions, device):
    thetas, sets, _, _ = problem((4, 100_000, actions, 5), device)
    expected = actions / (2 * math.sqrt(math.pi)) * thetas / thetas.norm(dim=1, keepdim=True)
    assert_close(expected_best_action(thetas, sets), expected, rtol=0, atol=5 / math.sqrt(100_000))


def test_g_is_a_subgradient_of_the_mean_best_value(device):
    thetas, sets, _, _ = problem((60, 200, 6, 5), device)
    sets = (sets + 1) / (sets + 1).norm(dim=2, keepdim=True)
    g = expected_best_action(thetas, sets)
    values = g @ thetas.T
    assert_close(values.diag(), (sets @ thetas.T).amax(1).mean(0))
    gaps = values.diag() - values
    assert gaps.min() >= -1e-12
    assert (gaps + gaps.T <= 2 * torch.cdist(thetas, thetas) + 1e-12).all()
    assert g.norm(dim=1).max() <= 1


def test_symmetries(device):
    thetas, sets, _, _ = problem((60, 200, 6, 5), device)
    g = expected_best_action(thetas, sets)
    rotation = torch.linalg.qr(sets[0, :5]).Q
    assert_close(expected_best_action(thetas, sets.roll(17, 0).flip(0)), g)
    assert_close(expected_best_action(thetas, sets.flip(1)), g)
    assert_close(expected_best_action(thetas @ rotation, sets @ rotation), g @ rotation)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [*itertools.product(DTYPES, [1e-30, 1e-21, 3e18, 1e30]), (torch.float64, 1e100)],
)
def test_scale_does_not_matter(dtype, scale, device):
    thetas, sets, mask, _ = problem((40, 50, 6, 5), device, dtype)
    index = naive_index(thetas, sets, mask)
    units = thetas.new_tensor([scale, 1, 1, 1, 1])
    assert_close(best_actions(thetas * scale, sets, mask), index)
    assert_close(best_actions(thetas * scale, sets * scale, mask), index)
    assert_close(best_actions(thetas / units, sets * units, mask), index)


@pytest.mark.parametrize("padding", [0.0, 1e30, math.inf, math.nan])
def test_padding_never_wins(padding, device):
    thetas, sets, mask, _ = problem((40, 50, 6, 5), device, torch.float32)
    thetas, sets = thetas.abs(), -sets.abs()
    index = naive_index(thetas, sets, mask)
    sets[~mask] = padding
    assert_close(played(thetas, sets, mask), index)
    assert_close(expected_best_action(thetas, sets, mask), mean_of(sets, index))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 4, 200])
@pytest.mark.parametrize(("theta_unit", "action_unit"), [(1, 1), (0.3, 1), (3**-0.5, 0.1), (0, 1)])
def test_exact_ties_go_to_the_lowest_index(theta_unit, action_unit, count, dtype, device):
    """Multiples of one unit tie exactly, though their rounded sums differ with the order."""
    thetas, sets, mask, _ = problem((count, 120, 12, 16), device, dtype)
    thetas, sets = thetas.round().clamp(-2, 2), sets.round().clamp(-2, 2)
    sets[:, 8:] = sets[:, :4]
    index = naive_index(thetas * (theta_unit > 0), sets, mask)
    thetas, sets = thetas * theta_unit, sets * action_unit
    assert_close(best_actions(thetas, sets, mask), index)
    assert_close(played(thetas[:10], sets, mask), index[:, :10])
    assert_close(expected_best_action(thetas, sets, mask), mean_of(sets, index))


def close_calls(device):
    """Actions that differ in their last few float32 bits, and the exact winners."""
    thetas, sets, _, _ = problem((70, 150, 8, 16), device, torch.float32)
    sets = sets[:, :1] + sets * torch.logspace(-7, -2, 150, device=device)[:, None, None]
    return thetas, sets, naive_index(thetas, sets)


def test_float32_inputs_get_the_exact_winner(device):
    thetas, sets, index = close_calls(device)
    assert ((sets @ thetas.T).argmax(1) != index).any()
    assert_close(best_actions(thetas, sets), index)
    exact = [
        sum(Fraction(a) * Fraction(b) for a, b in zip(action, thetas[0].tolist(), strict=True))
        for action in sets[0].tolist()
    ]
    assert index[0, 0] == exact.index(max(exact))


def test_low_precision_settings_change_nothing(device):
    thetas, sets, index = close_calls(device)
    with torch.autocast(device.type):
        assert_close(best_actions(thetas, sets), index)
        assert_close(expected_best_action(thetas, sets), mean_of(sets, index))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(best_actions(thetas, sets), index)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("count", [1, 16])
def test_long_sums_stay_accurate(count, device):
    sets = torch.tensor([[0.1, 0.7], [-1, -1]], device=device).expand(1_000_000, 2, 2)
    g = expected_best_action(sets.new_ones(count, 2), sets)
    assert_close(g, sets[:count, 0], rtol=2e-6, atol=0)


def test_weights_count_as_repeats_whatever_their_scale(device):
    thetas, sets, _, _ = problem((20, 30, 4, 5), device, torch.float32)
    repeats = torch.arange(30, device=device) % 4
    g = expected_best_action(thetas, sets.repeat_interleave(repeats, 0))
    for weights in repeats, repeats.double() * 1e-200, repeats.double() * 1e200:
        assert_close(expected_best_action(thetas, sets, weights=weights), g)


def test_takes_numpy_integers_halves_and_strided_tensors():
    thetas, sets, mask, weights = problem((20, 30, 4, 5))
    g = expected_best_action(thetas, sets, mask, weights)
    assert_close(
        expected_best_action(*(x.numpy()[::-1] for x in (thetas, sets, mask, weights))), g.flip(0)
    )
    strided = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in (thetas, sets, mask)]
    assert_close(expected_best_action(*strided, weights), g)
    for given, result in (torch.int8, torch.float64), (torch.bfloat16, torch.float32):
        narrow = sets.to(given)
        expected = mean_of(narrow.to(result), naive_index(thetas, narrow))
        assert_close(expected_best_action(thetas, narrow), expected)
    assert not expected_best_action(thetas.requires_grad_(), sets.requires_grad_()).requires_grad


def test_empty_inputs(device):
    thetas, sets, _, _ = problem((2, 3, 4, 5), device)
    assert best_action(thetas[:0], sets[:0]).shape == (0,)
    assert best_actions(thetas, sets[:0]).shape == (0, 2)
    assert expected_best_action(thetas[:0], sets).shape == (0, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"thetas": np.ones(5)}, r"thetas: expected shape \(N, 5\)"),
        ({"thetas": np.ones((2, 4))}, r"thetas: expected shape \(N, 5\)"),
        ({"thetas": np.ones((2, 5), complex)}, "thetas: expected real"),
        ({"action_sets": np.ones((3, 5))}, "action_sets: expected shape"),
        ({"action_sets": np.ones((3, 0, 5))}, "action_sets: expected shape"),
        ({"action_sets": np.ones((0, 4, 5))}, "action_sets: expected at least one"),
        ({"thetas": np.full((2, 5), 1e200), "action_sets": np.full((3, 4, 5), 1e200)}, "overflow"),
        ({"mask": np.ones((3, 4))}, "mask: expected booleans"),
        ({"mask": np.ones((4, 3), bool)}, "mask: expected shape"),
        ({"mask": np.tri(3, 4, -1, bool)}, "mask: expected at least one .* row 0"),
        ({"weights": [1, 1]}, "weights: expected shape"),
        ({"weights": [1, -1, 1]}, "weights: .* row 1"),
        ({"weights": [1, 1, math.nan]}, "weights: .* row 2"),
        ({"weights": [1, 1, math.inf]}, "weights: expected a finite"),
        ({"weights": [0, 0, 0]}, "weights: expected a positive"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        expected_best_action(
            **{"thetas": np.ones((2, 5)), "action_sets": np.ones((3, 4, 5))} | change
        )


def test_best_action_needs_a_theta_for_each_set():
    with pytest.raises(ValueError, match=r"thetas: expected shape \(3, 5\)"):
        best_action(np.ones((1, 5)), np.ones((3, 4, 5)))


@pytest.mark.parametrize("function", [best_action, best_actions, expected_best_action])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("size", "actions"), [(3, 1), (3, 4), (3, 50), (150, 4)])
def test_refuses_entries_that_are_not_finite(size, actions, bad, function, device):
    thetas, sets, _, _ = problem((size, size, actions, 5), device, torch.float32)
    for factor in 0, 1:
        spoilt = sets.clone()
        spoilt[2, -1, 3] = bad
        with pytest.raises(ValueError, match=r"action_sets: expected finite .* row 2"):
            function(factor * thetas.abs(), spoilt)
        spoilt = thetas.clone()
        spoilt[1, 0] = bad
        with pytest.raises(ValueError, match=r"thetas: expected finite .* row 1"):
            function(spoilt, factor * sets)


def test_a_stream_equals_one_call_and_resumes(device):
    thetas, sets, mask, weights = problem((20, 90, 4, 5), device)
    weights[:10], weights[60:] = 0, 1
    first = RunningBestAction(thetas)
    for rows in slice(0, 10), slice(10, 10), slice(10, 60):
        first.update(sets[rows], mask[rows], weights[rows])
    resumed = RunningBestAction(thetas[:1]).half()
    resumed.load_state_dict(first.state_dict())
    resumed.update(sets[60:].cpu().numpy(), mask[60:])
    assert_close(resumed.mean(), expected_best_action(thetas, sets, mask, weights))
    assert resumed.total_weight == pytest.approx(float(weights.sum()))


def test_a_refused_update_changes_nothing(monkeypatch):
    monkeypatch.setattr(ties, "_CPU_TILE", 100)
    thetas, sets, _, _ = problem((20, 90, 4, 5))
    stream = RunningBestAction(thetas)
    with pytest.raises(ValueError, match="earlier update"):
        stream.mean()
    stream.update(sets)
    before = stream.mean()
    sets[-1] = math.nan
    with pytest.raises(ValueError, match=r"action_sets: .* row 89"):
        stream.update(sets)
    assert torch.equal(stream.mean(), before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_are_made_on_the_inputs_device(dtype):
    thetas, sets, mask, weights = problem((40, 40, 4, 5), dtype=dtype)
    thetas[0] = 0

    def run():
        stream = RunningBestAction(thetas)
        stream.update(sets.numpy(), mask, weights)
        return stream.mean(), best_action(thetas, sets, mask), best_actions(thetas, sets)

    with torch.device("meta"):
        results = run()
    assert_close(results, run())


def test_a_hundred_thousand_tied_actions(device):
    thetas, sets, mask, _ = problem((2, 2, 100_000, 5), device, torch.float32)
    assert_close(best_actions(0 * thetas, sets, mask), naive_index(0 * thetas, sets, mask))
