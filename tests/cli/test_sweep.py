import json
import sys
from pathlib import Path

import pytest

from torchcb.cli import main
from torchcb.sweeps.board import _aligned
from torchcb.training import SweepResults

QUICK = ["--seeds", "1", "--rounds", "20", "--device", "cpu", "--out", "out"]
OWN = """
import torch, torchcb

class Drawn(torchcb.Oracle):
    def __init__(self, spec, scale: float):
        super().__init__(spec)
        self.layer, self.scale = torch.nn.Linear(spec.size, spec.actions), scale

    def forward(self, context):
        return self.layer(context.x) / self.scale

    def update(self, context, action, reward):
        pass
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("drawn.py").write_text(OWN)
    for name in ("a/t.csv", "b/t.csv", "u.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("x,z,y\n" + "0,1,no\n1,0,yes\n2,5,no\n" * 10)
    yield
    sys.modules.pop("drawn", None)


def test_options_go_to_the_classes_that_take_them_and_the_report_follows(capsys):
    arguments = ["--data", "a/t.csv", "b/t.csv", "u.csv", "--label", "y", *QUICK]
    arguments += ["--oracle.penalty", "1", "9", "--oracle", "Ridge", "--agents", "SquareCB"]
    assert main(["sweep", *arguments, "LinUCB", "--agent.floor=0.1", "--workers", "2"]) == 0
    results = SweepResults("out")
    assert results.problems == ["a/t.csv", "b/t.csv", "u"]
    assert results.agents == ["SquareCB penalty=1", "SquareCB penalty=9", "LinUCB"]
    settings = [results.settings["u", agent] for agent in results.agents]
    assert [row.get("oracle.penalty") for row in settings] == [1, 9, None]
    assert [row["agent.floor"] for row in settings] == [0.1] * 3
    shown = sorted(_aligned(results)["u", "LinUCB"])
    assert shown == ["agent", "label", "oracle", "oracle.penalty", "problem", "seeds"]
    assert "runs/s" in capsys.readouterr().err
    assert main(["report", "out", "--baseline", "LinUCB", "--level", "0.9"]) == 0
    assert "Differences from LinUCB" in " ".join(capsys.readouterr().out.split())
    assert r"90\%" in Path("out/table.tex").read_text()


def test_a_seed_of_your_own_oracle_gives_what_train_gives():
    shared = ["--env", "Linear", "--oracle", "drawn.Drawn", "--oracle.scale", "2", *QUICK[2:6]]
    assert main(["sweep", *shared, "--seeds", "8", "--out", "out"]) == 0
    assert main(["train", *shared, "--seed", "7", "--out", "alone"]) == 0
    alone = json.loads(Path("alone/result.json").read_text())
    for measure in ("regret", "reward", "oracle_loss", "updates"):
        assert SweepResults("out").final(measure)[0, 0, 7] == alone[measure]


def test_a_yaml_file_labels_its_entries_and_their_own_values_win():
    Path("sweep.yaml").write_text("""
        oracle: [Ridge]
        settings:
          open: {}
          v1.5: {oracle.penalty: 5}
          nested: {oracle: {class_path: Ridge, init_args: {penalty: 6}}}
        problems:
          wide: {env: Linear, env.features: 7}
          table: {data: u.csv, label: y, drop: [z]}
        grid:
          oracle.penalty: [1, 2]
          env.noise: 0.25
    """)
    assert main(["sweep", "--config", "sweep.yaml", *QUICK]) == 0
    results = SweepResults("out")
    assert results.problems == ["wide", "table"]
    assert results.agents == ["open penalty=1", "open penalty=2", "v1.5", "nested"]
    assert results.settings["wide", "nested"]["oracle.penalty"] == 6
    row = results.settings["wide", "v1.5"]
    assert (row["env.features"], row["env.noise"], row["oracle.penalty"]) == (7, 0.25, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ufeffsettings:\n  a: {agent: LinUCB}\n  a: {agent: Uniform}", "got a again in line 3"),
        ("oracle.penalty: [1, 2]", "oracle.penalty under grid"),
    ],
)
def test_no_line_of_a_yaml_file_is_passed_over(text, message, capsys):
    Path("sweep.yaml").write_text(text, "utf-8")
    assert main(["sweep", "--config", "sweep.yaml", *QUICK]) == 1
    assert message in capsys.readouterr().err


def test_single_values_need_no_brackets_and_the_default_oracle_has_its_name():
    Path("sweep.yaml").write_text("env: Linear\nagents: SquareCB\noracle: default")
    assert main(["sweep", "--config", "sweep.yaml", *QUICK, "--oracle.lr", "0.02"]) == 0
    row = SweepResults("out").settings["Linear", "SquareCB"]
    assert (row["oracle"], row["oracle.lr"]) == ("Blend", 0.02)


def test_a_refused_sweep_leaves_no_folder_of_its_own():
    assert main(["sweep", "--env", "Linear", "--seeds", "0"]) == 1
    assert not list(Path().glob("runs/*"))


def test_failed_runs_are_listed_with_a_status_that_is_not_zero(capsys):
    arguments = ["--env", "Linear", "--agents", "LinUCB", "--agent.floor", "0", "0.5", *QUICK]
    assert main(["sweep", *arguments]) == 1
    assert "LinUCB floor=0.5 on Linear: ValueError: floor" in capsys.readouterr().err
    assert list(SweepResults("out").unfinished) == [("Linear", "LinUCB floor=0.5", 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--oracle", "Ridge", "--oracle.penalti", "1"], "--oracle.penalti: not an option of Sq"),
        (["--agents", "LinUCB", "--oracle", "Ridge"], "--oracle: not an option of LinUCB"),
        (["--settings", '{"a": {"agent.floor": 0}}', "--agent.floor", "0.1"], "its own value"),
        (["--agents", "LinUCB", "LinUCB"], "twice"),
        (["--agents", "Nope", "--oracle", "Ridge"], "Nope"),
        (["--sedes", "3"], "sedes: there is no such option; did you mean seeds?"),
        (["--seeds", "many"], "seeds: expected a whole number, in digits, got many"),
        (["--oracle.lr", "0.1", "fast"], "oracle.lr: expected a number, got fast"),
        (["--agent.floor"], "one or more values"),
        (["--data", "missing.csv"], "no such file"),
        (["--data", "u.csv", "--label", "y", "--passes", "0"], "passes"),
        (["--env", "Linear", "--label", "y"], "--label: expected --data"),
        (["--settings", '{"a": {"rounds": 5}}'], "expected one of agent, oracle"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, message, capsys):
    assert main(["sweep", *QUICK, *arguments]) == 1
    assert message in (error := capsys.readouterr().err)
    assert error.count("\n") == 1
    assert not Path("out").exists()


def test_the_encoding_reaches_the_table():
    Path("excel.csv").write_text("x,größe\n" + "0,€\n1,£\n" * 10, "cp1252")
    table = ["--data", "excel.csv", "--label", "größe"]
    assert main(["sweep", *table, "--encoding", "cp1252", "--agents", "Uniform", *QUICK]) == 0
