import numpy as np
import pytest
import torch

from torchcb import Log, SquareCB, evaluate, warm_start
from torchcb.oracles import Ridge


def thinned(seed, rows=6000):
    """A whole log, and one that lacks nine in ten of the rows with no click."""
    rng = np.random.default_rng(seed)
    x, action = rng.normal(size=(rows, 1)), rng.integers(2, size=rows)
    parts = x, action, rng.random(rows) < 0.05 + 0.1 * action, np.full(rows, 0.5)
    pdrop = np.where(parts[2], 0, 0.9)
    kept = rng.random(rows) >= pdrop
    return Log(*parts), Log(*(part[kept] for part in parts), pdrop=pdrop[kept])


def test_a_row_counts_as_the_rounds_that_it_stands_for():
    parts = np.array([[0, 1, 1, 0], [1, 0, 2, 3], [0.5, 0.1, 0.8, 0.25]])
    options = {"target": [0.3, 0.7], "model": [1, 2]}
    repeated = evaluate(Log(None, *parts.repeat([1, 2, 4, 1], 1), **options))
    weighted = evaluate(Log(None, *parts, pdrop=[0, 0.5, 0.75, 0], **options))
    assert weighted.logged == pytest.approx(repeated.logged)
    for name in repeated.estimates.keys() - {"cressie_read"}:
        assert weighted[name].value == pytest.approx(repeated[name].value)


def test_intervals_cover_the_truth_and_match_the_spread():
    reports = [evaluate(thinned(seed)[1], [0, 1], [0.1, 0.1]) for seed in range(100)]
    for name in ("ips", "snips", "dr", "sndr", "lift"):
        found = [report.lift if name == "lift" else report[name] for report in reports]
        assert sum(e.low < (0.05 if name == "lift" else 0.15) < e.high for e in found) >= 90
        spread = np.std([e.value for e in found])
        assert np.mean([e.high - e.low for e in found]) < 2 * 3.92 * spread


def test_learners_see_the_click_rate_of_the_whole_log():
    whole, log = thinned(0)
    warm_start(agent := SquareCB(Ridge(log.spec)), log)
    expected = torch.tensor([0.05, 0.15], dtype=torch.float64)
    torch.testing.assert_close(agent.oracle(whole.context).mean(0), expected, atol=0.03, rtol=0)
    assert evaluate(log, [0, 1])["dm"].value == pytest.approx(0.15, abs=0.03)
    with pytest.raises(ValueError, match="has learned from"):
        evaluate(log, agent)
    assert evaluate(thinned(1)[1], agent).verdict == "better"
    assert evaluate(log, SquareCB(Ridge(log.spec)), progressive=True).verdict == "better"


def test_repeats_are_bounded_and_a_certain_drop_is_refused():
    assert Log(None, [0, 1], [0, 1], pdrop=[0.9, 0.9]).copies.tolist() == [1, 1]
    assert Log(None, [0, 1], [0, 1], pdrop=[0, 1 - 1e-9]).copies.sum() == 32
    with pytest.raises(ValueError, match="pdrop: expected at least 0 and below 1"):
        Log(None, [0, 1], [0, 1], pdrop=[0, 1])
