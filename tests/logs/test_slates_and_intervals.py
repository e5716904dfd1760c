"""Off-policy evaluation of slates and of continuous actions."""

import json

import pandas as pd
import pytest
import torch

import torchcb
from torchcb import Log, SquareCB, cli, envs, evaluate
from torchcb.oracles import Ridge

NAMES = ("ips", "snips", "dr", "sndr")


def logged(env, agent, start, size):
    rounds = env.draw(start, start + size)
    decision = agent.act(rounds.context, slots=env.slots)
    reward = env.play(rounds, decision.action).reward
    return Log.from_decision(decision, reward, interval=env.spec.interval)


def problem(env, gamma):
    """A uniform logger, a target that was taught on its log, and that target's value."""
    logger, target = SquareCB(Ridge(env.spec), gamma=0), SquareCB(Ridge(env.spec), gamma=gamma)
    torchcb.warm_start(target, logged(env, logger, 0, 2000))
    return logger, target, logged(env, target, 10**6, 60_000).reward.mean().item()


@pytest.mark.parametrize("kind", ["slates", "positions", "interval"])
def test_intervals_cover_the_truth(kind):
    env = envs.Pricing() if kind == "interval" else envs.Ranking(actions=5, slots=2)
    logger, target, truth = problem(env, 5 if kind == "interval" else 30)
    found = []
    for trial in range(30):
        log = logged(env, logger, 2000 + 500 * trial, 500)
        if kind == "positions":  # uniform play puts each action in each place equally often
            chance = torch.full((len(log),), 0.2)
            log = Log(log.context.x, log.action, log.reward, chance, position=log.position + 1)
        found.append(evaluate(log, target, held_out=True))
    assert truth > 1.2 * found[0].logged
    for name in NAMES:
        assert sum(each[name].low < truth < each[name].high for each in found) >= 26
        assert sum(each[name].value for each in found) / 30 == pytest.approx(truth, rel=0.05)


def test_a_slates_weights_multiply_down_its_places():
    table = {
        "slate": ["x", "y", "x", "y"],
        "position": [2, 1, 1, 2],
        "action": [1, 2, 0, 0],
        "reward": [1, 1, 0, 1],
        "propensity": [0.25, 0.5, 0.5, 0.8],
    }
    log = Log.from_table(table, position="position", slate="slate")
    weights = 2 / 3 * 2, 2 / 3, 2 / 3 * 0.5 / 0.8
    for target in ("uniform", [1 / 3] * 3):
        found = evaluate(log, target, False)
        assert (found["ips"].value, found.clusters) == (pytest.approx(sum(weights) / 4), 2)
    assert [len(part) for part in log.split(0.25)] == [2, 2]
    apart = Log.from_table(table, position="position", drop=["slate"])
    assert evaluate(apart, "uniform", False)["ips"].value == pytest.approx((4 + 2 + 1.25) / 12)
    with pytest.raises(ValueError, match="none left out"):
        evaluate(log[:2], "uniform", False)


def test_a_density_may_exceed_one(tmp_path, capsys):
    table = {"action": [0.01, 0.07, 0.09], "reward": [1, 2, 4], "propensity": [5.0, 20, 10]}
    log = Log.from_table(table, interval=(0, 0.1))
    assert evaluate(log, [0.25, 0.75], False)["ips"].value == pytest.approx((1 + 1.5 + 6) / 3)
    pd.DataFrame(table).to_csv(path := tmp_path / "log.csv", index=False)
    cli.main(["evaluate", str(path), "--interval", "0", "0.1", "--target", "uniform", "--json"])
    assert json.loads(capsys.readouterr().out)["ips"]["value"] == pytest.approx((2 + 1 + 4) / 3)
    with pytest.raises(ValueError, match="fixed actions, which have no density"):
        evaluate(log, [0.05, 0.05, 0.05])


@pytest.mark.parametrize("env", [envs.Pricing(), envs.Ranking()], ids=["interval", "slates"])
def test_refusals(env):
    agent = SquareCB(Ridge(env.spec))
    log = logged(env, agent, 0, 300)
    other = torchcb.LinUCB(envs.Ranking().spec)
    for call in (lambda: evaluate(log, other), lambda: torchcb.warm_start(other, log)):
        with pytest.raises(ValueError, match="LinUCB"):
            call()
    with pytest.raises(ValueError, match="progressive: it cannot"):
        evaluate(log, agent, progressive=True)
    torchcb.warm_start(agent, log)
    with pytest.raises(ValueError, match="has learned from some of these rows"):
        evaluate(log, agent)
    assert evaluate(logged(env, agent, 300, 300), agent).mean_weight == pytest.approx(1)


@pytest.mark.parametrize(
    ("gamma", "probs", "decay"),
    [(30, True, 1.0), (30, True, 0.5), (30, False, 1.0), (0, False, 0.5)],
)
def test_a_warm_start_learns_the_effect_of_position_and_invents_none(gamma, probs, decay, stream):
    """The logger ranks by what the log leaves out, so its upper places beat predictions."""
    spec, rates = torchcb.Spec(6, 6), decay ** torch.arange(3.0).double()
    logger, hidden = (
        SquareCB(Ridge(spec), gamma=gamma),
        torch.rand(20_000, 6, generator=stream) ** 3,
    )
    taught = logger.act(hidden[:3000])
    logger.learn(taught, hidden[:3000].gather(1, taught.action[:, None])[:, 0])
    decision = logger.act(hidden, slots=3)
    reward = torch.bernoulli(hidden.gather(1, decision.action) * rates, generator=stream)
    decision.context.x = torch.zeros_like(hidden)
    log = Log.from_decision(decision, reward, **{} if probs else {"probs": None})
    torchcb.warm_start(agent := SquareCB(Ridge(spec)), log)
    torch.testing.assert_close(agent.examination.rates, rates, rtol=0.12, atol=0)
