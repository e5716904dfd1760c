import json
import os
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock

import torchcb
from torchcb import LinUCB, SquareCB
from torchcb.envs import Environment, Linear, Rounds, Table
from torchcb.oracles import Ridge
from torchcb.training import SweepError, SweepResults

RIDGE = partial(SquareCB, oracle=Ridge)
LINEAR = {"linear": partial(Linear, features=3, actions=3)}
OWN = """
import torch, torchcb

BEST = 0

def scores(count):
    return torch.eye(3)[[BEST] * count]

class Fixed(torchcb.Oracle):
    def forward(self, context):
        return scores(len(context))

    def update(self, context, action, reward):
        pass
"""


def stored(results):
    return {path.name: path.stat().st_mtime_ns for path in results.out.glob("runs/*")}


def rows(count=80):
    x = np.random.default_rng(0).normal(size=(count, 3))
    return x, x.argmax(1)


class Watcher(torchcb.Agent):
    """Plays one action, so its regret tells which rows came."""

    def __init__(self, spec, pause=0.0):
        super().__init__(spec)
        time.sleep(pause)

    def policy(self, context):
        assert torch.get_num_threads() == 1
        return torch.eye(3)[[0] * len(context)]

    def update(self, decision, reward):
        return False


@pytest.mark.parametrize("workers", [1, 2])
def test_a_seed_gives_what_it_gives_alone(sweep, tmp_path, workers):
    table = Table(*rows(), seed=99)
    table.draw(0, 5)
    results = sweep({"r": RIDGE}, LINEAR | {"t": table}, [3, 7], rounds=70, workers=workers)
    for label, env in (("linear", Linear(3, 3, seed=7)), ("t", Table(*rows(), seed=7))):
        agent = SquareCB(Ridge(env.spec), seed=7)
        alone = torchcb.train(agent, env, 70, tmp_path / label, device="cpu")
        exact = np.loadtxt(alone.out / "curves.csv", delimiter=",", skiprows=1, usecols=range(5))
        curves = results[label, "r"]
        ours = [getattr(curves, name)[1] for name in ("regret", "reward", "oracle_loss", "updates")]
        np.testing.assert_array_equal(np.stack([curves.rounds, *ours], 1), exact)
        assert not np.array_equal(*curves.regret)


def test_agents_get_the_same_shuffles_and_seeds_get_different_ones(sweep):
    agents = {"a": Watcher, "b": partial(Watcher, pause=0.001)}
    results = sweep(agents, {"t": partial(Table, *rows())})
    np.testing.assert_array_equal(results["t", "a"].regret, results["t", "b"].regret)
    assert not np.array_equal(*results["t", "a"].regret)
    assert np.isnan(results.final("oracle_loss")).all()


def test_a_maker_of_a_table_is_shuffled_even_if_it_takes_no_seed(sweep):
    results = sweep({"a": Watcher}, {"made": lambda: Table(*rows()), "given": Table(*rows())})
    np.testing.assert_array_equal(results["made", "a"].regret, results["given", "a"].regret)


def test_rounds_and_batch_sizes_go_by_label_and_a_short_table_ends_early(sweep):
    problems = LINEAR | {"t": Table(*rows(20))}
    options = {"rounds": {"linear": 40, "t": 500}, "batch_size": {"big": 10}}
    results = sweep({"big": RIDGE, "small": RIDGE}, problems, 1, **options)
    assert results.final("updates")[..., 0].tolist() == [[4, 40], [2, 20]]


def test_long_curves_are_thinned_and_keep_their_end(sweep):
    rounds = sweep({"a": Watcher}, seeds=1, rounds=1001, batch_size=1)["linear", "a"].rounds
    assert len(rounds) < 300
    assert rounds[-1] == 1001


def test_only_what_is_missing_is_played_again(sweep):
    before = stored(first := sweep({"a": RIDGE}))
    (first.out / "runs" / (torn := min(before))).write_bytes(b"PK\3\4 torn")
    spelled_out = partial(SquareCB, oracle=partial(Ridge, vaw=False), floor=0.0)
    after = stored(second := sweep({"renamed": spelled_out}, seeds=3))
    assert len(after) == 3
    assert [name for name in before if after[name] != before[name]] == [torn]
    np.testing.assert_array_equal(second.final()[..., :2], first.final())


@pytest.mark.parametrize(
    "change",
    [
        {"agents": {"a": partial(SquareCB, oracle=partial(Ridge, penalty=50))}},
        {"agents": {"a": partial(RIDGE, floor=0.3)}},
        {"problems": {"linear": partial(Linear, features=3, actions=3, noise=3)}},
        {"rounds": 40},
        {"batch_size": 15},
        {"delay": {"linear": 10}},
    ],
)
def test_a_changed_setting_never_returns_the_old_result(sweep, change):
    old = sweep({"a": RIDGE}, seeds=1)
    new = sweep(**{"agents": {"a": RIDGE}} | change, seeds=1)
    assert len(stored(new)) == 2
    assert new.final() != old.final()


def test_changed_data_or_a_new_version_is_played_again(sweep, tmp_path, monkeypatch):
    path = tmp_path / "table.csv"
    for count, cell in enumerate("23", 1):
        path.write_text("x,label\n" + "0,a\n1,b\n" * 10 + f"{cell},a\n")
        assert len(stored(sweep({"a": RIDGE}, {"t": path}, 1))) == count
    monkeypatch.setattr("torchcb.__version__", "99")
    assert len(stored(sweep({"a": RIDGE}, {"t": path}, 1))) == 3


def test_editing_what_an_oracle_uses_plays_it_again(sweep, load):
    results = [
        sweep({"own": partial(SquareCB, oracle=load(source).Fixed)}, seeds=1)
        for source in (OWN, OWN, OWN.replace("BEST = 0", "BEST = 1"))
    ]
    assert len(stored(results[2])) == 2
    assert results[0].final() == results[1].final() != results[2].final()


def test_runs_share_no_object_and_no_global_draws(sweep, tmp_path):
    class Noisy(Environment):
        spec = Linear(3, 3).spec

        def draw(self, start, stop):
            x, rewards = torch.rand(2, stop - start, 3)
            return Rounds(torchcb.Context(x), rewards)

    shared = Ridge(Noisy.spec)
    agents = {
        "shared": partial(SquareCB, oracle=shared),
        "fresh": RIDGE,
        "numpy": lambda spec: LinUCB(spec, floor=np.random.rand() / 3),
    }
    problems = LINEAR | {"noisy": Noisy}
    one, two = (sweep(agents, problems, out=tmp_path / str(n), workers=n) for n in (1, 2))
    np.testing.assert_array_equal(one["linear", "shared"].regret, one["linear", "fresh"].regret)
    np.testing.assert_array_equal(one.final(), two.final())


def test_failures_are_listed_stop_nothing_and_are_tried_again(sweep, tmp_path):
    def fragile(spec, seed):
        if not (tmp_path / "mended").exists():
            if seed == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            1 / (seed - 1)
        return LinUCB(spec)

    agents = {"fragile": fragile, "sound": RIDGE}
    with pytest.raises(SweepError, match=r"(?s)2 of 6 .*signal 9 .*seeds 0.*ZeroDiv") as caught:
        sweep(agents, seeds=3, workers=1)
    results = caught.value.results
    assert np.isnan(results.final()[0]).tolist() == [[True, True, False], [False] * 3]
    assert "1 / (seed - 1)" in SweepResults(results.out).unfinished["linear", "fragile", 1]
    before = stored(results)
    (tmp_path / "mended").touch()
    assert not sweep(agents, seeds=3).unfinished
    assert before.items() < stored(results).items()


def test_killing_the_driver_loses_no_finished_run_and_leaves_no_worker(gate):
    with gate.driver("--workers", "2"):
        pass
    assert len(SweepResults(gate.out).unfinished) == 2
    with FileLock(gate.out / ".lock", timeout=60):  # forked workers hold it until they end
        gate.open()
    assert not gate.sweep(gate.out).unfinished
    assert [seed for seed, _ in gate.starts()] == [0, 1, 2, 2, 3, 3]


def test_workers_that_cannot_be_forked_give_the_same_results(sweep, load, tmp_path, monkeypatch):
    agents, problems = {"own": partial(SquareCB, oracle=load(OWN).Fixed)}, {"t": Table(*rows())}
    forked = sweep(agents, problems)
    monkeypatch.setattr("torchcb.sweeps.processes.FORKS", False)
    fresh = sweep(agents, problems, out=tmp_path / "fresh", workers=1)
    np.testing.assert_array_equal(fresh.final(), forked.final())


@pytest.mark.cuda
def test_runs_go_to_the_gpu_and_are_kept_apart_from_the_cpus(sweep):
    class OnGpu(LinUCB):
        def update(self, decision, reward):
            assert reward.is_cuda
            return super().update(decision, reward)

    sweep({"ridge": RIDGE}, workers=1)
    results = sweep({"ridge": RIDGE, "checked": OnGpu}, device="auto")
    assert len(stored(results)) == 6


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"agents": {}}, "agents: expected a dict"),
        ({"agents": [RIDGE]}, "agents: expected a dict"),
        ({"agents": {"a\nb": RIDGE}}, "one line of text"),
        ({"agents": {"a": LinUCB(Linear().spec)}}, "got an instance of LinUCB"),
        ({"agents": {"a": partial(LinUCB, flor=0)}}, "unexpected keyword argument 'flor'"),
        ({"problems": {"p": Linear()}}, "got an instance of Linear"),
        ({"problems": {"p": lambda: 3}}, "make an Environment"),
        ({"problems": {"p": lambda: Linear()}}, "the same rounds for every seed"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "none twice"),
        ({"seeds": 10**12}, "at most 1,000,000 runs"),
        ({"rounds": {"typo": 5}}, r"rounds: expected keys among \['linear'\]"),
        ({"batch_size": 0}, "batch_size"),
        ({"workers": 0}, "workers"),
        ({"device": "cuda:1"}, "device"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(sweep, tmp_path, bad, message):
    with pytest.raises(ValueError, match=message):
        sweep(**{"agents": {"a": RIDGE}} | bad)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_or_of_a_newer_format_is_refused(sweep):
    out = sweep({"a": RIDGE}, seeds=1).out
    with FileLock(out / ".lock"), pytest.raises(ValueError, match="another process"):
        sweep({"a": RIDGE})
    (out / "sweep.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="newer torchcb"):
        sweep({"a": RIDGE})


def test_a_sweep_continues_after_its_report_but_not_in_a_runs_folder(tmp_path):
    options = {"rounds": 20, "workers": 1, "device": "cpu", "progress": False}
    torchcb.sweep({"a": RIDGE}, {"p": Linear}, 2, tmp_path / "sweep", **options)
    torchcb.report(tmp_path / "sweep")
    more = torchcb.sweep({"a": RIDGE}, {"p": Linear}, 3, tmp_path / "sweep", **options)
    assert more["p", "a"].seeds.tolist() == [0, 1, 2]
    torchcb.train(LinUCB(Linear().spec), Linear(), 5, tmp_path / "run")
    with pytest.raises(ValueError, match="holds a single run"):
        torchcb.sweep({"a": RIDGE}, {"p": Linear}, 2, tmp_path / "run", **options)
