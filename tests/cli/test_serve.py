"""torchcb serve, as a process on loopback."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import count

import psutil
import pytest

import torchcb
from torchcb import Bandit, Ledger, Log, SquareCB, cli
from torchcb.oracles import Ridge

REQUEST = {"context": {"user": "u7"}, "actions": ["app", "video"]}


def logged(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_it_decides_learns_with_no_traffic_and_continues(serve, tmp_path, events):
    server = serve(tmp_path, "--window", 1)
    _, answer = server.call("/decide", REQUEST)
    assert (answer["action"] in REQUEST["actions"], answer["propensity"]) == (True, 0.5)
    assert server.call("/reward", {"id": answer["id"], "reward": 3})[1]["counted"]
    server.wait_for(learned=1, pending=0)
    assert not server.call("/reward", {"id": answer["id"], "reward": 3})[1]["counted"]
    metrics = server.call("/metrics")[1].splitlines()
    assert {
        "torchcb_decisions_total 1.0",
        "torchcb_rewards_late_total 1.0",
        'torchcb_responses_total{code="200",route="/reward"} 2.0',
        'torchcb_request_seconds_count{route="/decide"} 1.0',
    } <= set(metrics)
    assert server.stop() == 0
    assert torchcb.load(tmp_path / "checkpoint.pt").learned == 1
    points = events(tmp_path)
    assert points["reward/recent"] == [(1, 3)]
    assert points[f"share/{answer['action']}"] == [(1, 1)]
    assert points["serving/latency_ms_p99"][0][1] > 0

    server = serve(tmp_path)
    server.call("/decide", [REQUEST] * 2)
    server.wait_for(learned=3)  # so it has kept the window
    assert logged(tmp_path)[0]["name"] == answer["action"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stop_under_load_loses_nothing_that_was_answered(serve, tmp_path, number):
    answers, paid, ids = {}, set(), count()

    def client(server):
        try:
            for _ in range(5000):
                id = str(next(ids))
                answers[id] = server.call("/decide", REQUEST | {"id": id})[1]
                if server.call("/reward", {"id": id, "reward": 1})[1]["counted"]:
                    paid.add(id)
        except (OSError, HTTPException):
            return

    Ledger(Bandit(), 0.3, tmp_path, checkpoint_every=0.1).close()
    for _ in range(3 if number == signal.SIGKILL else 1):
        server, before = serve(tmp_path), len(answers)
        for id in list(answers)[-3:]:
            assert server.call("/decide", REQUEST | {"id": id})[1] == answers[id]
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, server) for _ in range(8)]
            time.sleep(0.45)
            while len(answers) < before + 20 and not all(each.done() for each in clients):
                time.sleep(0.05)
            assert server.stop(number) == (0 if number == signal.SIGTERM else -number)
        assert [each.result() for each in clients] == [None] * 8
    with Ledger.load(tmp_path) as ledger:
        ledger.advance(ledger.clock + 1)
    lines = {line["id"]: line for line in logged(tmp_path)}
    assert ledger.agent.learned == len(lines) == len(logged(tmp_path))
    for id, answer in answers.items():
        assert [*answer.values()] == [id, lines[id]["name"], lines[id]["propensity"]]
    assert paid
    assert {lines[id]["reward"] for id in paid} == {1}
    if number == signal.SIGTERM:  # it answered all that it took
        assert lines.keys() == answers.keys()


def test_a_full_disk_refuses_new_decisions_and_loses_no_old_one(serve, tmp_path):
    resource = pytest.importorskip("resource")
    server = serve(tmp_path)
    _, answer = server.call("/decide", REQUEST)
    process = psutil.Process(server.pid)
    if not hasattr(process, "rlimit"):
        pytest.skip("needs prlimit")
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    assert [server.call("/decide", REQUEST)[0] for _ in range(2)] == [503, 503]
    server.wait_for(detail=server.call("/decide", REQUEST)[1]["detail"])
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    assert server.call("/reward", {"id": answer["id"], "reward": 1})[1]["counted"]
    server.wait_for(status="ok", decisions=1, pending=1)


def test_a_trained_agent_goes_live_once_and_replaces_another_only_when_told(serve, tmp_path):
    log = Log({"age": [20, 30, 40, 70]}, ["a", "b"] * 2, [0, 1, 1, 0])
    torchcb.warm_start(agent := SquareCB(Ridge(log.spec)), log)
    torchcb.save(agent, first := tmp_path / "first.pt")
    torchcb.save(Bandit(), second := tmp_path / "second.pt")
    server = serve(live := tmp_path / "live", "--agent", first, "--window", 0.05)
    assert server.call("/decide", {"context": {"age": 3}})[1]["action"] in ("a", "b")
    server.wait_for(learned=5)
    server.stop(signal.SIGKILL)

    server = serve(live, "--agent", first, "--window", 600)
    server.call("/decide", {"context": {"age": 3}})
    server.wait_for(learned=5, pending=1)
    server.stop()
    assert serve(live, "--agent", second).stop() == 1
    for _ in range(2):
        server = serve(live, "--agent", second, "--replace", "--window", 0.05)
        server.wait_for(learned=1, pending=0)
        server.stop()
    for _ in range(2):  # going back must be safe to repeat too
        server = serve(live, "--agent", live / "retired-1.pt", "--replace")
        server.wait_for(learned=5)
        server.stop()
    assert [torchcb.load(path).learned for path in sorted(live.glob("retired*"))] == [5, 1]


def test_two_replicas_learn_from_each_others_logs_once(serve, tmp_path):
    def start(own, other):
        return serve(tmp_path / own, "--window", 1, "--follow", tmp_path / other / "log.jsonl")

    a, b = start("a", "b"), start("b", "a")
    answers = a.call("/decide", [REQUEST] * 200)[1]
    a.call("/reward", [{"id": x["id"], "reward": int(x["action"] == "video")} for x in answers])
    b.call("/decide", {"actions": ["other"]})
    a.wait_for(learned=201, followed=1)
    b.wait_for(learned=201, followed=200)
    b.stop(signal.SIGKILL)
    a.call("/decide", {"actions": ["other"]})
    b = start("b", "a")
    b.wait_for(learned=202, followed=201)
    assert [len(logged(tmp_path / name)) for name in "ab"] == [201, 1]
    played = [answer["action"] for answer in b.call("/decide", [REQUEST] * 100)[1]]
    assert played.count("video") > 70


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--host", ""], "", "needs a token"),
        (["--host", "example.invalid"], "", "needs a token"),
        (["--host", "::"], "short", "at least 16"),
        (["--replace"], "", "expected --agent"),
    ],
)
def test_it_is_refused_before_any_socket_or_file(
    tmp_path, monkeypatch, capsys, arguments, token, message
):
    monkeypatch.setenv("TORCHCB_TOKEN", token)
    monkeypatch.setattr("torchcb.serving.server.running.bind", None)
    assert cli.main(["serve", str(tmp_path / "live"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "live").exists()


def test_a_port_in_use_and_an_agent_for_tensors_are_named(tmp_path, capsys):
    torchcb.save(SquareCB(Ridge(torchcb.Spec(2, 3))), file := tmp_path / "agent.pt")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, message in ((taken.getsockname()[1], "cannot listen"), (0, "only tensors")):
            arguments = [tmp_path / "live", "--agent", file, "--port", port]
            assert cli.main(["serve", *map(str, arguments)]) == 1
            assert message in capsys.readouterr().err
    assert not (tmp_path / "live").exists()


def test_the_server_and_its_dashboard_import_no_lightning():
    script = (
        "import sys, torchcb.cli.serve, torchcb.monitoring.live, torchcb.serving.server.app\n"
        "print([name for name in ('lightning', 'duckdb') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
