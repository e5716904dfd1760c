"""A full disk, a kill and damaged files: each is named, and nothing acknowledged is lost."""

import errno
import os
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch

from torchcb import Ledger, Log, Reduction, Spec, SquareCB, Uniform
from torchcb.envs import Sphere
from torchcb.oracles import Ridge
from torchcb.serving import journal
from torchcb.storage.recipes import describe

X = torch.ones(200, 2)


def opened(folder, **options):
    """A ledger that has saved 2 settled decisions and 3 pending ones."""
    ledger = Ledger(SquareCB(Ridge(Spec(2, 3))), 10, folder, **options)
    ledger.act(X[:2], now=0)
    ledger.act(X[:3], now=10)
    ledger.save()
    return ledger


def assert_opens(folder, learned=2, pending=3, logged=None, **options):
    with Ledger.load(folder, **options) as ledger:
        assert (ledger.agent.learned, len(ledger)) == (learned, pending)
        ledger.advance(100)
    assert len(Log.from_file(folder / "log.jsonl")) == (logged or learned) + pending


@contextmanager
def files_limited_to(size):
    """Python ignores SIGXFSZ, so a write past the limit stops half way, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def killed(folder):
    """The files as a kill would leave them now."""
    return shutil.copytree(folder, folder.with_name(f"{folder.name}-killed"))


def assert_same(agent, other):
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_log_that_cannot_grow_loses_nothing(tmp_path, monkeypatch):
    def limited(*args, write_at=journal.write_at):
        with files_limited_to(room):
            return write_at(*args)

    with opened(tmp_path) as ledger:
        room = (tmp_path / "log.jsonl").stat().st_size + 50
        with monkeypatch.context() as patch:
            patch.setattr(journal, "write_at", limited)
            for _ in range(2):
                with pytest.raises(OSError, match=r"log\.jsonl"):
                    ledger.act(X, now=20)
        assert ledger.agent.learned == 2
        ledger.advance(20)
    assert_opens(tmp_path, 5, 0)


def test_decisions_that_a_full_disk_kept_from_the_caller_are_never_learned(tmp_path):
    ledger = opened(tmp_path, checkpoint_every=0)
    with pytest.raises(OSError, match=r"ledger\.sqlite"), files_limited_to(5000):
        ledger.act(X, now=11)
    with pytest.raises(OSError, match=r"too large.*checkpoint\.pt"), files_limited_to(5000):
        ledger.close()
    ledger.close()
    assert_opens(tmp_path)


@pytest.mark.parametrize("hold", [True, False])
def test_calls_that_a_full_database_refused_can_be_repeated(tmp_path, hold):
    ids, ones = range(200), torch.ones(200)
    with opened(tmp_path / "live", hold=hold) as ledger:
        with pytest.raises(OSError, match=r"ledger\.sqlite"), files_limited_to(5000):
            ledger.act(X, now=11, ids=ids)
        assert (len(ledger), ledger.clock) == (3, 10)
        ledger.act(X, now=11, ids=ids)
        with pytest.raises(OSError, match=r"ledger\.sqlite"), files_limited_to(5000):
            ledger.reward(ids, ones, now=12)
        assert all(ledger.reward(ids, ones, now=12))
        with pytest.raises(OSError, match=r"ledger\.sqlite"), files_limited_to(5000):
            ledger.advance(30)
        ledger.advance(30)
        folder = killed(tmp_path / "live")
    (folder / "previous.pt").replace(folder / "checkpoint.pt")
    with Ledger.load(folder) as again:
        assert again.counts == {"rewarded": 200, "defaulted": 5, "refused": 0, "ignored": 0}
        assert_same(again.agent, ledger.agent)


def test_a_full_database_is_named_as_a_full_disk(tmp_path):
    with opened(tmp_path) as ledger:
        ledger._store.connection.execute("PRAGMA max_page_count = 1")  # as many as it has now
        with pytest.raises(OSError, match=r"disk is full.*ledger\.sqlite") as failure:
            ledger.act(X, now=11)
    assert failure.value.errno == errno.ENOSPC
    assert_opens(tmp_path)


def test_a_checkpoint_that_fails_after_a_commit_is_reported_by_the_next_call(tmp_path, monkeypatch):
    with opened(tmp_path, checkpoint_every=0) as ledger:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "save", full)
            ids, _ = ledger.act(X[:1], now=11)
            with pytest.raises(OSError, match=r"No space.*checkpoint\.pt"):
                ledger.reward(ids, 1, now=11)
        assert ledger.reward(ids, 1, now=11) == [True]
    assert_opens(tmp_path, pending=4)


def test_a_block_that_ends_on_a_full_disk_frees_the_folder_which_opens_as_it_is(tmp_path):
    ledger = opened(tmp_path)
    ledger.advance(20)
    with files_limited_to(5000):
        with pytest.raises(OSError, match=r"ledger\.sqlite"), ledger:
            pass
        ledger = Ledger.load(tmp_path)
    ledger.close()
    assert_opens(tmp_path, 5, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_in_the_middle_of_a_checkpoint(tmp_path):
    def die(_, file, **__):
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    opened(tmp_path).close()
    if not (child := os.fork()):
        try:
            ledger, torch.save = Ledger.load(tmp_path), die
            ledger.advance(20)
            ledger.save()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(tmp_path.glob(".*.partial"))
    assert_opens(tmp_path, 5, 0)
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize("size", [0, 5000])
def test_a_truncated_checkpoint_has_one_before_it(tmp_path, size):
    with opened(tmp_path) as ledger:
        ledger.advance(20)
    os.truncate(tmp_path / "checkpoint.pt", size)
    with pytest.raises(ValueError, match=r"damaged.* rename previous\.pt to checkpoint\.pt"):
        Ledger.load(tmp_path)
    assert len(Log.from_file(tmp_path / "log.jsonl")) == 5
    (tmp_path / "previous.pt").replace(tmp_path / "checkpoint.pt")
    assert_opens(tmp_path, 5, 0)


def test_a_truncated_log_is_refused_unless_its_loss_is_accepted(tmp_path):
    opened(tmp_path).close()
    os.truncate(log := tmp_path / "log.jsonl", log.stat().st_size - 5)
    with pytest.raises(ValueError, match="not one whole JSON object"):
        Log.from_file(log)
    with pytest.raises(ValueError, match=r"bytes that the ledger wrote.*short_log=True"):
        Ledger.load(tmp_path)
    assert_opens(tmp_path, logged=1, short_log=True)


def test_what_a_power_cut_does_to_the_unsynced_end_of_the_log_is_mended(tmp_path):
    with opened(tmp_path / "live") as ledger:
        synced = (tmp_path / "live" / "log.jsonl").stat().st_size
        ledger.advance(20)
        whole = (tmp_path / "live" / "log.jsonl").read_bytes()
        holed = whole[:synced] + bytes(300) + whole[synced + 300 :]
        for text in (whole[:synced], whole[:-7], holed, whole + bytes(100)):
            log = killed(tmp_path / "live") / "log.jsonl"
            log.write_bytes(text)
            assert_opens(log.parent, 5, 0)
            assert log.read_bytes() == whole
            shutil.rmtree(log.parent)


@pytest.mark.skipif(os.name != "posix", reason="syncs folders")
def test_events_are_deleted_only_after_the_log_the_checkpoint_and_its_name_are_synced(
    tmp_path, monkeypatch
):
    with opened(tmp_path) as ledger:
        connection, order = ledger._store.connection, []
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        ledger.advance(20)
        connection.set_trace_callback(lambda query: order.append(query.split()[0]))
        monkeypatch.setattr(os, "fsync", lambda file: order.append(os.fstat(file).st_ino))
        ledger.save()
        log, *rest = [
            (tmp_path / name).stat().st_ino for name in ("log.jsonl", "checkpoint.pt", ".")
        ]
        steps = [step for step in order if step not in ("PRAGMA", "BEGIN", "UPDATE")]
        assert steps == [log, "COMMIT", *rest, "DELETE", "COMMIT"]


def test_each_call_ends_with_a_synced_commit(tmp_path):
    with opened(tmp_path) as ledger:
        connection = ledger._store.connection
        for call in (
            lambda: ledger.act(X, now=20, ids=range(200)),
            lambda: ledger.reward(0, 1, now=21),
            lambda: ledger.advance(30),
        ):
            call()
            assert connection.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


@pytest.mark.parametrize("hole", [False, True])
def test_a_power_cut_that_keeps_lines_but_not_their_commit_doubles_none(tmp_path, hole):
    with opened(tmp_path / "live") as ledger:
        log = killed(tmp_path / "live") / "log.jsonl"
        ledger.advance(20)
    whole = (tmp_path / "live" / "log.jsonl").read_bytes()
    log.write_bytes(whole[:-300] + bytes(20) + whole[-280:] if hole else whole)
    with Ledger.load(log.parent) as again:
        again.advance(20)
    assert (log.read_bytes(), again.counts, again.agent.learned) == (whole, ledger.counts, 5)


def test_a_restart_repeats_no_round_and_no_draw(tmp_path):
    with opened(tmp_path / "live") as ledger:
        ledger.act(X, now=11)
        ledger.agent.learn(ledger.agent.act(X), torch.zeros(200))  # behind the ledger's back
        ledger.act(X, now=11)
        folder = killed(tmp_path / "live")
        expected = ledger.act(X, now=11)[1]
    with Ledger.load(folder) as again:
        decision = again.act(X, now=11)[1]
    assert decision.context.round[0] == 605
    assert torch.equal(decision.action, expected.action)
    assert_same(again.agent, ledger.agent)


@pytest.mark.parametrize("previous", [False, True])
def test_a_new_seed_and_floor_are_kept(tmp_path, previous):
    with opened(tmp_path / "a") as ledger:
        ledger.advance(20)
        folder = killed(tmp_path / "a")
        old = ledger.act(X, now=20)[1]
    with Ledger.load(folder, seed=2, floor=0.05) as ledger:
        assert not torch.equal(ledger.act(X, now=20)[1].action, old.action)
        folder = killed(folder)
    if previous:
        (folder / "previous.pt").replace(folder / "checkpoint.pt")
    with Ledger.load(folder) as again:
        assert (again.agent.seed, again.agent.floor, again.agent.learned) == (2, 0.05, 5)
        assert_same(again.agent, ledger.agent)


def test_a_copy_whose_log_is_ahead_of_its_database_doubles_no_line(tmp_path):
    with opened(tmp_path / "live") as ledger:
        folder = killed(tmp_path / "live")
        ledger.act(X[:4], now=11)
        ledger.advance(30)
    shutil.copy(tmp_path / "live" / "log.jsonl", folder)
    assert_opens(folder, 9, 0)


def test_a_database_that_does_not_belong_is_refused(tmp_path):
    opened(tmp_path / "other").close()
    opened(folder := tmp_path / "live").close()
    path, stale = folder / "ledger.sqlite", (folder / "checkpoint.pt").read_bytes()
    assert_opens(folder)
    Ledger.load(folder).close()
    original = path.read_bytes()
    for contents, message in (
        (b"", "is empty"),
        (b"not a database" * 100, "is damaged"),
        ((tmp_path / "other" / "ledger.sqlite").read_bytes(), "different ledgers or times"),
        (original[:60] + (2).to_bytes(4) + original[64:], "format 2; it needs a newer torchcb"),
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            Ledger.load(folder)
    path.unlink()
    with pytest.raises(ValueError, match=r"lacks its ledger\.sqlite"):
        Ledger.load(folder)
    path.write_bytes(original)
    assert_opens(folder, 5, 0)
    (folder / "checkpoint.pt").write_bytes(stale)
    with pytest.raises(ValueError, match="different ledgers or times"):
        Ledger.load(folder)


def test_a_new_ledger_never_replaces_pending_decisions(tmp_path):
    with Ledger(agent := SquareCB(Ridge(Spec(2, 3))), 10, tmp_path) as ledger:
        ledger.act(X, now=0)
    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(ValueError, match="is in use"):
        Ledger(agent, 10, tmp_path)


def test_state_that_cannot_be_saved_is_refused_before_the_first_decision(tmp_path):
    class Hoarder(Ridge):
        def update(self, context, action, reward):
            self.model = object()

    with Ledger(SquareCB(Hoarder(Spec(2, 3))), 7200, tmp_path) as ledger:
        with pytest.raises(ValueError, match=r"Hoarder\.model: .* cannot be saved"):
            ledger.act(X)
        assert (len(ledger), ledger.agent.rounds, ledger.agent.learned) == (0, 0, 0)


@pytest.mark.parametrize("previous", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda agent: setattr(agent, "floor", 0.3),
        lambda agent: setattr(agent, "oracle", Ridge(Spec(2, 3), 50)),
        lambda agent: agent.reseed(7),
    ],
    ids=["floor", "oracle", "seed"],
)
def test_a_change_to_the_live_agent_survives_a_kill(tmp_path, change, previous):
    with opened(tmp_path / "live") as ledger:
        change(ledger.agent)
        ledger.act(X, now=11)
        folder = killed(tmp_path / "live")
    if previous:
        (folder / "previous.pt").replace(folder / "checkpoint.pt")
    with Ledger.load(folder) as again:
        assert describe(again.agent) == describe(ledger.agent)
        assert_same(again.agent, ledger.agent)


def test_a_longer_window_survives_a_kill(tmp_path):
    with opened(tmp_path / "live") as ledger:
        ledger.window = 100
        ledger.act(X[:1], now=11, ids="a")
        folder = killed(tmp_path / "live")
    with Ledger.load(folder) as again:
        assert again.reward("a", 1, now=50) == [True]


def test_another_agent_survives_a_kill(tmp_path):
    with opened(tmp_path / "live") as ledger:
        ledger.agent = Uniform(Spec(2, 3))
        folder = killed(tmp_path / "live")
    with Ledger.load(folder) as again:
        again.advance(20)
    assert (type(again.agent), again.agent.learned) == (Uniform, 3)


def test_state_that_is_named_as_an_argument_causes_no_checkpoints(tmp_path, monkeypatch):
    class Cooling(Ridge):
        def __init__(self, spec, heat=1.0):
            super().__init__(spec)
            self.heat = heat

        def update(self, context, action, reward):
            self.heat /= 2

    with Ledger(SquareCB(Cooling(Spec(2, 3))), 1, tmp_path) as ledger:
        ledger.act(X[:1], now=0)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "save", full)
            for now in (1, 2, 3):
                ledger.act(X[:1], now=now)
    assert ledger.agent.oracle.heat == 1 / 8


def test_a_warm_start_that_counts_no_rounds_survives_a_kill(tmp_path):
    env = Sphere(3, 4)
    with Ledger(Reduction(env.spec), 10, tmp_path / "live") as ledger:
        ledger.agent.warm_start(env.draw(0, 200).context)
        ledger.act(env.draw(200, 220).context, now=0)
        folder = killed(tmp_path / "live")
    with Ledger.load(folder) as again:
        states = again.agent.state_dict(), ledger.agent.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_relative_folder_does_not_follow_the_working_directory(tmp_path, monkeypatch, loaded):
    opened(tmp_path / "other/live").close()
    monkeypatch.chdir(tmp_path)
    ledger = opened("live")
    if loaded:
        ledger.close()
        ledger = Ledger.load("live")
    monkeypatch.chdir("other")
    with ledger:
        ledger.advance(20)
    assert_opens(tmp_path / "live", learned=5, pending=0)
    assert_opens(tmp_path / "other/live")


def test_a_missing_checkpoint_is_named_with_a_remedy_that_works(tmp_path):
    opened(tmp_path).close()
    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(ValueError, match=r"lacks its checkpoint\.pt; rename previous\.pt"):
        Ledger.load(tmp_path)
    (tmp_path / "previous.pt").rename(tmp_path / "checkpoint.pt")
    assert_opens(tmp_path)


def test_an_id_with_half_an_emoji_leaves_the_log_readable(tmp_path):
    with opened(tmp_path) as ledger:
        ledger.act(X[:4], now=10, ids=["\ud83d", "a\ude00", "\U0001f600", "\\ud83d"])
    assert_opens(tmp_path, pending=7)
