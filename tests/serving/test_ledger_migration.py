"""Folders of formats 1 and 2 open, with the lines that their logs hold beyond the checkpoint.

In both, "a" and "b" are settled, "c" waits with a reward of 0.5, and "d" with none.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import torchcb
from torchcb import Context, Ledger, Log
from torchcb.envs import Sphere
from torchcb.serving.store import Store

FOLDERS = [Path(__file__).with_name("format_1"), Path(__file__).parents[1] / "format_2" / "ledger"]
#: The rewards that each checkpoint's agent has learned.
LEARNED = {"format_1": 6, "ledger": 2}


@pytest.fixture(params=FOLDERS, ids=["format 1", "format 2"])
def crashed(request, tmp_path):
    """After its checkpoint "d" got 2 and was settled, and so was a new decision "e", with 3."""
    folder = shutil.copytree(request.param, tmp_path / request.param.name)
    line = json.loads((folder / "log.jsonl").read_text().splitlines()[0])
    with (folder / "log.jsonl").open("a") as file:
        for id, round, reward in (("d", 3, 2.0), ("e", 4, 3.0)):
            print(json.dumps(line | {"id": id, "round": round, "reward": reward}), file=file)
        file.write('{"id":"torn')
    return folder


def assert_whole(folder):
    before = LEARNED[folder.name]
    with Ledger.load(folder) as ledger:
        assert ledger.counts == {"rewarded": 3, "defaulted": 1, "refused": 0, "ignored": 1}
        assert (len(ledger), ledger.agent.learned, ledger.agent.rounds) == (1, before + 2, 5)
        ledger.advance(16)
    assert Log.from_file(folder / "log.jsonl").reward.tolist() == [1, -1, 2, 3, 0.5]
    assert torchcb.load(folder / "checkpoint.pt").learned == before + 3


def test_lines_beyond_the_checkpoint_are_kept_and_learned_once(crashed):
    assert_whole(crashed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (Store, "add", 1),
        (Store, "settle", 1),
        *((torch, "save", calls) for calls in (1, 2, 3, 4)),
        *((Store, "trim", calls) for calls in (1, 2)),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_kill_during_the_migration_loses_nothing(crashed, owner, name, calls):
    original, done = getattr(owner, name), []

    def dying(*args, **options):
        done.append(original(*args, **options))
        if len(done) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            setattr(owner, name, dying)
            Ledger.load(crashed)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_whole(crashed)


def test_a_reduction_keeps_lines_that_it_cannot_learn_from(tmp_path):
    env = Sphere(3, 4)
    with Ledger(torchcb.Reduction(env.spec), 10, tmp_path / "live") as ledger:
        ledger.act(env.draw(0, 2).context, now=0)
        folder = shutil.copytree(tmp_path / "live", tmp_path / "copy")
        ledger.act(env.draw(2, 5).context, now=1)
        ledger.advance(20)
    shutil.copy(tmp_path / "live" / "log.jsonl", folder)
    with Ledger.load(folder) as ledger:
        ledger.advance(20)
    assert (ledger.agent.learned, len(Log.from_file(folder / "log.jsonl"))) == (2, 5)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FOLDERS[0], tmp_path / "ledger")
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
    saved = torchcb.load(FOLDERS[0] / "checkpoint.pt").oracle
    recorded = [0.46504709, 0.06073981, 0.24460431, 0.51270208, 0.10071942, 0.60277137]
    assert saved(Context(torch.eye(3))).flatten().tolist() == pytest.approx(recorded)
    saved.update(log.context[2:], log.action[2:], log.reward[2:])
    torch.testing.assert_close(agent.oracle.fit.sums, saved.fit.sums)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_an_old_log_becomes_private(crashed):
    (log := crashed / "log.jsonl").chmod(0o644)
    Ledger.load(crashed).close()
    assert log.stat().st_mode & 0o777 == 0o600
