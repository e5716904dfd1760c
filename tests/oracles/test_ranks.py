import pytest
import torch

from torchcb.oracles.kernel.ranks import MAX_ROTATED, Ranks, learn_metrics, outer_mean, stretch


def ranks_of(sample, rows):
    ranks = Ranks(sample.shape[1]).to(sample.device)
    ranks.fit(sample)
    return ranks(rows)


def test_ranks_by_hand(device):
    sample = torch.tensor([[0.0], [0], [2], [2]], dtype=torch.float64, device=device)
    mapped = ranks_of(sample, sample.new_tensor([[0], [1], [2], [1e9]]))
    half = 3**0.5 / 2
    assert mapped[:, 0].tolist() == pytest.approx([-half - 0.3, 0, half + 0.3, 2 * half + 1.5])


def test_ranks_ignore_units_and_constant_columns(stream):
    sample = torch.randn(50, 3, generator=stream).double()
    scaled = sample * sample.new_tensor([1e6, 1e-6, 0]) + sample.new_tensor([1e9, 0, 7])
    expected = ranks_of(sample, sample) * torch.tensor([1, 1, 0])
    torch.testing.assert_close(ranks_of(scaled, scaled), expected)


@pytest.mark.parametrize("columns", [4, MAX_ROTATED + 1])
def test_each_metric_stretches_its_own_direction_most_then_the_others(columns, stream, device):
    points = torch.randn(200, columns, generator=stream).double().to(device)
    axes = torch.eye(columns).to(points)
    metrics = learn_metrics(torch.stack([outer_mean(axes[:1]), outer_mean(axes[1:2])]), points)
    first, second = (stretch(axes, metric).norm(dim=1) for metric in metrics)
    assert first[0] > first[1] > 2 * first[2]
    assert second[1] > second[0] > 2 * second[2]
    stretched = stretch(points, metrics[0])
    assert torch.cdist(stretched, stretched).square().mean().item() == pytest.approx(4 / 3)


def test_no_slopes_and_equal_points_give_a_finite_metric():
    metrics = learn_metrics(torch.zeros(2, 3, 3).double(), torch.ones(5, 3).double())
    assert metrics.isfinite().all()
    assert torch.linalg.det(metrics).ne(0).all()
