from itertools import pairwise

import pytest
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from torchcb import SquareCB
from torchcb.envs import Linear
from torchcb.oracles import Ridge
from torchcb.training import BanditModule, RoundStream, default_callbacks

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def make(rounds=300):
    env = Linear(4, 3)
    return BanditModule(SquareCB(Ridge(env.spec)), env, rounds)


def trainer(folder, *callbacks, **options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    return Trainer(
        default_root_dir=folder,
        callbacks=[*default_callbacks(), *callbacks],
        plugins=[LightningEnvironment()],
        **defaults | options,
    )


def test_batches_grow_to_a_cap_and_end_at_boundaries():
    stream = RoundStream(Linear(2, 2), 2_000_000, boundary=lambda t: 777 if t < 777 else None)
    ends = [0]
    while ends[-1] < stream.rounds:
        ends.append(stream.batch_end(ends[-1]))
    assert all(0 < stop - start <= max(1, start / 50) for start, stop in pairwise(ends))
    assert max(stop - start for start, stop in pairwise(ends)) == 16_384
    assert 777 in ends
    assert len(stream) == len(ends) - 1 < 700


def test_your_own_trainer_logs_checkpoints_and_resumes(tmp_path, events):
    loggers = [TensorBoardLogger(tmp_path, default_hp_metric=False), CSVLogger(tmp_path, "csv")]
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=120, save_top_k=-1)
    trainer(tmp_path, saver, logger=loggers).fit(whole := make())
    points = events(tmp_path / "lightning_logs/version_0")
    assert points["regret/cumulative"][-1] == (300, pytest.approx(whole.totals.regret))
    assert "exploration/actions" in points
    assert "regret/cumulative" in (tmp_path / "csv/version_0/metrics.csv").read_text()

    trainer(tmp_path).fit(
        resumed := make(), ckpt_path=tmp_path / "step=120.ckpt", weights_only=True
    )
    assert (resumed.agent.learned, resumed.totals.regret) == (300, whole.totals.regret)


@pytest.mark.parametrize("options", [{"max_steps": 120}, {}])
def test_a_default_checkpoint_continues_to_a_larger_total(options, tmp_path):
    (first := trainer(tmp_path, max_epochs=1, **options)).fit(make(299))
    path = first.checkpoint_callback.best_model_path
    trainer(tmp_path, max_epochs=1).fit(resumed := make(500), ckpt_path=path, weights_only=True)
    assert resumed.agent.learned == 500
    (changed := make()).agent.floor = 0.1
    with pytest.raises(ValueError, match=r"agent\.floor is 0\.1"):
        trainer(tmp_path).fit(changed, ckpt_path=path, weights_only=True)


def test_several_processes_are_refused(tmp_path):
    module = make()
    module.trainer = trainer(tmp_path, devices=2, strategy="ddp")
    with pytest.raises(ValueError, match="one process, got 2"):
        module.setup("fit")


def test_a_precision_that_would_round_the_rewards_is_refused(tmp_path):
    with pytest.raises(ValueError, match="got bf16-true"):
        trainer(tmp_path, precision="bf16-true").fit(make())


def test_a_boundary_in_the_past_is_refused():
    with pytest.raises(ValueError, match="a round after 10, got 10"):
        len(RoundStream(Linear(2, 2), 20, boundary=lambda t: 10))


@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize("rounds", [1, 99, 1234])
def test_the_length_is_the_number_of_batches_wherever_it_is_asked(rounds, batch_size):
    stream = RoundStream(Linear(2, 2), rounds, batch_size, lambda t: t // 500 * 500 + 500)
    stream.cap = 9
    lengths = [len(stream), *(len(stream) for _ in stream)]
    assert set(lengths) == {stream.batches}


def test_the_length_of_a_long_run_is_not_found_by_walking_it():
    asked = []
    assert len(RoundStream(Linear(2, 2), 10**7, 1, asked.append)) == 10**7
    assert len(RoundStream(Linear(2, 2), 10**9, None, asked.append)) > 10**9 / 2**14
    assert len(asked) < 1000
