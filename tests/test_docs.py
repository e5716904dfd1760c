"""Every example in the manual runs: a page's blocks in order, in a folder of their own.

docs/contributing.md says how to write one. A block or a command of a kind that is not handled here
fails the test, so nothing is skipped unseen.
"""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import timeit
import tomllib
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import torchcb
from torchcb import cli
from torchcb.cli.serve import make_parser as serve_parser
from torchcb.sweeps.processes import Processes
from torchcb.training import RoundStream

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
#: A run is cut short after this many rounds.
ROUNDS = 128
#: What the experiments extra installs. CI goes without it.
PEERS = ("coba", "estimators", "estimators.bandits", "gittins", "vowpalwabbit")

# Lightning gives advice to a Trainer that the reader builds.
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, sandbox, request, monkeypatch):
    if page.name == "server.md":
        for name, program in against_servers(request.getfixturevalue("serve")).items():
            monkeypatch.setitem(PROGRAMS, name, program)
    follow(page)


def test_the_api_reference_is_current():
    written = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["reference"]()
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert page == written, "run python scripts/api_reference.py"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```python\n1 / 0\n```", "division by zero"),
        ("```\ntorchcb train\n```", "expected a block of"),
        ("    torchcb train", "expected a block of"),
        ("```yaml\nrounds: 5\n```", "expected a first line"),
        ("```yaml\n# a.yaml\nrounds: 5\n```", "nothing reads a.yaml"),
        ("```sh\ntorchcb train --data absent.csv\n```", "exit status"),
        ("```sh\nmake all\n```", "no way to check make"),
        ("```sh\npip install '.[absent]'\n```", "absent"),
        ("```sh\ntensorboard --logdir absent\n```", "no events"),
        ("```sh\npython experiments/rates.py --absent\n```", "exit status"),
        ("See `python experiments/absent.py`.", "no file"),
    ],
    ids=lambda text: re.sub(r"\W+", " ", text).strip(),
)
def test_a_broken_example_fails(text, message, sandbox):
    (page := Path("page.md")).write_text(text)
    with pytest.raises((AssertionError, ZeroDivisionError), match=message):
        follow(page)


# Reading a page


def follow(page):
    """Do all that the page tells its reader to."""
    text = page.read_text("utf-8")
    supply_files(text)
    namespace, unread = {"__name__": "__main__"}, set()
    for token in MarkdownIt().enable("table").parse(text):
        try:
            if token.type in ("fence", "code_block"):
                unread = {name for name in unread if name not in token.content}
                unread |= follow_block(token, page, namespace)
            for span in token.children or ():
                if span.type == "code_inline" and span.content.startswith("python experiments/"):
                    shell(span.content)
        except Exception as error:
            error.add_note(f"in {page.name}, at line {token.map[0] + 1}")
            raise
    assert not unread, f"nothing reads {', '.join(unread)}: add the command that takes it"


def follow_block(token, page, namespace):
    """Run a block. One that starts with a file's name is saved; a config's name is given."""
    language, source = token.info.strip(), token.content
    if named := re.match(r"# ([\w-]+\.\w+)\n", source):
        Path(named[1]).write_text(source, "utf-8")
    if language == "python":
        exec(compile("\n" * (token.map[0] + 1) + source, page, "exec"), namespace)
    elif language == "sh":
        for line in source.replace("\\\n", "").splitlines():
            shell(line)
    elif language == "yaml":
        assert named, "expected a first line such as '# run.yaml', and a command that reads it"
        return {named[1]}
    else:
        assert language == "text", "expected a block of python, sh or yaml, or text for output"
    return set()


# Commands


def shell(line):
    words, variables = shlex.split(line, comments=True), {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    if not words:
        return
    assert words[0] in PROGRAMS, f"no way to check {words[0]}: add one to PROGRAMS"
    with mock.patch.dict(os.environ, variables), mock.patch("sys.path", list(sys.path)):
        try:
            status = PROGRAMS[words[0]](*words[1:])
        except SystemExit as stop:
            status = stop.code
    assert not status, f"exit status {status}: {line}"


def python(program, *arguments):
    if program == "-m":
        assert arguments[0] == "timeit", f"no way to check python -m {arguments[0]}"
        return timeit.main(["-n", "1", "-r", "1", *arguments[1:]])
    paths = list(ROOT.glob(program.replace("NAME", "*")))
    assert paths, f"no file {program}"
    for path in paths:
        with mock.patch("sys.argv", [str(path), *arguments]):
            sys.path.insert(0, str(path.parent))
            (experiment if program.startswith("experiments/") else script)(path)


def script(path):
    runpy.run_path(str(path), run_name="__main__")


def experiment(path):
    """These take minutes or need a peer, so each stops once it has parsed its arguments."""
    source = path.read_text("utf-8")
    if "parse_args" not in source:
        assert not sys.argv[1:] or "sys.argv" in source, f"{path.name} takes no arguments"
        compile(source, path, "exec")
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        sys.exit(0)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        script(path)


def pip(*arguments):
    """It needs the network. It must name this project, and extras that exist."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    match = re.fullmatch(r"install (?:-e )?(?:\.|torchcb)(?:\[(.+)\])?", " ".join(arguments))
    assert match, f"no way to check pip {arguments}"
    for extra in match[1].split(",") if match[1] else ():
        assert extra in project["optional-dependencies"]


def tensorboard(option, folder):
    """It is a server. The examples before it must have left it something to show."""
    assert option == "--logdir"
    assert any(Path(folder).rglob("events.out.tfevents.*")), f"no events in {folder}"


def against_servers(serve):
    """The programs that start a server or talk to one. Nothing else is ever called."""
    by_folder, by_port = {}, {}

    def command(*arguments):
        if arguments[0] != "serve":
            return cli.main(arguments)
        options = serve_parser().parse_args(arguments[1:])
        if options.folder in by_folder:
            assert by_folder[options.folder].stop() == 0
        server = serve(*arguments[1:], "--window", 1)
        by_folder[options.folder] = by_port[str(options.port)] = server
        return not server.port

    def curl(url, *arguments):
        port, path = re.fullmatch(r"localhost:(\d+)(/.*)", url).groups()
        assert arguments[::2] in ((), ("--json",)), f"no way to check curl {arguments}"
        options = "--silent", "--fail", "--fail-early", "--noproxy", "*", *arguments
        url = f"127.0.0.1:{by_port[port].port}{path}"
        return subprocess.run(["curl", "-q", *options, url]).returncode

    def sleep(_):
        for server in by_folder.values():
            server.wait_for(pending=0)

    return {"torchcb": command, "curl": curl, "sleep": sleep}


def check_only(name):
    """For the scripts that start this suite: each must be executable, and valid bash."""

    def check(*arguments):
        assert os.access(ROOT / name, os.X_OK)
        for argument in arguments:
            assert not argument.startswith("tests/") or (ROOT / argument).exists()
        return subprocess.run(["bash", "-n", ROOT / name]).returncode

    return check


PROGRAMS = {
    "torchcb": lambda *arguments: cli.main(arguments),
    "scripts/train": lambda *rest: check_only("scripts/train")() or cli.main(["train", *rest]),
    "python": python,
    "pip": pip,
    "tensorboard": tensorboard,
    **{name: check_only(name) for name in (".ci/run", "scripts/gpu", "scripts/test")},
}


# What stands in for the reader's files and machines


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty folder, short runs in batches that double, and no cluster, OpenML or peer."""
    monkeypatch.chdir(tmp_path)
    start = RoundStream.__init__

    def start_short(stream, *arguments, **options):
        start(stream, *arguments, **options)
        stream.rounds = min(stream.rounds, ROUNDS)

    monkeypatch.setattr(RoundStream, "__init__", start_short)
    monkeypatch.setattr("torchcb.training.stream.GROWTH", 1)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(
        "torchcb.sweeps.driver.connected", lambda *_: nullcontext(Processes(1, "cpu"))
    )
    monkeypatch.setattr("sklearn.datasets.fetch_openml", openml)
    for peer in [peer for peer in PEERS if not find_spec(peer.partition(".")[0])]:
        monkeypatch.setitem(sys.modules, peer, mock.MagicMock())
    before = set(sys.modules)
    yield
    own = (str(tmp_path), str(ROOT / "experiments"), str(ROOT / "scripts"))
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", None)).startswith(own):
            del sys.modules[name]


def labelled(label="label", rows=ROUNDS):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    columns = {"width": x[:, 0], "height": x[:, 1], "weight": x[:, 2]}
    return pd.DataFrame(columns | {label: np.array(["cat", "dog", "emu"])[x.argmax(1)]})


def offers():
    """Each action's reward, in the columns a, b and c."""
    table = labelled()
    return table.join(pd.get_dummies(table.pop("label"), dtype=int).set_axis(list("abc"), axis=1))


def openml(**_):
    table = labelled()
    target = table.pop("label").to_numpy()
    names = {"feature_names": list(table), "target_names": ["label"], "categories": {}}
    return SimpleNamespace(data=table.to_numpy(), target=target, **names)


def logged(actions=("coupon", "gift", "nothing"), **names):
    """What a uniform policy offered some visitors, and what it earned. `names` renames columns."""
    draw = np.random.default_rng(0)
    columns = {
        "age": draw.integers(18, 70, ROUNDS),
        "device": draw.choice(["laptop", "phone"], ROUNDS),
        "action": draw.choice(actions, ROUNDS),
        "reward": draw.integers(0, 2, ROUNDS),
        "propensity": 1 / len(actions),
    }
    return pd.DataFrame(columns).rename(columns=names)


def visits():
    """A log with a city in place of the device."""
    return logged(device="city").replace({"laptop": "Lima", "phone": "Oslo"})


def visits_with_a_target():
    log = visits()
    for action, chance in zip(sorted(set(log["action"])), (0.5, 0.3, 0.2), strict=True):
        log[f"target_{action}"], log[f"model_{action}"] = chance, 0.5
    return log


def trained():
    env = torchcb.envs.Table(visits()[["age", "city"]], visits()["action"])
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(env.spec))
    torchcb.train(agent, env, out="runs/a")


#: The files that pages name and do not make. Each maker gives a table, or writes what is needed.
FILES = {
    **dict.fromkeys(["letter.csv", "letter.csv.gz"], labelled),
    **dict.fromkeys(["pendigits.csv", "satimage.csv", "segment.csv"], labelled),
    "pets.csv": lambda: labelled("species"),
    "offers.parquet": offers,
    "log.csv": visits_with_a_target,
    "past.csv": lambda: logged(action="offer", reward="bought"),
    "clicks.csv": lambda: logged(action="item", reward="click", propensity="p"),
    "discounts.csv": lambda: logged([0, 10, 20]).assign(choice=10, when=range(ROUNDS)),
    "runs/a/checkpoint.pt": trained,
    "scripts/api_reference.py": lambda: Path("docs").mkdir(),
}


def supply_files(text):
    for name in (name for name in FILES if name in text):
        table = FILES[name]()
        if name.endswith(".parquet"):
            with duckdb.connect() as database:
                database.from_df(table).write_parquet(name)
        elif table is not None:
            table.to_csv(name, index=False)
