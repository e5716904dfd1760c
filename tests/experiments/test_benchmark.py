"""The benchmark command keeps working. Nothing here depends on how fast anything is."""

import os
import runpy
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest

import torchcb
from torchcb.storage import catalogue

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return lambda name: import_module(f"benchmarks.{name}")


def test_every_section_prints_figures(tmp_path, monkeypatch, capsys):
    sections = ["peers", "tables", "rows", "train", "envs", "readers", "logs", "estimators"]
    only = ["Uniform", "Wheel", "Log, parquet", "evaluate, no model", "ips"]
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", *sections, "--scale", "0.002", "--only", *only])
    runpy.run_path(str(EXPERIMENTS / "benchmark.py"), run_name="__main__")
    printed = capsys.readouterr().out
    rows = dict(line[2:].split(" | ", 1) for line in printed.splitlines() if line.startswith("| "))
    assert {*only, "torchcb, tensors", "digits"} <= set(rows)
    assert "failed" not in printed
    assert "refused" not in printed
    assert list(tmp_path.iterdir()) == []


def test_every_built_in_class_is_a_subject_that_plays(load):
    subjects, playing = load("subjects").find_subjects(), load("playing")
    named = {part for name in subjects for part in name.split(", ")}
    kinds = torchcb.Agent, torchcb.Oracle, torchcb.reduction.Learner
    assert {name for kind in kinds for name in catalogue.names(kind)} - named == {"ArmThompson"}
    for subject in subjects.values():
        assert playing.time_calls(subject, (2, 2), size=1, budget=0, before=2).seconds > 0


def test_a_cell_that_hangs_is_refused_or_dies_says_so(load):
    cells = load("cells")
    assert list(cells.run_apart([lambda: time.sleep(600)], limit=0.1, workers=1)) == ["over 0.1 s"]
    jobs = [lambda: int("many"), lambda: 1 / 0, lambda: os._exit(1), lambda: cells.Timing(2.0)]
    results = cells.run_apart(jobs, limit=600, workers=2)
    assert [cells.show(result, 1) for result in results] == ["refused", "failed", "failed", "2"]


def test_growth_beyond_the_need_is_in_bold(load):
    cells = load("cells")
    row = {"small": cells.Timing(3.0), "large": cells.Timing(300.0)}
    shown = [cells.Growth("p", "small", "large", 10, needed).show(row) for needed in (1, 2)]
    assert shown == ["**2.0**", "2.0"]
