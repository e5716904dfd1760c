"""No agent is judged or taught on propensities that a log lacks, and none is overpromised."""

import pytest
import torch

import torchcb
from torchcb import Log
from torchcb.core import generator, pick

from .roster import (
    CLASSES,
    NO_ACTIONS,
    OVER_AN_ORACLE,
    REDUCTIONS,
    because,
    build,
    every_agent,
    problem,
)

ROUNDS = problem("Uniform").draw(2000, 2400)


def log_of(probs, propensities=True):
    action = probs.multinomial(1, generator=generator(0, "log"))[:, 0]
    known = {"propensity": pick(probs, action), "probs": probs} if propensities else {}
    features = ROUNDS.context.action_features
    return Log(None, action, pick(ROUNDS.rewards, action), action_features=features, **known)


UNIFORM = torch.full((400, 6), 1 / 6, dtype=torch.float64)


@every_agent(**NO_ACTIONS)
def test_an_estimate_comes_with_an_interval_around_the_truth(name, trained, unchanged):
    with unchanged(trained):
        found = torchcb.evaluate(log_of(UNIFORM), trained, False, confidence=0.999)
    probs = trained.probs(ROUNDS.context)
    truth = (probs * ROUNDS.means).sum(1).mean()
    assert found["snips"].low < truth < found["snips"].high < found["snips"].low + 1.5
    expected = 400 / 6 / probs.square().sum(1).mean().item()
    assert found.effective_sample_size == pytest.approx(expected, rel=0.4)


@every_agent(**NO_ACTIONS)
def test_a_log_that_never_played_its_favourites_cannot_answer(name, trained):
    probs = trained.probs(ROUNDS.context)
    others = UNIFORM.scatter(1, probs.topk(3).indices, 0) * 2
    found = torchcb.evaluate(log_of(others), trained, False)
    assert found.unsupported == pytest.approx(probs.topk(3).values.sum(1).mean())
    assert found.warnings
    assert found.verdict == "unknown"


@every_agent(CLASSES, **NO_ACTIONS)
def test_progressive_evaluation_teaches_a_copy(name, unchanged):
    agent, log = build(name), log_of(UNIFORM)[:40]
    with unchanged(agent):
        if hasattr(agent, "warm_start"):
            with pytest.raises(ValueError, match="cannot learn from the rewards in a log"):
                torchcb.evaluate(log, agent, False, progressive=True)
        else:
            assert torchcb.evaluate(log, agent, False, progressive=True).rows == 40


@every_agent(CLASSES, **NO_ACTIONS)
def test_it_is_refused_on_the_rows_that_it_played_and_learned(name):
    agent, rounds = build(name, floor=0.1), ROUNDS[:100]
    decision = agent.act(rounds.context)
    agent.learn(decision, reward := pick(rounds.rewards, decision.action))
    with pytest.raises(ValueError, match="has learned from some of these rows"):
        torchcb.evaluate(Log.from_decision(decision, reward), agent, False)


@every_agent(CLASSES, **NO_ACTIONS)
def test_it_is_not_evaluated_without_propensities(name):
    with pytest.raises(ValueError, match="propensit"):
        torchcb.evaluate(log_of(UNIFORM, propensities=False), build(name))


@every_agent(
    CLASSES,
    **because("regression reads no propensity", "LinTS", "LinUCB", *OVER_AN_ORACLE),
    **because("it takes a log's contexts alone", *REDUCTIONS),
)
def test_it_does_not_learn_without_propensities(name, unchanged):
    agent = build(name)
    with unchanged(agent), pytest.raises(ValueError, match="needs propensities"):
        torchcb.warm_start(agent, log_of(UNIFORM, propensities=False))
