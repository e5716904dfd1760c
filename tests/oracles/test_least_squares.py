import math

import pytest
import torch

from torchcb.oracles import LeastSquares


def assert_same_fit(fit, whole, queries, **tolerance):
    for ask in (
        lambda fit: queries @ fit.solution,
        lambda fit: fit.leverage(queries),
        lambda fit: fit.log_determinant(),
    ):
        torch.testing.assert_close(ask(fit), ask(whole), **tolerance)


@pytest.mark.parametrize(("features", "batch"), [(6, 1), (120, 1), (120, 20), (120, 45)])
def test_absorbing_a_few_rows_at_a_time_equals_one_refit(features, batch, stream, device):
    x, y = (torch.randn(270, n, generator=stream).double().to(device) for n in (features, 2))
    x[5] = x[4]  # a singular overlap
    model = torch.randint(3, (270,), generator=stream).to(device)
    fit, whole = (LeastSquares(features, 0.5, 3, 2).to(device) for _ in range(2))
    whole.add(x, y, model=model)
    for rows in torch.arange(270).split(batch):
        fit.add(x[rows], y[rows], model=model[rows])
    assert fit.absorbed > 0 == whole.absorbed
    assert_same_fit(fit, whole, x, rtol=1e-7, atol=1e-7)


def test_single_rows_of_constant_duplicate_and_huge_columns_stay_accurate(stream):
    u, v = torch.randn(2, 700, 1, generator=stream, dtype=torch.float64)
    x = torch.cat([1e6 * u, 1e6 * u, 1e6 * (u + v), 1e6 * v, 0 * u, 0 * u + 1e6], 1)
    fit = LeastSquares(6)
    for row, target in zip(x.split(1), (u - v).split(1), strict=True):
        fit.add(row, target)
    torch.testing.assert_close(x @ fit.solution[0], u - v, rtol=0, atol=1e-8)


def test_each_model_is_refitted_in_its_turn(stream):
    fit, x = LeastSquares(2, models=2), torch.randn(1, 2, generator=stream)
    fit.root *= 1.5  # stands for rounding that has built up
    for _ in range(512):
        fit.add(x, torch.ones(1, 1), model=torch.tensor([0]))
    whole = LeastSquares(2, models=2)
    whole.add(x.expand(512, 2), torch.ones(512, 1), model=torch.zeros(512, dtype=torch.int64))
    assert_same_fit(fit, whole, torch.eye(2).double())


@pytest.mark.parametrize(("column", "bad"), [(0, 1e200), (0, math.nan), (-1, math.inf)])
@pytest.mark.parametrize(("features", "size"), [(2, 1), (2, 3), (120, 3)])
def test_one_refused_row_keeps_its_whole_batch_out(features, size, bad, column, unchanged):
    fit, rows = LeastSquares(features, models=3), torch.ones(size, features + 1).double()
    rows[-1, column] = bad
    with unchanged(fit), pytest.raises(ValueError, match="x: expected numbers whose squares"):
        fit.add(rows, model=torch.arange(size))
