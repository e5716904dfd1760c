"""A full disk, a kill and damaged files: each is named, and the last good state opens."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from torchcb import Ledger, Log, Spec, SquareCB
from torchcb.oracles import Ridge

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


def test_a_log_that_cannot_grow_loses_nothing(tmp_path):
    with opened(tmp_path) as ledger:
        room = (tmp_path / "log.jsonl").stat().st_size + 50
        with pytest.raises(OSError, match=r"log\.jsonl"), files_limited_to(room):
            ledger.advance(20)
        assert (ledger.agent.learned, len(ledger)) == (2, 3)
        ledger.advance(20)
    assert_opens(tmp_path, 5, 0)


def test_decisions_that_a_full_disk_kept_from_the_caller_are_never_learned(tmp_path):
    ledger = opened(tmp_path, checkpoint_every=0)
    for call in (lambda: ledger.act(X, now=11), ledger.close):
        with pytest.raises(OSError, match=r"too large.*checkpoint\.pt"), files_limited_to(5000):
            call()
    ledger.close()
    assert_opens(tmp_path)


def test_a_block_that_ends_on_a_full_disk_frees_the_folder_which_opens_as_it_is(tmp_path):
    ledger = opened(tmp_path)
    ledger.advance(20)
    with files_limited_to(5000):
        with pytest.raises(OSError, match=r"too large.*checkpoint\.pt"), ledger:
            pass
        ledger = Ledger.load(tmp_path)
    ledger.close()
    assert_opens(tmp_path)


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
    assert_opens(tmp_path)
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
    assert_opens(tmp_path)


def test_a_truncated_log_is_refused_unless_its_loss_is_accepted(tmp_path):
    opened(tmp_path).close()
    os.truncate(log := tmp_path / "log.jsonl", log.stat().st_size - 5)
    with pytest.raises(ValueError, match="not one whole JSON object"):
        Log.from_file(log)
    with pytest.raises(ValueError, match=r"bytes that the ledger wrote.*short_log=True"):
        Ledger.load(tmp_path)
    assert_opens(tmp_path, logged=1, short_log=True)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """In it, "a" and "b" are settled, "c" waits with a reward of 0.5, and "d" with none."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "ledger")
    Ledger.load(folder).close()
    with Ledger.load(folder) as ledger:
        assert ledger.counts == {"rewarded": 1, "defaulted": 1, "refused": 0, "ignored": 1}
        ledger.advance(15)
        assert len(ledger) == 1
        ledger.advance(16)
    log, agent = Log.from_file(folder / "log.jsonl"), ledger.agent
    assert (log.reward.tolist(), log.time.tolist()) == ([1, -1, 0.5, -1], [0, 0, 5, 6])
    assert (log.action.tolist(), log.mask[3].tolist()) == ([1, 0, 0, 0], [True, False])
    x = agent.schema.encode({"age": [20, 30, 40, 70], "city": ["Oslo", "Lima", "Lima", "Oslo"]})
    assert torch.equal(log.context.x, x.double())
    expected = [0.0175402, 0.0271589, 0.0303165, 0.0264291]
    assert agent.probs(x)[:, 0].tolist() == pytest.approx(expected, rel=1e-4)
