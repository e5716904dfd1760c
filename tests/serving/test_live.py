"""What a server needs of a ledger: retries, rewards that add up, exploration, and its thread."""

import gc
import json
import shutil
import threading
import time

import pytest
import torch

import torchcb
from torchcb import Bandit, Context, Ledger, Spec, SquareCB, cli
from torchcb.envs import Sphere
from torchcb.monitoring import monitors
from torchcb.oracles import Ridge
from torchcb.serving import journal, pace, worker
from torchcb.storage import saving

X = torch.ones(1000, 2)


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr(worker, "IDLE", 0.005)
    monkeypatch.setattr(worker, "FAILED", 0.005)


def ridge():
    return SquareCB(Ridge(Spec(2, 3)))


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def test_a_retry_gets_its_answer_after_the_window_and_a_restart(tmp_path):
    rows, actions = [{"a": 1, "b": 2}, {"a": 3}], list(range(50))
    with Ledger(Bandit(), 1, tmp_path, capacity=3) as ledger:
        first = ledger.decide(rows, actions, ids=[7, None], now=0)
        ledger.advance(1)
    with Ledger.load(tmp_path) as ledger:
        again = ledger.decide([{"a": 3}, {"b": 2, "a": 1}], actions, ids=[None, "7"], now=1)
        assert (again[1], len(ledger), ledger.agent.rounds) == (first[0], 1, 3)
        with pytest.raises(ValueError, match="'7' was used for another"):
            ledger.decide({"a": 2}, actions, ids=7, now=1)
        ledger.decide([{}] * 3, actions, ids=list("abc"), now=2)
        ledger.decide({"a": 2}, actions, ids=7, now=3)  # only the latest three are kept


def test_different_events_add_up_and_a_repeat_counts_once(tmp_path):
    with Ledger(ridge(), 10, tmp_path, default=-1) as ledger:
        ledger.act(X[:3], ids=list("abc"), now=0)
        assert ledger.reward(["a", "b"], [1, 0], event="click", now=1) == [True, True]
    with Ledger.load(tmp_path) as ledger:
        events = ["click", "buy", "buy", None, None, "-"]
        counted = ledger.reward(["a"] * 6, [2, 4, 8, 16, 32, 64], event=events, now=2)
        assert counted == [False, True, False, True, False, True]
        assert ledger.reward("a", 128, event="return", now=10) == [False]
        assert (ledger.status["ignored"], ledger.status["late"]) == (4, 1)
    assert torchcb.Log.from_file(tmp_path / "log.jsonl").reward.tolist() == [85, 0, -1]


def test_explore_mixes_in_uniform_play_over_what_is_allowed():
    agent, mask = torchcb.Greedy(Ridge(Spec(2, 3))), torch.tensor([True, True, False])
    agent.oracle.update(Context(X[:2]), torch.tensor([0, 1]), torch.tensor([1.0, 0]).double())
    assert agent.probs(X[:1], mask=mask).tolist() == [[1, 0, 0]]
    ledger = Ledger(agent, 1, explore=0.4)
    first, second = (ledger.act(X, mask=mask, now=0)[1] for _ in range(2))
    assert first.probs[0].tolist() == pytest.approx([0.8, 0.2, 0])
    assert first.propensity.tolist() == pytest.approx((0.8 - 0.6 * first.action).tolist())
    assert first.action.sum().item() == pytest.approx(200, abs=50)
    assert not torch.equal(first.action, second.action)


def test_a_copy_of_the_live_agent_gains_nothing_if_it_explores_as_much(tmp_path, capsys):
    agent, offers = Bandit(), [["good", "bad"], ["bad", "worse", "good"]] * 300
    for _ in range(3):
        decision = agent.act([{}] * 60, actions=offers[:60])
        agent.learn(decision, [name == "good" for name in decision.names])
    torchcb.save(agent, copy := tmp_path / "copy.pt")
    with Ledger(agent, 1, tmp_path, explore=0.2) as ledger:
        ids, decision = ledger.act([{"u": "a"}] * 600, actions=offers, now=0)
        ledger.reward(ids, [name == "good" for name in decision.names], now=0)
        ledger.advance(1)
    log = torchcb.Log.from_file(tmp_path / "log.jsonl")
    same = torchcb.evaluate(log, torchcb.load(copy), False, explore=0.2)
    assert (same.lift.value, same.largest_weight) == pytest.approx((0, 1), abs=1e-6)
    for options, better in (([], True), (["--explore", "0.2"], False)):
        cli.main(["evaluate", str(tmp_path / "log.jsonl"), "--agent", str(copy), *options])
        assert ("is better" in capsys.readouterr().out) == better


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ledger(torchcb.Reduction(Sphere(3, 4).spec), 1, explore=0.1), "its own choices"),
        (lambda: Ledger(ridge(), 1).configure(explore=2), "explore: expected"),
        (lambda: Ledger(ridge(), 1, dashboard=True), "expected a folder"),
        (lambda: Ledger(ridge(), 1, hold=False).start(), "hold=True"),
        (lambda: Ledger(ridge(), 1, hold=False).reward("a", 1, event="click"), "hold=True"),
        (lambda: Ledger(ridge(), 1).reward("a", 1e308, event="click"), "1e50"),
        (lambda: Ledger(ridge(), 1).start().act(X, now=0), "wall clock"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_once_started_no_call_learns_and_a_backlog_goes_in_short_turns(tmp_path, monkeypatch):
    with Ledger(agent := ridge(), 0.01, tmp_path / "live") as ledger:
        lessons, learn = [], agent.learn

        def watched(decision, reward):
            lessons.append((threading.current_thread(), len(decision), ledger.status["backlog"]))
            learn(decision, reward)

        monkeypatch.setattr(agent, "learn", watched)
        ids, _ = ledger.act(X)
        time.sleep(0.02)
        with ledger._mutex:
            ledger.start().act(X[:1])
            assert (ledger.reward(ids[-1], 1), agent.learned) == ([False], 0)
        wait_until(lambda: agent.learned == 1001)
        with ledger._mutex:
            folder = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    threads, sizes, backlogs = zip(*lessons, strict=True)
    assert threading.current_thread() not in threads
    assert sizes[0] == pace.FEWEST < max(sizes) <= 512
    assert backlogs[0] >= 1000 > backlogs[1]
    with Ledger.load(folder) as again:
        torch.testing.assert_close(again.agent.state_dict(), agent.state_dict(), rtol=0, atol=0)


def test_calls_go_on_while_a_checkpoint_is_written_of_an_earlier_moment(tmp_path, monkeypatch):
    writing, finished = threading.Event(), threading.Event()
    saved, write = [], saving.write_contents

    def slow(path, contents):
        writing.set()
        assert finished.wait(20)
        write(path, contents)
        saved.append(torchcb.load(path).state_dict())

    with Ledger(ridge(), 600, tmp_path, checkpoint_every=0).start() as ledger:
        monkeypatch.setattr(saving, "write_contents", slow)
        with ledger._mutex:
            ledger.act(X[:2])
            expected = {key: value.clone() for key, value in ledger.agent.state_dict().items()}
        assert writing.wait(20)
        ledger.agent.oracle.fit.sums.add_(1)
        ledger.act(X[:3])
        finished.set()
    torch.testing.assert_close(saved[0], expected)
    assert saved[-1]["rounds"] == 5


@pytest.mark.parametrize("broken", [(journal, "write_at"), (saving, "write_contents")])
def test_a_full_disk_stops_the_thread_and_new_decisions_until_there_is_room(
    tmp_path, monkeypatch, broken
):
    def full(*_, **__):
        raise OSError("no space left")

    with Ledger(ridge(), 0.01, tmp_path, checkpoint_every=0) as ledger:
        ledger.act(X[:5])
        with monkeypatch.context() as patch:
            patch.setattr(*broken, full)
            ledger.start()
            wait_until(lambda: ledger.error == "no space left")
            with pytest.raises(OSError, match="no space"):
                ledger.act(X[:1])
        wait_until(lambda: ledger.error is None and ledger.agent.learned == 5)
    assert len(torchcb.Log.from_file(tmp_path / "log.jsonl")) == 5


def test_the_thread_ends_with_its_ledger():
    thread = Ledger(ridge(), 1).start()._worker._thread
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_a_followed_log_is_read_in_whole_lines_and_once_under_any_name(tmp_path, caplog):
    with Ledger(Bandit(), 1, tmp_path / "peer") as peer:
        peer.act([{"a": 1}] * 3, actions=["x", "y"], now=0)
        peer.advance(1)
    whole = (log := tmp_path / "peer" / "log.jsonl").read_bytes()
    (copy := tmp_path / "copy.jsonl").write_bytes(whole[:-9])
    (junk := tmp_path / "junk.jsonl").write_text(json.dumps([1]) + "\n")
    with Ledger(Bandit(), 1, tmp_path / "own").start([junk, copy]) as ledger:
        wait_until(lambda: ledger.agent.learned == 2)
    with Ledger.load(tmp_path / "own").start([log, copy]) as ledger:
        wait_until(lambda: ledger.agent.learned >= 3)
    assert (ledger.agent.learned, (tmp_path / "own" / "log.jsonl").read_text()) == (3, "")
    assert caplog.text.count("Cannot follow") == 1
    with Ledger.load(tmp_path / "peer") as peer:
        peer.set_clock()
        peer.start(copy)
        wait_until(lambda: "own log" in caplog.text)
    assert peer.agent.learned == 3


def test_the_dashboard_matches_the_decisions_and_goes_on_after_a_restart(tmp_path, events):
    with Ledger(Bandit(), 1, tmp_path, dashboard=True) as ledger:
        ids, decision = ledger.act([{}] * 40, actions=["tea", "\ud83d"], now=0)
    with Ledger.load(tmp_path, dashboard=True) as ledger:
        ledger.reward(ids[:10], [2] * 10, now=0)
        ledger.reward(ids[0], 1, now=1)
    points, tea = events(tmp_path), decision.names.count("tea") / 40
    for tag, value in {
        "share/tea": tea,
        "share/\\ud83d": 1 - tea,
        "exploration/mass": 0.5,
        "at_a_glance/reward": 0.5,
        "oracle/loss_recent": 1,
    }.items():
        assert points[tag] == [(40, pytest.approx(value))], tag
    assert points["serving/pending"][0] == (40, 40)
    assert (points["serving/pending"][-1], points["serving/late_rewards"][-1]) == ((40, 0), (40, 1))


def test_actions_that_come_and_go_get_a_bounded_number_of_charts():
    monitor, tags = monitors.ActionShares(), set()
    for round in range(1, 300):
        monitor.recent = {f"new {round}": 1}
        tags |= (shares := monitor.point(round, None)).keys()
        assert sum(shares.values()) == 1
    assert (len(tags), monitor.total) == (monitors.MAX_NAMES + 1, {})
