"""A slip in `now` is refused and changes nothing. Outages and simulated time work."""

import time
from types import SimpleNamespace

import pytest
import torch

from torchcb import Ledger, Log, Spec, Uniform
from torchcb.serving import clock

X, T, HOUR, DAY = torch.ones(1, 2), 1.8e9, 3600, 86400


@pytest.fixture(autouse=True)
def wall(monkeypatch):
    wall = SimpleNamespace(now=T)
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: wall.now))
    return wall


def waiting(now, window=HOUR, folder=None):
    """A ledger in which "a" is pending."""
    ledger = Ledger(Uniform(Spec(2, 2)), window, folder)
    ledger.act(X, now=now, ids="a")
    return ledger


def test_the_clock_never_runs_backwards():
    ledger = Ledger(Uniform(Spec(2, 2)), 10)
    ledger.advance(100)
    ids, _ = ledger.act(X, now=0)
    assert ledger.reward(ids, [1], now=109) == [True]


def test_now_is_the_wall_clock_by_default(monkeypatch):
    monkeypatch.setattr(clock, "time", time)
    assert time.time() <= waiting(None).clock <= time.time()


@pytest.mark.parametrize("first", [None, T, T - 1000 * DAY])
@pytest.mark.parametrize("factor", [10, 1e3, 1e6, 1e9, 1e-3])
def test_a_slip_of_unit_is_refused_and_changes_nothing(tmp_path, first, factor):
    with waiting(first, folder=tmp_path) as ledger:
        now = ledger.clock
        for call in (
            lambda: ledger.act(X, now=now * factor),
            lambda: ledger.reward("a", 0, now=now * factor),
            lambda: ledger.advance(now * factor),
        ):
            with pytest.raises(ValueError, match=r"now: .*milliseconds.*set_clock\(now\)"):
                call()
    with Ledger.load(tmp_path) as ledger:
        assert (ledger.clock, ledger.agent.rounds, sum(ledger.counts.values())) == (now, 1, 0)
        assert ledger.reward("a", 1, now=now + 5) == [True]


def test_a_slip_before_any_decision_is_forgotten():
    ledger = Ledger(Uniform(Spec(2, 2)), HOUR)
    ledger.advance(T * 1000)
    ledger.act(X, now=T)
    ledger.advance(T + HOUR)
    assert ledger.agent.learned == 1


@pytest.mark.parametrize("factor", [1e3, 1e9])
def test_a_slip_in_the_first_decision_shows_at_the_next_call_and_can_be_undone(tmp_path, factor):
    with waiting(T * factor, folder=tmp_path) as ledger:
        with pytest.raises(ValueError, match="set_clock"):
            ledger.act(X, now=T)
        ledger.set_clock(T)
        ledger.act(X, now=T + 1)
    with Ledger.load(tmp_path) as ledger:
        assert ledger.reward("a", 1, now=T + HOUR - 1) == [True]
        ledger.advance(T + HOUR + 1)
    assert Log.from_file(tmp_path / "log.jsonl").time.tolist() == [T, T + 1]


@pytest.mark.parametrize("first", [None, T - 5])
@pytest.mark.parametrize("explicit", [False, True])
def test_an_outage_of_years_closes_the_windows(tmp_path, wall, first, explicit):
    waiting(first, 1, tmp_path).close()
    wall.now += 3000 * DAY
    with Ledger.load(tmp_path) as ledger:
        ledger.advance(wall.now if explicit else None)
    assert (len(ledger), ledger.agent.learned) == (0, 1)


def test_a_wall_clock_that_is_put_back_stops_nothing(wall):
    ledger = waiting(None, 10)
    wall.now -= HOUR
    assert ledger.reward("a", 1) == [True]


@pytest.mark.parametrize(
    ("window", "start", "end"),
    [
        (1, 0, 99),
        (1, 0, 1e9),
        (1, -50, 1000),
        (HOUR, 0, 40 * DAY),
        (HOUR, T, T + 40 * DAY),
        (HOUR * 1e3, 0, 40 * DAY * 1e3),
        (HOUR * 1e3, T * 1e3, (T + 400 * DAY) * 1e3),
        (HOUR * 1e9, 1, 40 * DAY * 1e9),
    ],
)
def test_simulated_time_has_any_unit(window, start, end):
    ledger = waiting(start, window)
    ledger.advance(end)
    assert ledger.agent.learned == 1


@pytest.mark.parametrize("window", [1, HOUR, 30 * DAY])
@pytest.mark.parametrize("start", [0, T - 100 * DAY, T + 100 * DAY, T * 1000])
def test_the_default_after_simulated_time_settles_nothing(wall, start, window):
    ledger = waiting(start, window)
    with pytest.raises(ValueError, match=r"got none.*pass `now`.*set_clock\(\)"):
        ledger.advance()
    ledger.set_clock()
    assert ledger.reward("a", 1) == [True]
    wall.now += window
    ledger.advance()
    assert ledger.counts["rewarded"] == 1


@pytest.mark.parametrize(
    ("window", "now", "wrong"),
    [(60, T, 2.8e9), (60, T - 9 * DAY, 2.8e9), (30 * DAY, T, 2.8e9), (60, 5e4, 5e7)],
)
def test_a_jump_that_the_wall_clock_did_not_make_is_refused(wall, window, now, wrong):
    ledger = waiting(now, window)
    wall.now += 50
    with pytest.raises(ValueError, match=r"has not passed.*set_clock\(now\)"):
        ledger.advance(wrong)
    assert ledger.reward("a", 1, now=now + 1) == [True]


@pytest.mark.parametrize("unit", [1 / 60, 1, 1e3, 1e9])
def test_a_real_outage_is_believed_of_a_clock_with_any_origin(wall, unit):
    ledger = waiting(500 * unit, unit)
    wall.now += 300 * DAY
    ledger.advance((500 + 300 * DAY) * unit)
    assert ledger.agent.learned == 1


def test_steps_of_many_windows_are_believed_once_they_are_usual(tmp_path):
    with waiting(1e5, 1, tmp_path) as ledger:
        ledger.set_clock(2e5)
    with Ledger.load(tmp_path) as ledger:
        for step in range(3, 9):
            ledger.act(X, now=step * 1e5)
    assert ledger.agent.learned == 6


@pytest.mark.parametrize("explicit", [False, True])
def test_a_wrong_jump_that_was_believed_does_not_freeze_the_ledger(wall, explicit):
    ledger = waiting(None)
    wall.now += 20 * DAY
    ledger.advance()
    wall.now, now = T, T if explicit else None
    with pytest.raises(ValueError, match=r"no window closes.*set_clock"):
        ledger.act(X, now=now)
    ledger.set_clock(now)
    ledger.act(X, now=now)
    ledger.advance(T + HOUR)
    assert ledger.agent.learned == 2
