"""Lightning's own callbacks and options act during a run, or are refused at its start."""

from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

import torchcb
from torchcb import SquareCB
from torchcb.core import seeded
from torchcb.envs import Linear
from torchcb.oracles import MLP, Neural, Ridge
from torchcb.training import BanditModule, Monitor, default_callbacks

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")
ENV = Linear(4, 3)


def fit(folder, *more, oracle=None, rounds=200, plugins=(), path=None, **options):
    module = BanditModule(SquareCB(oracle or Ridge(ENV.spec)), ENV, rounds, batch_size=10)
    Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=[*default_callbacks(), *more],
        plugins=[LightningEnvironment(), *plugins],
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"logger": False} | options,
    ).fit(module, ckpt_path=path, weights_only=True)
    return module


def test_early_stopping_ends_a_run_once_the_regret_stops_falling(tmp_path):
    stopping = partial(EarlyStopping, "regret/recent", patience=3)
    module = fit(tmp_path, stopping(), rounds=5000)
    assert 200 <= module.stream.position < 2500
    assert module.trainer.callback_metrics["regret/cumulative"] <= module.totals.regret
    agent, options = SquareCB(Ridge(ENV.spec)), {"batch_size": 10, "device": "cpu"}
    result = torchcb.train(agent, ENV, 5000, tmp_path / "run", callbacks=[stopping()], **options)
    assert result.rounds == module.stream.position


@pytest.mark.parametrize(("options", "first"), [({}, 30), ({"every_n_train_steps": 2}, 20)])
def test_the_best_checkpoint_is_from_the_middle_of_the_run_and_resumes(options, first, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="regret/cumulative", **options)  # least at first
    whole = fit(tmp_path, saver)
    assert torch.load(saver.best_model_path)["stream"]["position"] == first
    resumed = fit(tmp_path, path=saver.best_model_path)
    assert resumed.totals.regret == whole.totals.regret
    one, other = (each.trainer.callback_metrics["regret/recent"] for each in (whole, resumed))
    assert one == other


class Lucky(Monitor):
    """A loss that falls from 1 to 0.4 over 600 rounds, but is 0 for two batches."""

    def measure(self, step, module):
        now = module.stream.position
        return {"loss": 0 if now in (10, 150) else 10 - now / 100}

    def report(self, recent, total, module):
        return {"lucky/recent": recent["loss"]}


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 1}])
def test_a_lucky_batch_is_not_the_best_and_stops_no_run(options, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="lucky/recent", **options)
    module = fit(tmp_path, Lucky(), saver, EarlyStopping("lucky/recent", patience=10), rounds=600)
    assert module.stream.position == 600
    assert torch.load(saver.best_model_path)["stream"]["position"] > 550
    ends = torch.arange(10, 601, 10, dtype=torch.float64)
    losses = (1 - ends / 1000) * (ends != 10) * (ends != 150)
    expected = losses @ (ends**3 - (ends - 10) ** 3) / 600**3
    torch.testing.assert_close(module.trainer.callback_metrics["lucky/recent"], expected)


def test_checkpoints_are_written_by_the_clock(tmp_path):
    fit(tmp_path, ModelCheckpoint(tmp_path, train_time_interval=timedelta(0), save_top_k=-1))
    assert len(list(tmp_path.glob("*.ckpt"))) == 20


def test_the_rate_monitor_shows_each_group_as_it_is_scheduled(tmp_path, events):
    halving = partial(torch.optim.lr_scheduler.StepLR, step_size=10, gamma=0.5)
    oracle = MLP(ENV.spec, (4,), lr=0.008, scheduler=halving, groups={"layers.0": {"lr": 0.004}})
    options = {"batch_size": 10, "device": "cpu", "callbacks": [LearningRateMonitor("step")]}
    torchcb.train(SquareCB(oracle), ENV, 30, tmp_path, **options)
    rates = {tag: [v for _, v in points] for tag, points in events(tmp_path).items()}
    assert rates["lr-AgentOptimizer/default"] == pytest.approx([0.008, 0.004, 0.002])
    assert rates["lr-AgentOptimizer/layers.0"] == pytest.approx([0.004, 0.002, 0.001])


@pytest.mark.parametrize("again", [[], [LearningRateMonitor("step")]])
def test_a_checkpoint_from_beside_the_rate_monitor_resumes(again, tmp_path):
    def run(*more, **options):
        oracle = MLP(ENV.spec, (4,), head=True)
        return fit(tmp_path, *more, oracle=oracle, rounds=40, logger=CSVLogger(tmp_path), **options)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = run(saver, LearningRateMonitor("step"))
    resumed = run(*again, path=tmp_path / "step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_float16_acts_in_it_and_trains_in_float32(tmp_path):
    with seeded(0):
        module, seen = nn.Linear(4, 3), set()
    module.register_forward_hook(lambda layer, _, output: seen.add((layer.training, output.dtype)))
    half = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert fit(tmp_path, oracle=Neural(module), plugins=[half], rounds=50).agent.learned == 50
    assert seen == {(False, torch.float16), (True, torch.float32)}


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ([], {"gradient_clip_val": 1}, "give the oracle a clip_norm"),
        ([], {"accumulate_grad_batches": 2}, "give the oracle a minibatch"),
        ([callbacks.StochasticWeightAveraging(0.1)], {}, "give the oracle averaging"),
        ([callbacks.GradientAccumulationScheduler({0: 2})], {}, "a minibatch"),
        ([ModelCheckpoint(every_n_epochs=2)], {}, "a run is one epoch"),
        ([LearningRateMonitor()], {}, "needs an agent with an optimizer"),
        ([EarlyStopping("val_loss")], {}, "one of .*reward/recent.* got 'val_loss'"),
        ([ModelCheckpoint(monitor="loss", every_n_train_steps=5)], {}, "got 'loss'"),
    ],
)
def test_what_cannot_work_is_refused(more, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, *more, **options)
