import numpy as np
import pytest

from torchcb.reduction.schedules import (
    count_batches,
    first_phase,
    geometric_grid,
    next_phase,
    paired_grid,
)


def test_a_grid_worked_by_hand():
    assert np.diff([0, *paired_grid(10_000, 6)]).tolist() == [130, 130, 1481, 1481, 5000, 1778]


def test_lengths_come_in_pairs_and_grow_by_q_over_a_root():
    lengths = np.diff([0, *paired_grid(10**12, 10)])
    assert (lengths[0:8:2] == lengths[1:8:2]).all()
    assert lengths[2:9:2] / lengths[0:7:2] ** 0.5 == pytest.approx(lengths[0], rel=1e-4)


@pytest.mark.parametrize("horizon", [1, 2, 3, 50, 10**5, 10**9])
@pytest.mark.parametrize("batches", [1, 2, 3, 8, 100])
def test_grids_partition_the_rounds(horizon, batches):
    for ends in paired_grid(horizon, batches), geometric_grid(horizon, batches, 60):
        assert (np.diff([0, *ends]) > 0).all()
        assert ends[-1] == horizon
        assert len(ends) <= batches


def test_batches_grow_as_log_log():
    assert [count_batches(2**2**j) for j in range(6)] == [2, 2, 4, 6, 8, 10]
    assert [count_batches(t) for t in (2545, 2546, 6_400_000)] == [6, 8, 8]


def test_the_first_phase():
    assert [first_phase(d) for d in (1, 2, 5)] == [16, 16, 26]


def test_phases_double_within_each_epoch():
    ends = sorted({next_phase(t, 2) for t in range(256)})
    assert ends == [1, 2, 4, 8, 16, 32, 48, 64, 80, 112, 128, 144, 176, 240, 256]
    assert all(next_phase(t, 2) > t for t in range(256))
