"""What a run does when the disk, its files or its oracle fail."""

import errno
import resource
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import torchcb
from torchcb import SquareCB, train
from torchcb.envs import Linear
from torchcb.oracles import MLP, Ridge
from torchcb.training import Regret

ENV = Linear(4, 3)


def run(out, oracle=None, rounds=60, **options):
    agent = SquareCB(oracle or Ridge(ENV.spec))
    return train(agent, ENV, rounds, out, **{"batch_size": 10, "device": "cpu"} | options)


def assert_resumes_to_the_unbroken_result(out, oracle=lambda: None, **options):
    whole = run(out.with_name("whole"), oracle(), **options)
    resumed = run(out, oracle(), resume=True, **options)
    assert replace(resumed, out=whole.out, seconds=whole.seconds) == whole
    curves = [(result.out / "curves.csv").read_text().split() for result in (whole, resumed)]
    assert len({tuple(row.rpartition(",")[0] for row in rows) for rows in curves}) == 1


@contextmanager
def disk_that_holds(sizes):
    """A callback under which no file can grow past `sizes[round]` bytes, from that round on."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(trainer, module, *_):
        if (now := module.stream.position) in sizes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (sizes[now] or before[0], before[1]))

    try:
        yield LambdaCallback(on_train_batch_end=limit)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("ignore:the dashboard will lack")
@pytest.mark.parametrize(("size", "name"), [(9000, "checkpoint.pt"), (250, "curves.csv")])
def test_a_full_disk_names_the_file_and_leaves_the_last_checkpoint(size, name, tmp_path):
    with pytest.raises(OSError, match=name) as caught, disk_that_holds({30: size}) as full:
        run(tmp_path / "out", callbacks=[full], checkpoint_every=0)
    assert caught.value.errno == errno.EFBIG
    assert caught.value.__notes__[0].endswith("out/checkpoint.pt holds the run after round 20.")
    assert torchcb.load(tmp_path / "out/checkpoint.pt").learned == 20
    assert_resumes_to_the_unbroken_result(tmp_path / "out")


def test_a_dashboard_that_cannot_be_written_warns_once_and_picks_up_again(tmp_path, events):
    def torn(trainer, module, *_):  # the limit falls inside the next record
        (path,) = tmp_path.glob("events.*")
        sizes[20] = path.stat().st_size + 9

    sizes = {40: None}
    with pytest.warns(UserWarning, match="lack some") as caught, disk_that_holds(sizes) as full:
        result = run(tmp_path, callbacks=[LambdaCallback(on_train_batch_end=torn), full])
    assert (result.rounds, len(caught)) == (60, 1)
    assert [round for round, _ in events(tmp_path)["regret/recent"]] == [10, 20, 50, 60]


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_refused_and_the_one_before_resumes(damage, tmp_path):
    run(out := tmp_path / "out", checkpoint_every=0)
    data = bytearray((path := out / "checkpoint.pt").read_bytes())
    regret = torch.load(path, weights_only=True)["run"]["totals"]["regret"]
    data[data.index(regret.numpy().tobytes())] ^= 1
    path.write_bytes(data if damage == "flipped" else path.read_bytes()[:-30])
    files = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(
        ValueError, match=r"checkpoint\.pt is damaged.* rename previous\.checkpoint"
    ):
        run(out, resume=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == files
    assert torchcb.load((out / "previous.checkpoint").replace(path)).learned == 50
    assert_resumes_to_the_unbroken_result(out)


class Fragile(torchcb.Oracle):
    """Mean rewards, until the update of round 25 gives it a fault."""

    def __init__(self, fault=None):
        super().__init__()
        self._fault = fault
        self.register_buffer("sums", torch.zeros(3))
        self.register_buffer("broken", torch.tensor(False))

    def forward(self, context):
        means = self.sums.expand(len(context), 3)
        return self._fault(means) if self.broken else means

    def update(self, context, action, reward):
        self.sums.index_add_(0, action, reward)
        self.broken |= bool(self._fault and 25 in context.round)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda means: 1 / 0, ZeroDivisionError, "division"),
        (lambda means: means * torch.nan, ValueError, "Fragile's predictions.*nan"),
        (lambda means: means[:, 0], ValueError, "Fragile's predictions.*shape"),
    ],
)
def test_an_oracle_that_breaks_leaves_the_state_from_before(fault, error, message, tmp_path):
    with pytest.raises(error, match=message):
        run(tmp_path / "out", Fragile(fault), checkpoint_every=0)
    agent = torchcb.load(tmp_path / "out/checkpoint.pt", Fragile(fault))
    assert (agent.learned, len(agent.act(torch.ones(2, 4)))) == (20, 2)
    assert_resumes_to_the_unbroken_result(tmp_path / "out", Fragile)


def test_an_oracle_that_breaks_in_the_last_batch_gives_no_result(tmp_path):
    with pytest.raises(ValueError, match="Fragile's predictions"):
        run(tmp_path, Fragile(lambda means: means * torch.nan), rounds=30)
    assert not (tmp_path / "result.json").exists()


def test_a_diverging_learning_rate_leaves_an_agent_that_acts(tmp_path):
    oracle = MLP(ENV.spec, hidden=(8,), optimizer="sgd", loss="square", lr=1e4)
    with pytest.raises(ValueError, match=r"\blr\b|MLP's predictions"):
        run(tmp_path, oracle, checkpoint_every=0)
    probs = torchcb.load(tmp_path / "checkpoint.pt").probs(torch.ones(1, 4))
    assert probs.sum() == pytest.approx(1)


def interrupt(means):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda _: next(iter(())), RuntimeError), (interrupt, KeyboardInterrupt)]
)
def test_exceptions_that_lightning_would_swallow_come_through(fault, error, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(error):
        run(tmp_path, Fragile(fault))
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 10**12, "batch_size": 10**11}, r"batch_size: 100,000,000,000 rounds .* GiB"),
        ({"rounds": 10**12, "delay": 10**11}, r"delay: 100,000,000,000 rounds .* GiB"),
        ({"rounds": 10**30}, "rounds: expected at most"),
        ({"callbacks": [Regret(), Regret(5)]}, "callbacks: .*more than one"),
        ({"callbacks": [ModelCheckpoint()]}, "callbacks: .*ModelCheckpoint"),
    ],
)
def test_what_cannot_be_played_is_refused_before_any_file_is_written(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_batch_size_above_the_rounds_is_no_large_request(tmp_path):
    assert run(tmp_path, batch_size=10**12).updates == 1


def test_a_run_in_a_slurm_job_is_one_process_and_resumes_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another program's")
    for name, value in {"NTASKS": "4", "PROCID": "3", "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert run("out").rounds == 60


def test_a_run_off_the_main_thread(tmp_path):
    results = []
    (thread := threading.Thread(target=lambda: results.append(run(tmp_path)))).start()
    thread.join()
    assert [result.rounds for result in results] == [60]
