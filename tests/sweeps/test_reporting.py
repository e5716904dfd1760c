import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import torchcb
from torchcb.sweeps.board import write_board
from torchcb.sweeps.reporting import summarise
from torchcb.sweeps.results import write_index, write_run
from torchcb.training import SweepResults, mean_interval

ODD = "=a_b & 5% |$x^$"


def store(out, finals, problem="p"):
    """A sweep with these final regrets for each agent. None is a run that was not played."""
    (out / "runs").mkdir(parents=True)
    cells = []
    for number, (agent, regrets) in enumerate(finals.items()):
        keys = [f"{number}-{seed}" for seed in range(len(regrets))]
        for key, regret in zip(keys, regrets, strict=True):
            if regret is not None:
                points = [[50, regret / 2, 1, np.nan, 1, 0.5], [100, regret, 2, np.nan, 2, 1]]
                write_run(out, key, np.array(points))
        settings = {"rounds": 100} | ({"oracle.lr": 0.1} if number else {})
        cells.append({"problem": problem, "agent": agent, "settings": settings, "runs": keys})
    write_index(out, {"seeds": list(range(len(keys))), "cells": cells, "failures": {}})
    return SweepResults(out)


def test_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=(6, 3))
    values[0, 1] = values[1:, 2] = np.nan
    found = mean_interval(values, level=0.9)
    for column, kept in enumerate((values[:, 0], values[1:, 1])):
        expected = stats.ttest_1samp(kept, 0).confidence_interval(0.9)
        assert (found.low[column], found.high[column]) == pytest.approx(expected)
    assert found.n.tolist() == [6, 5, 1]
    assert found.mean[2] == values[0, 2]
    assert np.isnan(found.low[2])


def test_differences_are_paired_by_seed_and_unfinished_runs_are_stated(tmp_path):
    finals = {"a": [10, 20, 30, None], "b": [9, 18, 27, 100], "c": [None] * 4}
    rows, caption = summarise(store(tmp_path, finals))
    assert rows[1:] == [
        ["p", "a", "100", "3", "20 ± 25", "baseline"],  # 4.303 * 10 / sqrt(3)
        ["p", "b", "100", "4", "38 ± 66", "-2.0 ± 2.5 (n = 3)"],
        ["p", "c", "100", "0", "none", "none"],
    ]
    assert "95% Student's t" in caption
    assert "5 of 12 runs are left out: 5 not played." in caption
    assert summarise(SweepResults(tmp_path), baseline="b")[0][1][-1] == "+2.0 ± 2.5"


def test_names_stay_text_in_every_file(tmp_path):
    store(tmp_path, {ODD: [1, 2], "_b": [3, None], "ε-c": [None, None]}, problem="[-1]")
    assert ODD in torchcb.report(tmp_path)
    latex, markdown = ((tmp_path / f"table.{kind}").read_text() for kind in ("tex", "md"))
    assert r"{[}-1]  & =a\_b \& 5\% \textbar{}\$x\textasciicircum{}\$ &" in latex
    assert r"& $\varepsilon$-c " in latex
    assert r"from =a\_b \& 5\%" in latex
    assert r"| =a\_b \& 5% \|\$x^\$ |" in markdown
    with (tmp_path / "curves.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 1 + 3 * 2
    assert rows[4] == ["[-1]", f"'{ODD}", "1", "100", "2.0", "2.0", "", "2.0", "1.0"]
    assert (tmp_path / "regret.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in (tmp_path / "regret.pdf").read_bytes()


def test_a_report_refuses_what_it_cannot_describe(tmp_path):
    with pytest.raises(ValueError, match="the folder of a sweep"):
        torchcb.report(tmp_path)
    store(tmp_path, {"a": [None]})
    for options, message in (
        ({}, "a finished run"),
        ({"baseline": "b"}, "baseline: expected one of a"),
        ({"level": 95}, "level"),
    ):
        with pytest.raises(ValueError, match=message):
            torchcb.report(tmp_path, **options)


def test_a_sweep_of_format_1_opens_whole(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "format_1" / "sweep", tmp_path / "sweep")
    results = SweepResults(out)
    assert (results.problems, results.agents) == (["linear"], ["ridge", "uniform"])
    assert (results.seeds, results.unfinished) == ([0, 1], {})
    assert results.settings["linear", "ridge"]["oracle.penalty"] == 1
    ridge = results["linear", "ridge"]
    assert ridge.rounds.tolist() == [10, 20, 30]
    assert ridge.updates.tolist() == [[1, 2, 3]] * 2
    assert ridge.reward[:, -1] == pytest.approx([6.8866421, 1.8304946])
    assert ridge.oracle_loss[0] == pytest.approx([0.24018429, 0.39746219, 0.34842])
    assert (ridge.seconds > 0).all()
    assert results.final().ravel() == pytest.approx([11.80331, 7.648105, 22.87369, 8.585172])
    assert "linear uniform 30 2 16 ± 91 +6 ± 64" in " ".join(torchcb.report(out).split())
    assert len((out / "curves.csv").read_text().splitlines()) == 1 + 4 * 3


def test_a_run_that_holds_a_pickle_is_not_loaded(tmp_path):
    store(tmp_path, {"a": [1]})
    np.savez(tmp_path / "runs" / "0-0.npz", format=1, points=np.ones((2, 6), dtype=object))
    assert SweepResults(tmp_path).unfinished == {("p", "a", 0): "damaged"}


def test_tensorboard_gets_a_band_and_a_row_of_settings_for_each_agent(tmp_path):
    results = store(tmp_path, {"../a": [10, 20, 30], "./.a": [1, 2, 3]})
    write_board(results)
    write_board(results)
    files = sorted(tmp_path.rglob("events.*"))
    assert [file.parents[1] for file in files] == [tmp_path / "tensorboard" / "p"] * 2
    shown = {}
    for file in files:
        events = EventAccumulator(str(file)).Reload()
        start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        settings = parse_session_start_info_plugin_data(start).hparams
        layout = events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
        band = Layout.FromString(layout).category[0].chart[0].margin.series[0]
        tags = band.lower, band.value, band.upper, "final/regret"
        shown[settings["label"].string_value] = [events.Scalars(tag)[-1].value for tag in tags]
        assert "oracle.lr" in settings
    assert shown["../a"] == pytest.approx([20 - 24.841, 20, 20 + 24.841, 20], abs=1e-3)
