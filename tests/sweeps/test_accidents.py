"""What goes wrong in a sweep is named, and costs no run that has been written."""

import errno
import multiprocessing
import os
import signal
import sys
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from filelock import FileLock

import torchcb
from torchcb.cli import main
from torchcb.sweeps.results import read_run
from torchcb.training import SweepError, SweepResults

AGENTS = {"a": torchcb.LinUCB}


@pytest.fixture
def sweep(sweep):
    return partial(sweep, seeds=4, batch_size=15, workers=1)


def stored(out):
    return {path.name: path.read_bytes() for path in out.glob("runs/*.npz")}


def after_writes(number, accident):
    """A stand-in for os.fsync, which has an accident halfway through each later file."""
    writes = count()

    def fsync(file):
        if next(writes) >= number:
            os.ftruncate(file, 100)
            accident()

    return fsync


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def check_it_continues(sweep, out, kept):
    """The runs written are not played again: they hold their times, which would differ."""
    assert len(before := stored(out)) == kept
    results = sweep(AGENTS)
    assert before.items() <= stored(out).items()
    assert not list(out.rglob("*.partial"))
    np.testing.assert_array_equal(results.final(), sweep(AGENTS, out=out.parent / "whole").final())


@pytest.mark.parametrize(("writes", "kept", "file"), [(3, 2, ".npz"), (5, 4, "sweep.json")])
def test_a_full_disk(sweep, tmp_path, monkeypatch, writes, kept, file):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", after_writes(writes, full_disk))
        with pytest.raises(OSError, match=f"No space left.*{file}'\nthe runs written .* are kept"):
            sweep(AGENTS)
    assert not multiprocessing.active_children()
    assert len(SweepResults(tmp_path / "out").unfinished) == 4 - kept
    check_it_continues(sweep, tmp_path / "out", kept)


def test_a_full_disk_is_named_by_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", after_writes(0, full_disk))
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["sweep", "--env", "Linear", "--agents", "Uniform", "--out", str(tmp_path)]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert all(part in line for part in ("No space left", "sweep.json", "are kept"))


@pytest.mark.parametrize(("writes", "kept"), [(3, 2), (5, 4)], ids=["a run", "the index"])
def test_a_kill_in_the_middle_of_a_write(sweep, tmp_path, writes, kept):
    def doomed():
        os.fsync = after_writes(writes, lambda: os.kill(os.getpid(), signal.SIGKILL))
        sweep(AGENTS)

    (driver := multiprocessing.get_context("fork").Process(target=doomed)).start()
    driver.join()
    assert driver.exitcode == -signal.SIGKILL
    with FileLock((out := tmp_path / "out") / ".lock", timeout=60):  # its worker holds it a moment
        assert len(list(out.rglob("*.partial"))) == 1
    assert list(SweepResults(out).unfinished.values()) == ["not played"] * (4 - kept)
    check_it_continues(sweep, out, kept)


def test_a_truncated_run_is_named_and_played_again(sweep):
    out = sweep(AGENTS).out
    os.truncate(torn := min(out.glob("runs/*.npz")), 300)
    assert "1 of 4 runs are left out: 1 damaged." in " ".join(torchcb.report(out).split())
    before = stored(out)
    assert not sweep(AGENTS).unfinished
    assert [name for name, now in stored(out).items() if now != before[name]] == [torn.name]


def test_no_damage_to_a_run_gives_other_numbers(sweep):
    out = sweep(AGENTS, seeds=1).out
    (path,) = out.glob("runs/*.npz")
    whole, points = path.read_bytes(), read_run(out, path.stem)
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            found = read_run(out, path.stem)
            assert found is None or np.array_equal(found, points, equal_nan=True)


def test_a_truncated_index_is_named_and_can_be_done_without(sweep):
    out = sweep(AGENTS).out
    os.truncate(out / "sweep.json", 300)
    for call in (partial(torchcb.report, out), partial(sweep, AGENTS)):
        with pytest.raises(ValueError, match=r"sweep\.json is damaged.*Delete it"):
            call()
    (out / "sweep.json").unlink()
    check_it_continues(sweep, out, 4)


class Fragile(torchcb.Oracle):
    def __init__(self, spec, seed):
        super().__init__(spec)
        self.seed = seed

    def forward(self, context):
        return torch.full((len(context), 2 if self.seed == 1 else 3), self.seed - 2.0) ** -1

    def update(self, context, action, reward):
        if self.seed == 3:
            raise RuntimeError("my first line\nand my second")


def test_an_oracle_that_goes_wrong_fails_its_own_runs_alone(sweep):
    with pytest.raises(SweepError) as caught:
        sweep({"own": partial(torchcb.SquareCB, oracle=Fragile)} | AGENTS)
    count, shape, infinite, raised = str(caught.value).splitlines()
    assert count.startswith("3 of 8 runs failed")
    assert shape.startswith("own on linear: ValueError: Fragile's predictions: expected shape")
    assert infinite.endswith("expected finite numbers, got inf in row 0 (seeds 2)")
    assert raised == "own on linear: RuntimeError: my first line and my second (seeds 3)"
    results = SweepResults(caught.value.results.out)
    assert [results["linear", name].seeds.tolist() for name in results.agents] == [
        [0],
        [0, 1, 2, 3],
    ]
    assert "in update" in results.unfinished["linear", "own", 3]


def test_a_relative_folder_does_not_follow_the_working_directory(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = sweep(AGENTS, seeds=1, out="out")
    monkeypatch.chdir(tmp_path.parent)
    assert results.out == tmp_path / "out"
