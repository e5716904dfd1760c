"""Real processes: kills at random moments, exits without `close`, and forks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchcb import Ledger, Log

ROOT = Path(__file__).parents[2]
START = """
import gc, os, signal, sys, torch, torchcb
folder, x = sys.argv[1], torch.ones(10, 2)
ledger = torchcb.Ledger(torchcb.SquareCB(torchcb.oracles.Ridge(torchcb.Spec(2, 2))), 10, folder)
ledger.reward(ledger.act(x, now=0)[0], [1] * 10, now=1)
"""

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def assert_has_clicks(folder, count):
    with Ledger.load(folder) as ledger:
        ledger.advance(100)
    assert ledger.agent.learned == count
    assert Log.from_file(folder / "log.jsonl").reward.tolist() == [1] * count


def test_kills_at_random_moments_lose_nothing():
    done = run(ROOT / "experiments" / "ledger_kills.py", "--kills", 6)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].endswith("| 0 | 0 | 0 | 0 |")


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_an_exit_without_close_loses_nothing(tmp_path, ending):
    assert not run("-c", f"{START}\nledger.advance(20)\n{ending}", tmp_path).stderr
    assert_has_clicks(tmp_path, 10)


def test_a_forked_child_is_refused_and_harms_nothing(tmp_path):
    script = f"""{START}
def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)

def files():
    return {{entry.name: entry.stat()[6:] for entry in os.scandir(folder)}}

before = files()
for ending in ("exit", "close", "collect"):
    if not (child := os.fork()):
        calls = ledger.advance, ledger.save, lambda: ledger.act(x), lambda: ledger.reward("a", 1)
        assert all("forked child" in refusal(call) for call in calls)
        if ending == "close":
            with ledger:
                ledger.close()
        if ending == "collect":
            del ledger, calls
            gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert files() == before
    assert "another ledger is open" in refusal(lambda: torchcb.Ledger.load(folder))
ledger.reward(ledger.act(x, now=2)[0], [1] * 10, now=2)
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = run("-W", "ignore", "-c", script, tmp_path)
    assert (done.returncode, done.stderr) == (-9, "")
    assert_has_clicks(tmp_path, 20)


def test_a_child_that_outlives_its_parent_does_not_hold_the_folder(tmp_path):
    script = f"""{START}
if not os.fork():
    print(flush=True)
    sys.stdin.read()
    sys.exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.wait()
        with Ledger.load(tmp_path) as ledger:
            parent.stdin.close()
            parent.stdout.read()  # until the child has ended
            assert (tmp_path / "ledger.sqlite-wal").exists()
            ledger.advance(20)
    assert_has_clicks(tmp_path, 10)
