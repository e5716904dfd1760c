import math

import pytest
import torch

from torchcb.functional.gaussian_process import slopes
from torchcb.oracles.kernel.gaussian_process import NUGGET, GaussianProcess, matern, merge


def fitted(rows, batch, capacity=100):
    process = GaussianProcess(rows.shape[1] - 1, 0.1, capacity).to(rows.device)
    for part in rows.split(batch):
        process.add(part, part[:, :-1], torch.clone)
    return process


def test_matern_by_hand():
    a, b = torch.tensor([[0.0, 0]]), torch.tensor([[0.0, 0], [3, 4]])
    r = 5 * math.sqrt(3)
    assert matern(a, b)[0].tolist() == pytest.approx([1, (1 + r) * math.exp(-r)])


@pytest.mark.parametrize("batch", [1, 7, 40])
def test_the_posterior_is_the_textbooks(batch, stream, device):
    rows, queries = (torch.randn(n, 4, generator=stream).double().to(device) for n in (40, 5))
    x, y, queries = rows[:, :3], rows[:, 3], queries[:, :3]
    cross = matern(queries, x)
    gains = cross @ (matern(x, x) + (0.1 + NUGGET) * torch.eye(40).to(x)).inverse()
    expected = torch.stack([gains @ (y - 2) + 2, 1 - (gains * cross).sum(1)])
    process = fitted(rows, batch)
    torch.testing.assert_close(process.posterior(queries, prior=2), expected)
    torch.testing.assert_close(process.posterior(queries, 2, variance=False), expected[:1])


def test_slopes_match_finite_differences(stream):
    process = fitted(torch.randn(30, 3, generator=stream).double(), 30)
    point, steps = torch.tensor([[0.3, -0.2]]).double(), 1e-5 * torch.eye(2).double()
    expected = (process.posterior(point + steps, 1) - process.posterior(point - steps, 1))[0] / 2e-5
    found = slopes(point, process.points, process.solution, 1)
    torch.testing.assert_close(found[0], expected, rtol=1e-5, atol=1e-7)


def test_merge_joins_the_closest_rows_by_weight():
    rows = torch.tensor([[0.0, 1], [5, 0], [0.4, 5], [9, 0]]).double()
    merged, counts = merge(rows, rows.new_tensor([3, 1, 1, 1]), rows[:, :1], 3)
    torch.testing.assert_close(merged, rows.new_tensor([[0.1, 2], [5, 0], [9, 0]]))
    assert counts.tolist() == [4, 1, 1]


@pytest.mark.parametrize("batch", [9, 2000])
def test_memory_is_bounded_and_every_row_still_counts(batch, stream, device):
    x, noise = torch.randn(2, 2000, 1, generator=stream).double().to(device)
    process = fitted(torch.cat([x, x.sin() + 0.5 * noise], 1), batch, capacity=30)
    assert len(process.rows) <= 30
    assert process.counts.sum() == 2000
    assert (process.posterior(x, 0)[0] - x[:, 0].sin()).square().mean() < 0.01
