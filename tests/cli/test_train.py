import json
import multiprocessing
import signal
import sys
from pathlib import Path

import pytest
import yaml

from torchcb.cli import main

ROOT = Path(__file__).parents[2]
QUICK = ["--env", "Linear", "--oracle", "Ridge", "--rounds", "40"]
OWN = """
import os, signal, torch, torchcb
from torchcb.envs import Rounds, Simulation

class Coins(Simulation):
    def __init__(self, sides: int = 2, seed: int = 0):
        super().__init__(torchcb.Spec(1, sides), seed)

    def sample(self, count, stream):
        means = torch.linspace(0, 1, self.spec.actions).expand(count, -1)
        return Rounds(torchcb.Context(torch.rand(count, 1)), torch.bernoulli(means), means)

class Always(torchcb.Agent):
    def __init__(self, spec, action: int = 0):
        super().__init__(spec)
        self.action = action

    def policy(self, context):
        return torch.eye(self.spec.actions)[[self.action] * len(context)].to(context.device)

    def update(self, decision, reward):
        return False

class Failing(torchcb.Oracle):
    def forward(self, context):
        return 1 / 0

class Signalling(torchcb.oracles.MLP):
    def update(self, context, action, reward):
        super().update(context, action, reward)
        if int(os.environ.get("AT", -1)) in context.round:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))

class Forgetful(torchcb.oracles.Ridge):
    def __init__(self, spec, weight: float | None = 9.0):
        super().__init__(spec, weight or 1.0)
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("TORCHCB_TRACEBACK", raising=False)
    Path("own.py").write_text(OWN)
    yield
    sys.modules.pop("own", None)


def train(*arguments, out="out"):
    assert main(["train", *arguments, "--out", out]) == 0
    result = json.loads(Path(out, "result.json").read_text())
    del result["seconds"]
    return result


def test_with_no_arguments_it_learns_the_digits(capsys):
    assert main(["train"]) == 0
    result = json.loads(Path("runs/digits-1/result.json").read_text())
    assert result["regret"] + result["reward"] == result["rounds"] == 1797
    assert result["regret"] < 0.4 * 1797
    printed = capsys.readouterr()
    assert printed.out.endswith("tensorboard --logdir runs/digits-1\n")
    assert "10 actions: 0, 1, 2" in printed.err
    assert "1797/1797" in printed.err


def test_a_file_and_a_second_pass():
    Path("t.csv").write_text("x,kind\n" + "1,yes\n-1,no\n" * 30)
    result = train("--data", "t.csv", "--label", "kind", "--passes", "2", "--oracle", "Ridge")
    assert result["rounds"] == 120
    assert result["regret"] < 15


def test_flags_override_a_config_and_the_saved_config_repeats_the_run():
    oracle = {"class_path": "Ridge", "init_args": {"penalty": 9}}
    Path("c.yaml").write_text(yaml.dump({"env": "Linear", "oracle": oracle, "rounds": 99}))
    first = train("--config", "c.yaml", "--rounds", "30", "--agent.gamma", "25", "--seed", "3")
    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (saved["rounds"], saved["oracle"]["init_args"]["penalty"]) == (30, 9)
    assert saved["agent"]["init_args"]["gamma"] == 25
    assert train("--config", "out/config.yaml", out="again") == first
    assert train("--config", "out/config.yaml", "--seed", "4", out="other") != first


def test_resume_needs_only_the_folder_and_refuses_changes(capsys):
    train(*QUICK)
    assert train("--resume", "--rounds", "60") == train(*QUICK, "--rounds", "60", out="whole")
    assert main(["train", "--out", "out", "--resume", "--oracle.penalty", "2"]) == 1
    assert "agent.oracle.penalty is 2" in capsys.readouterr().err


def test_resume_holds_your_own_class_to_options_that_it_does_not_keep(capsys):
    own = [*QUICK, "--oracle", "own.Forgetful", "--oracle.weight", "null"]
    train(*own)
    assert train("--resume", "--rounds", "60") == train(*own, "--rounds", "60", out="whole")
    assert main(["train", "--out", "out", "--resume", "--oracle.weight", "2"]) == 1
    assert "agent.oracle.weight is 2" in capsys.readouterr().err


def test_your_own_environment_and_agent():
    own = ["--env", "own.Coins", "--env.sides", "3", "--agent", "own.Always", "--agent.action", "1"]
    result = train(*own, "--rounds", "20")
    assert (result["regret"], result["oracle_loss"]) == (10, None)


def test_the_example_oracle(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "scripts")
    arguments = ["--env", "Linear", "--rounds", "600", "--oracle", "custom_oracle.OnlineLinear"]
    learned = train(*arguments, out=str(tmp_path / "a"))
    uniform = train(*arguments, "--agent.gamma", "0", out=str(tmp_path / "b"))
    assert learned["regret"] < 0.8 * uniform["regret"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.csv", "missing.csv: no such file"),
        ("--label kind", "--label: expected --data"),
        ("--data openml:six", "a number after openml:"),
        ("--data t.csv --env Linear", "got both"),
        ("--rounds 5000", "more passes"),
        ("--rounds 0", "rounds: expected a whole number of at least 1"),
        ("--rounds many", "rounds"),
        ("--round-count 3", "round-count"),
        ("--device mps", "float64"),
        ("--oracle Rigde", "Ridge"),
        ("--oracle nowhere.Mine", "nowhere"),
        ("--oracle Ridge --oracle.penalty -1", "penalty: expected"),
        ("--oracle Ridge --oracle.depth 3", "depth"),
        ("--agent own.Always --oracle Ridge", "takes no oracle"),
        ("--config missing.yaml", "missing.yaml"),
        ("--resume", "expected --out"),
        ("--resume --out nowhere", "no run in nowhere"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_an_error_in_your_own_code_says_where(capsys):
    assert main(["train", "--oracle", "own.Failing"]) == 1
    assert "ZeroDivisionError: division by zero (own.py, line 26)" in capsys.readouterr().err


def test_another_runs_folder_is_refused_in_one_line(capsys):
    train(*QUICK)
    capsys.readouterr()
    assert main(["train", *QUICK, "--out", "out"]) == 1
    assert capsys.readouterr().err == (
        "torchcb train: error: out: out holds a run; resume it, or name a new folder\n"
    )


def in_a_process(arguments, **variables):
    """The exit status of the command, in a process that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchcb.cli.train"])
    program = (
        f"import os, sys, torch, torchcb.cli; os.environ.update({variables!r});"
        f"torch.set_num_threads(1); sys.exit(torchcb.cli.main({arguments!r}))"
    )
    (process := context.Process(target=exec, args=(program,))).start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_resumes_to_the_unbroken_result(number, status, events):
    options = ["--env", "Linear", "--oracle", "own.Signalling", "--rounds", "300"]
    options += ["--device", "cpu", "--checkpoint-every", "0.1"]
    whole = train(*options, out="whole")
    for at, arguments in [(0, options), (140, ["--resume"]), (270, [*options, "--resume"])]:
        command = ["train", *arguments, "--out", "out"]
        assert in_a_process(command, AT=str(at), SIGNAL=str(int(number))) == status
        assert not Path("out/result.json").exists()
    assert train("--resume") == whole

    resumed, unbroken = events(Path("out")), events(Path("whole"))
    del resumed["speed/rounds_per_second"], unbroken["speed/rounds_per_second"]
    assert resumed == unbroken
    curves = [Path(out, "curves.csv").read_text().splitlines() for out in ("out", "whole")]
    assert len({tuple(line.rpartition(",")[0] for line in lines) for lines in curves}) == 1
