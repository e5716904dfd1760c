import numpy as np
import pytest
import torch
from lightning import Callback

from torchcb import Agent, Context, Spec, SquareCB, train
from torchcb.envs import Environment, Linear, Nonlinear, Rounds, Table
from torchcb.oracles import MLP, Ridge
from torchcb.training import ActionDistribution, Monitor, OracleLoss


class Pairs(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trainer.logger.experiment.add_scalars("pair", {"a": 1, "b": 2}, module.stream.position)


class Tape(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.steps.append(outputs["step"])


def test_the_event_files_match_an_independent_count(tmp_path, events, device):
    env, tape = Linear(4, 3), Tape()
    agent = SquareCB(Ridge(env.spec), gamma=40, optimism=0)
    result = train(agent, env, 1000, tmp_path, callbacks=[tape], device=device)

    # A second ridge, which is asked about each batch before it learns from it.
    ridge, predictions = Ridge(env.spec), []
    for step in tape.steps:
        predictions.append(ridge(step.rounds.context))
        ridge.update(step.rounds.context, step.decision.action.cpu(), step.outcome.reward)
    y, rounds = torch.cat(predictions).numpy(), env.draw(0, 1000)
    p = torch.cat([step.decision.probs for step in tape.steps]).cpu().numpy()
    played = np.arange(1000), torch.cat([step.decision.action for step in tape.steps]).cpu().numpy()
    means, reward = rounds.means.numpy(), rounds.rewards.numpy()[played]
    regret, loss = means.max(1) - means[played], (y[played] - reward) ** 2
    error = (p * (y - means) ** 2).sum(1)
    summed = {
        "regret/cumulative": regret,
        "theory/expected_regret": means.max(1) - (p * means).sum(1),
        "theory/lemma_2_bound": 2 * 2 / 40 + 40 / 4 * error,
    }
    averaged = {"reward/average": reward, "oracle/loss_average": loss}
    recent = {
        "regret/recent": regret,
        "reward/recent": reward,
        "oracle/loss_recent": loss,
        "oracle/error_recent": error,
        "exploration/entropy": -(p * np.log(p)).sum(1),
        "exploration/mass": 1 - p.max(1),
        "exploration/gamma": np.full(1000, 40),
    }

    points = events(tmp_path)
    ends = [end for end, _ in points["regret/cumulative"]]
    windows = list(zip([0, *ends], ends, strict=False))
    assert len(ends) > 50
    assert ends[-1] == 1000
    expected = {tag: [v[:end].sum() for end in ends] for tag, v in summed.items()}
    expected |= {tag: [v[:end].mean() for end in ends] for tag, v in averaged.items()}
    expected |= {tag: [v[a:b].mean() for a, b in windows] for tag, v in recent.items()}
    for tag, values in expected.items():
        np.testing.assert_allclose(points[tag], np.c_[ends, values], rtol=1e-4, atol=1e-6)
    for (_, histogram), (a, b) in zip(points["exploration/actions"], windows, strict=True):
        np.testing.assert_allclose(histogram.bucket, p[a:b].mean(0), rtol=1e-5)
    assert result.oracle_loss == pytest.approx(loss.mean())
    assert all(speed > 0 for _, speed in points["speed/rounds_per_second"])
    assert "_hparams_/session_start_info" in points
    assert not [(a, b) for a in points for b in points if a != b and b.startswith(a)]


class Catalogue(Environment):
    """Masks, action features, and a K that grows."""

    spec = Spec(0, None, action_features=2)

    def draw(self, start, stop):
        stream = torch.Generator().manual_seed(start)
        features = torch.randn(stop - start, 2 + start // 40, 2, generator=stream)
        mask = features[..., 1] > features[..., 1].amin(1, keepdim=True)
        return Rounds(Context(None, features, mask), features[..., 0], features[..., 0])


@pytest.mark.parametrize(
    ("env", "oracle", "options"),
    [
        (Linear(4, 3), Ridge, {}),
        (Linear(2, 2, noise=0), Ridge, {"gamma": 5}),
        (Linear(2, 3, noise=0), Ridge, {"gamma": 10, "floor": 0.33}),
        (Nonlinear(4, 3), MLP, {"gamma": 5}),
        (Catalogue(), Ridge, {"optimism": 0.5}),
    ],
)
def test_lemma_2_bounds_the_expected_regret_on_every_prefix(env, oracle, options, tmp_path, events):
    train(SquareCB(oracle(env.spec), **options), env, 150, tmp_path, batch_size=1, device="cpu")
    points = events(tmp_path)
    bound, regret = (
        np.array(points["theory/lemma_2_bound"]),
        np.array(points["theory/expected_regret"]),
    )
    assert bound[:, 0].tolist() == list(range(1, 151))
    assert np.isfinite(bound).all()
    assert (bound >= regret).all()
    assert regret[-1, 1] > 0


def test_the_share_of_rounds_in_which_the_bonus_changed_the_top_action(tmp_path, events):
    class Changed(Monitor):
        def measure(self, step, module):
            scores, predictions = (step.decision.extras[key] for key in ("scores", "predictions"))
            chosen = predictions.gather(1, scores.argmax(1, keepdim=True))[:, 0]
            return {"changed": (chosen < predictions.amax(1)).sum()}

        def report(self, recent, total, module):
            return {"expected": recent["changed"]}

    env = Linear(4, 3)
    train(SquareCB(Ridge(env.spec)), env, 500, tmp_path, device="cpu", callbacks=[Changed()])
    points = events(tmp_path)
    np.testing.assert_allclose(points["exploration/bonus"], points["expected"], rtol=1e-6)
    assert 0 < np.mean(points["expected"], 0)[1] < 1


class First(Agent):
    def policy(self, context):
        return torch.eye(10, device=context.device)[[0] * len(context)]

    def update(self, decision, reward):
        return False


def test_callbacks_skip_what_an_agent_lacks(tmp_path, events):
    result = train(First(), Table.digits(), out=tmp_path, batch_size=500)
    assert (result.regret, result.oracle_loss, result.updates) == (1797 - 178, None, 0)
    points = events(tmp_path)
    assert {value for _, value in points["exploration/entropy"]} == {0}
    assert not [tag for tag in points if tag.startswith(("oracle", "theory", "exploration/gamma"))]


class Broken(Monitor):
    def report(self, recent, total, module):
        return {"empty": torch.zeros(0)}


def test_a_failure_to_log_does_not_end_the_run(tmp_path):
    with pytest.warns(UserWarning, match="Broken could not log"):
        result = train(First(), Table.digits(), 5, tmp_path, callbacks=[Broken()])
    assert result.rounds == 5


def test_a_monitor_starts_afresh_in_each_run_and_where_it_joins(tmp_path, events):
    class One(Monitor):
        def measure(self, step, module):
            return {"one": len(step.rounds)}

        def report(self, recent, total, module):
            return {"recent": recent["one"], "total": total["one"]}

    env, one = Table.digits(), One(every=10)
    train(First(), env, 20, tmp_path / "b", batch_size=5)
    for out, rounds in (("a", 50), ("b", 40)):
        train(First(), env, rounds, tmp_path / out, batch_size=5, callbacks=[one], resume=True)
    assert events(tmp_path / "b")["recent"] == [(30, 1), (40, 1)]
    assert events(tmp_path / "b")["total"] == [(30, 10), (40, 20)]


def test_rows_that_wait_to_be_measured_survive_a_checkpoint(tmp_path, events, device):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop |= module.stream.position == 36

    def run(out, *more):
        env, slow = Catalogue(), [OracleLoss(every=30), ActionDistribution(every=30)]
        options = {"batch_size": 4, "device": device, "resume": True, "callbacks": [*slow, *more]}
        return train(SquareCB(Ridge(env.spec)), env, 60, tmp_path / out, **options)

    assert run("stopped", Stop()).rounds == 36
    resumed, whole = events(run("stopped").out), events(run("whole").out)
    for tag in ("exploration/actions", "exploration/entropy", "theory/lemma_2_bound"):
        assert resumed[tag] == whole[tag]
        assert [round for round, _ in whole[tag]] == [32, 60]


def test_grouped_scalars_get_one_file_each(tmp_path, events):
    env = Linear(4, 3)
    train(SquareCB(Ridge(env.spec)), env, 3, tmp_path, device="cpu", callbacks=[Pairs()])
    assert len(list(tmp_path.glob("pair_*/*"))) == 2
    assert events(tmp_path / "pair_b")["pair"] == [(1, 2), (2, 2), (3, 2)]


def test_the_first_charts_by_name_are_the_regret_and_the_reward(tmp_path, events):
    train(First(), Table.digits(), 50, tmp_path, batch_size=10)
    points = events(tmp_path)
    first = sorted(tag for tag in points if not tag.startswith("_"))[:2]
    assert [points[tag] for tag in first] == [points["regret/cumulative"], points["reward/recent"]]


def test_actions_have_their_shares_under_their_names(tmp_path, events):
    env, tape = Table({"a": [0, 1, 2] * 20}, ["tea", "cola", "\u00e9/<b>"] * 20), Tape()
    train(SquareCB(Ridge(env.spec)), env, 60, tmp_path, batch_size=20, callbacks=[tape])
    points = events(tmp_path)
    for index, name in enumerate(env.schema.actions):
        shares = [(step.decision.action == index).float().mean().item() for step in tape.steps]
        assert [share for _, share in points[f"share/{name}"]] == pytest.approx(shares)
