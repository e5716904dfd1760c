import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import torchcb
from torchcb.training import SweepError, SweepResults

# Ray leaves its log files and its processes' handles for the collector to close.
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
#: A dead node is noticed within a second. A busy one still has ten seconds for each answer.
ALERT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 100}
#: The processes that a node may start. With the settings below, these stay on 127.0.0.1.
ALLOWED = ("gcs_server", "raylet", "log_monitor", "reaper")


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes of one core each, which contact no address but 127.0.0.1.

    If Ray loses a name that is read or patched here, this fails before a node starts.
    """
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        for name, value in {
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any system, this keeps Ray from finding its address by a route to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }.items():
            monkeypatch.setenv(name, value)
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        services = ray._private.services
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        start = services.start_ray_process

        def start_if_allowed(command, process_type, *args, **options):
            assert process_type in ALLOWED
            return start(command, process_type, *args, **options)

        def refuse(*_, **__):
            pytest.fail("Ray was about to contact an address outside this machine")

        monkeypatch.setattr(services, "start_ray_process", start_if_allowed)
        monkeypatch.setattr(services, "node_ip_address_from_perspective", refuse)
        monkeypatch.setattr("ray._private.accelerators.tpu._get_tpu_metadata", refuse)
        # Even with the dashboard and usage statistics off, the dashboard's process would start
        # and ask the clouds' metadata servers where it is. So would a node that finds a TPU.
        monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "resources": {"TPU": 0}}
        nodes = Cluster(shutdown_at_exit=False, enable_token_auth=False)
        try:
            nodes.add_node(**node, include_dashboard=False, no_monitor=True, _system_config=ALERT)
            nodes.add_node(**node, num_gpus=0)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_a_cluster_gives_the_local_results_though_its_driver_and_a_node_are_killed(
    cluster, gate, monkeypatch
):
    import ray

    with gate.driver("--ray", cluster.address):
        pass
    assert SweepResults(gate.out)["Linear", "gated.Gated"].seeds.tolist() == [0, 1]

    def kill_a_busy_node():
        try:
            gate.until(lambda: len(gate.starts()) == 6)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        finally:
            gate.open()

    # These workers cannot import the agent's module.
    ray.init(cluster.address)
    with ThreadPoolExecutor() as background:
        killed = background.submit(kill_a_busy_node)
        remote = gate.sweep(gate.out, ray=cluster.address)
        killed.result()
    seeds = [seed for seed, _ in gate.starts()]
    assert (seeds.count(0), seeds.count(1), len(seeds)) == (1, 1, 7)
    local = gate.sweep(gate.folder / "local")
    for measure in ("regret", "reward", "oracle_loss", "updates"):
        here, there = (getattr(results["linear", "own"], measure) for results in (local, remote))
        np.testing.assert_array_equal(there, here)

    # A table travels too, and a failure comes back without stopping the other runs.
    agents = {"bad": partial(torchcb.LinUCB, floor=2), "good": torchcb.LinUCB}
    play = partial(torchcb.sweep, problems={"digits": torchcb.envs.Table.digits()}, seeds=2)
    with pytest.raises(SweepError, match="bad on digits: ValueError: floor") as caught:
        play(agents, out=gate.out, rounds=60, ray=cluster.address, workers=1)
    local = play({"good": torchcb.LinUCB}, out=gate.folder / "local", rounds=60, device="cpu")
    np.testing.assert_array_equal(caught.value.results.final()[:, 1:], local.final())

    monkeypatch.setattr("torchcb.__version__", "99")
    with pytest.raises(SweepError, match=r"good on digits: its node has torchcb .* has 99"):
        play({"good": torchcb.LinUCB}, out=gate.out, rounds=60, ray=cluster.address)


class StandIn:
    """Stands in for the module ray. Every other wait times out, as Ray's does in the end."""

    exceptions = SimpleNamespace(RayError=ArithmeticError)

    def __init__(self):
        self.waits = []

    def is_initialized(self):
        return False

    def init(self, address, **_):
        if address != "running":
            raise ConnectionError("no answer")
        return nullcontext()

    def cluster_resources(self):
        return {"CPU": 1.0}

    def put(self, value):
        return value

    def remote(self, **_):
        return lambda function: SimpleNamespace(remote=partial(partial, function))

    def wait(self, tasks):
        self.waits.append(len(tasks))
        return tasks[: len(self.waits) % 2], None

    def get(self, task):
        return task()


def test_few_runs_are_queued_and_a_wait_may_time_out(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := StandIn())
    monkeypatch.setattr("torchcb.sweeps.cluster.QUEUED", 2)
    assert not sweep({"a": torchcb.Uniform}, seeds=6, ray="running", batch_size=30).unfinished
    assert max(ray.waits) == 3


def test_a_cluster_that_cannot_be_joined_is_named(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", StandIn())
    with pytest.raises(ValueError, match=r"could not join a cluster at absent.*no answer"):
        sweep({"a": torchcb.Uniform}, ray="absent")


def test_the_environment_cannot_have_ray_start_a_cluster(sweep, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="a running cluster's address, or auto, got 'local'"):
        sweep({"a": torchcb.Uniform}, ray="auto")


def test_a_cluster_refuses_cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="a cluster plays on CPUs"):
        torchcb.sweep({"a": torchcb.LinUCB}, {"p": torchcb.envs.Linear}, device="cuda", ray="auto")


@pytest.mark.parametrize(
    ("address", "message"), [("auto", r"torchcb\[ray\]"), ("local", "a running cluster")]
)
def test_ray_must_be_installed_and_is_never_started(gate, monkeypatch, address, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=message):
        gate.sweep(gate.out, ray=address)
    assert not gate.out.exists()
