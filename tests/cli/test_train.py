import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import torchcb
from torchcb.cli import _one_line, main
from torchcb.cli.train import parse
from torchcb.training.folder import RunFolder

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


def test_resume_blames_a_dropped_column_and_not_the_agent(capsys):
    Path("t.csv").write_text("x,colour,label\n" + "1,red,yes\n-1,blue,no\n" * 5)
    train("--data", "t.csv", "--oracle", "Ridge")
    assert (
        "1 number: x\n  1 categorical column: colour (2 values)\n  2 actions"
        in capsys.readouterr().err
    )
    assert main(["train", "--out", "out", "--resume", "--drop", "colour"]) == 1
    assert "out was run on other data" in capsys.readouterr().err


@pytest.mark.parametrize(("keep", "read"), [([], "1 number: x"), (["n"], "2 numbers: n, x")])
def test_a_counter_is_a_feature_only_if_kept(keep, read, capsys):
    Path("t.csv").write_text("n,x,label\n" + "".join(f"{n},{n % 3},{n % 2}\n" for n in range(20)))
    train("--data", "t.csv", "--oracle", "Ridge", "--keep", *keep)
    assert read in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["--out py --resume", "--config py/config.yaml"])
def test_a_run_made_in_python_is_sent_back_there(arguments, capsys):
    env = torchcb.envs.Linear()
    torchcb.train(torchcb.SquareCB(torchcb.oracles.Ridge(env.spec)), env, 2, "py")
    assert main(["train", *arguments.split()]) == 1
    assert "made in Python" in (error := capsys.readouterr().err)
    assert "out='py', resume=True" in error


@pytest.mark.parametrize("arguments", ["--oracle default", "--oracle=default", "--config c.yaml"])
def test_the_default_oracle_goes_by_that_name(arguments):
    Path("c.yaml").write_text("oracle: default")
    options, _ = parse(["--oracle", "Ridge", *arguments.split(), "--label", "default"])
    assert (options.oracle, options.label) == (parse([])[0].oracle, "default")


def test_one_column_needs_no_brackets():
    Path("c.yaml").write_text("drop: colour")
    assert parse(["--config", "c.yaml"])[0].drop == ["colour"]


def test_notes_join_the_message_as_clauses():
    (error := ValueError("It broke.")).add_note("Nothing was learned.")
    error.add_note("a.pt is whole.")
    assert _one_line(error, []) == "It broke; Nothing was learned; a.pt is whole."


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
        ("--rounds many", "rounds: expected a whole number, in digits, got many"),
        ("--env linear", "your own as my_module.MyClass, got linear"),
        ("--batch_size 3", "did you mean --batch-size?"),
        ("--checkpoint-every -1", "checkpoint_every: expected"),
        ("--env Linear --rounds 1000000000000 --batch-size 100000000000", "GiB, over the limit"),
        ("--env.features 3", "env: expected --env NAME before --env.features"),
        ("--agent.gamma fast", "gamma: expected a number or adaptive or theorem, got fast"),
        ("--oracle MLP --oracle.hidden 64", 'hidden: expected a list, as in "[64, 64]", got 64'),
        ("--round-count 3", "round-count"),
        ("--device mps", "float64"),
        ("--oracle Rigde", "Ridge, or your own as my_module.MyClass, got Rigde"),
        ("--oracle own.py", "oracle: expected a class, as in own.MyOracle, got the file own.py"),
        ("--agent=missing.py", "as in missing.MyAgent"),
        ("--oracle nowhere.Mine", "nowhere"),
        ("--oracle Ridge --oracle.penalty -1", "penalty: expected"),
        (
            "--oracle Ridge --oracle.depth 3",
            "oracle.depth: there is no such option; --oracle.help Ridge lists them",
        ),
        ("--agent.gama 1", "agent.gama: there is no such option; did you mean gamma?"),
        ("--oracle.lr", "oracle.lr: expected a number, got nothing"),
        ("--oracle own.Nope", "oracle: own.Nope: module 'own' has no attribute 'Nope'"),
        ("--oracle own.Signalling --oracle.loss mse", "loss: expected square or log, got mse"),
        ("--agent Reduction --agent.learner.sign 1", "expected --agent.learner NAME before"),
        ("--agent Reduction --agent.learner COBE --agent.learner.bas x", "did you mean base?"),
        (
            "--agent Reduction --agent.learner_options.paced false --agent.radius big",
            "agent.radius: expected a number, got big",
        ),
        ("--agent KnownReduction", "required: support"),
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
    printed = capsys.readouterr().err
    assert printed.count('File "') == 1
    assert "in forward\n    return 1 / 0" in printed
    assert "ZeroDivisionError: division by zero (own.py, line 26)" in printed
    assert printed.endswith("digits-1/checkpoint.pt holds the run after round 0.\n")


def test_a_damaged_checkpoint_gets_one_line(capsys):
    train(*QUICK)
    capsys.readouterr()
    os.truncate("out/checkpoint.pt", 1000)
    assert main(["train", "--out", "out", "--resume"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out/checkpoint.pt is damaged" in line


@pytest.mark.parametrize(
    ("arguments", "status"), [("--help", 0), ("tran", 2), ("train --sed=1", 1)]
)
def test_help_and_typos_do_not_wait_for_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "torchcb", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert imported & {"torchcb.cli", "torch", "numpy", "lightning"} == {"torchcb.cli"}


CONFIG = "env: Linear\nbatch_size: 2\noracle:\n  class_path: MLP\n  init_args: {lr: 0.02}\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("0.02", "2e-2").replace(": ", ":\t"),
        CONFIG.replace("batch_size", "batch-size"),
        "env: Linear\nbatch_size: 2\noracle: MLP\noracle.lr: 2e-2",
        CONFIG.replace("{", "{<<: {lr: 1}, "),
        "oracle.lr: 0.02\noracle: MLP\nenv: Linear\nbatch_size: 2",
    ],
)
def test_a_config_as_people_save_it(text):
    Path("clean.yaml").write_text(CONFIG)
    Path("c.yaml").write_bytes(text.encode())
    assert parse(["--config=c.yaml"])[1] == parse(["--config", "clean.yaml"])[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("  ", "\t"), r"c\.yaml: expected spaces .* tab .* line 4"),
        ("", r"c\.yaml: expected lines of"),
        (CONFIG + "env: Linear", r"c\.yaml: expected each key once, got env again in line 6"),
        (CONFIG.replace("{", "{lr: 1, "), "got lr again in line 5"),
        ("- rounds", r"c\.yaml: expected lines of"),
        ("label: no", r"^label: expected text \(in YAML, put it in quotes\)"),
        ("oracle: {class_path: MLP, lr: 1}", "oracle: expected its options under init_args"),
        ("oracle: own.py", "as in own.MyOracle"),
        ("drop: {a: b}", "^drop: expected text"),
        ("roudns: 3", r"^roudns: there is no such option; did you mean rounds\?$"),
        (CONFIG.replace("0.02", "fast"), r"^oracle\.lr: expected a number, got fast$"),
        ("env: null\nseed: x", "^seed: expected a whole number, in digits, got x$"),
        ("a: b: c", r"^--config: c\.yaml: .* in line 1$"),
    ],
)
def test_a_config_that_cannot_be_read_says_why(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse(["--config", "c.yaml"])


@pytest.mark.parametrize("text", ["no", "2020", "1e3", "null", "a: b", "[x]", "#1"])
def test_names_stay_text_also_in_the_saved_config(text):
    options, config = parse(["--data", "t.csv", "--label", text, "--drop", text, "--out", text])
    assert (options.label, options.drop, options.out) == (text, [text], text)
    RunFolder(Path()).write_config(config)
    assert parse(["--config", "config.yaml"])[1] == config


def test_another_runs_folder_is_refused_in_one_line(capsys):
    train(*QUICK)
    capsys.readouterr()
    assert main(["train", *QUICK, "--out", "out"]) == 1
    assert capsys.readouterr().err == (
        f"torchcb train: error: out: {Path.cwd() / 'out'} holds a run; "
        "resume it, or name a new folder\n"
    )


def in_a_process(program):
    """Its exit status, in a process that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchcb.cli.train"])
    program = f"import os, sys, torch, torchcb.cli; torch.set_num_threads(1)\n{program}"
    (process := context.Process(target=exec, args=(program, {}))).start()
    process.join()
    return process.exitcode


def command(*arguments):
    return f"sys.exit(torchcb.cli.main({['train', *arguments, '--out', 'out']!r}))"


def killed_while_saving(number, program):
    """Whether SIGKILL came halfway through the `number`th file that the program saved."""
    killer = f"""
save, spared = torch.save, [1] * {number - 1}
def half(contents, file):
    save(contents, file)
    spared.pop() if spared else (file.truncate(1000), os.kill(os.getpid(), 9))
torch.save = half
"""
    return in_a_process(killer + program) == -signal.SIGKILL


def test_kills_in_the_middle_of_a_checkpoint_lose_nothing_and_pile_nothing_up():
    options = [*QUICK, "--batch-size", "10", "--checkpoint-every", "0", "--device", "cpu"]
    for number in (1, 1, 4):
        assert killed_while_saving(number, command(*options, "--resume"))
        assert len(list(Path("out").glob(".*.partial"))) == 1
    assert torchcb.load("out/checkpoint.pt").learned == 20
    assert train("--resume") == train(*options, out="whole")
    assert not list(Path("out").glob(".*.partial"))


def test_kills_in_the_middle_of_torchcb_save_do_the_same():
    torchcb.save(agent := torchcb.Uniform(torchcb.Spec(1, 2)), "a [1].pt")
    for _ in range(2):
        assert killed_while_saving(1, "torchcb.save(torchcb.load('a [1].pt'), 'a [1].pt')")
        assert len(list(Path().glob(".*.partial"))) == 1
    torchcb.save(agent, "a [1].pt")
    assert not list(Path().glob(".*.partial"))


def test_a_full_disk_gets_one_line_and_the_run_goes_on_once_there_is_room():
    train(*QUICK, "--rounds", "20")
    program = f"""
import io, resource
sys.stderr = printed = io.StringIO()
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
status = torchcb.cli.main({["train", "--out", "out", "--resume", "--rounds", "40"]})
with open("printed", "w") as file:
    file.write(printed.getvalue())
sys.exit(status)
"""
    assert in_a_process(program) == 1
    (line,) = Path("printed").read_text().splitlines()
    assert line.endswith(f"File too large: '{Path.cwd() / 'out/checkpoint.pt'}'")
    assert train("--resume") == train(*QUICK, out="whole")


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_resumes_to_the_unbroken_result(number, status, events):
    options = ["--env", "Linear", "--oracle", "own.Signalling", "--oracle.hidden", "[8]"]
    options += ["--rounds", "180", "--device", "cpu", "--checkpoint-every", "0.1"]
    whole = train(*options, out="whole")
    for at, arguments in [(0, options), (70, ["--resume"]), (160, [*options, "--resume"])]:
        program = f"os.environ.update(AT='{at}', SIGNAL='{number:d}'); {command(*arguments)}"
        assert in_a_process(program) == status
        assert not Path("out/result.json").exists()
    assert train("--resume") == whole

    resumed, unbroken = events(Path("out")), events(Path("whole"))
    del resumed["speed/rounds_per_second"], unbroken["speed/rounds_per_second"]
    assert resumed == unbroken
    curves = [Path(out, "curves.csv").read_text().splitlines() for out in ("out", "whole")]
    assert len({tuple(line.rpartition(",")[0] for line in lines) for lines in curves}) == 1


def test_the_encoding_reaches_the_table_and_is_kept_for_resuming(tmp_path, capsys):
    (path := tmp_path / "excel.csv").write_text("x,label\n" + "0,€\n1,£\n" * 10, "cp1252")
    out = ["--out", str(tmp_path / "run")]
    table = ["--data", str(path), "--encoding", "cp1252", "--oracle", "Ridge"]
    assert main(["train", *table, "--rounds", "10", *out]) == 0
    assert main(["train", *out, "--resume", "--rounds", "20"]) == 0
    assert torchcb.load(tmp_path / "run/checkpoint.pt").schema.actions == ["£", "€"]
    assert main(["train", "--encoding", "cp1252"]) != 0
    assert "--encoding: expected a file" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [["--continuous"], ["--slots", "2"]], ids=lambda kind: kind[0])
def test_slates_and_continuous_actions_resume(kind, tmp_path, capsys):
    rows = (f"{row % 7 / 7},{row % 3}\n" for row in range(60))
    (table := tmp_path / "doses.csv").write_text("weight,dose\n" + "".join(rows))
    options = ["train", "--data", str(table), "--label", "dose", "--oracle", "Ridge", *kind]
    main([*options, "--out", str(tmp_path / "whole")])
    main([*options, "--out", str(tmp_path / "parts"), "--rounds", "30"])
    main(["train", "--out", str(tmp_path / "parts"), "--resume", "--rounds", "60"])
    whole, parts = (torchcb.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "parts"))
    assert (whole.rounds, whole.learned) == (60, 60 * len(kind))
    assert whole.spec.interval == ((0, 2) if "--continuous" in kind else None)
    assert whole.probs({"weight": 0.5}).tolist() == parts.probs({"weight": 0.5}).tolist()
