"""A mode with a proved bound refuses the inputs that it can tell are outside the proof."""

from dataclasses import replace

import pytest
import torch

import torchcb
from torchcb import Spec, SquareCB
from torchcb.envs import Clicks, Product, Sphere
from torchcb.oracles import Ridge
from torchcb.reduction.schedules import estimation_error

SPEC = Spec(1, 2, reward_range=(0, 1), horizon=4000)


def signs(agent, unit, stream):
    """The regret where the sign of one column, of that size, says which action pays."""
    regret = 0
    for _ in range(SPEC.horizon // 20):
        best = torch.randint(2, (20,), generator=stream)
        decision = agent.act(unit * (2.0 * best[:, None] - 1))
        agent.learn(decision, decision.action == best)
        regret += (decision.action != best).sum().item()
    return regret


@pytest.mark.parametrize("unit", [1e-4, 1e-9, 1e30])
def test_squarecb_refuses_columns_whose_unit_breaks_its_oracles_bound(unit, stream):
    agent = SquareCB(Ridge(SPEC, vaw=True), gamma="theorem")
    with pytest.raises(ValueError, match=r"Ridge's regret is at most .* scale the columns"):
        signs(agent, unit, stream)
    assert agent.learned < 300


def test_squarecb_plays_on_where_the_bound_holds(stream, play):
    assert signs(SquareCB(Ridge(SPEC, vaw=True), gamma="theorem"), 1.0, stream) < 200
    env = Clicks()
    spec = replace(env.spec, horizon=5000)
    play(agent := SquareCB(Ridge(spec, vaw=True), gamma="theorem"), env, 5000)
    assert agent.learned == 5000


def test_a_product_with_an_action_outside_the_unit_ball_is_refused(unchanged):
    agent = torchcb.ProductReduction(Spec(0, 2, coordinates=2, horizon=100), theory=True)
    agent.act(choices=[[[0.6, 0.0], [0.1, -0.8]]])
    with unchanged(agent), pytest.raises(ValueError, match="choices: expected norms of at most 1"):
        agent.act(choices=[[[0.7, 0.0], [0.1, -0.8]]])
    env = Product()
    agent = torchcb.ProductReduction(replace(env.spec, horizon=100), theory=True)
    assert len(agent.act(env.draw(0, 100).context)) == 100


def test_a_support_outside_the_unit_ball_is_refused():
    with pytest.raises(ValueError, match="support: expected norms of at most 1"):
        torchcb.KnownReduction(Spec(0, 2, 2, horizon=100), 2 * torch.eye(2)[None], theory=True)


@pytest.mark.parametrize("delta", [0.05, 1e-6])
def test_the_error_in_g_fails_with_the_learners_delta(delta):
    env = Sphere(2, 3)
    spec = replace(env.spec, horizon=1024)
    agent = torchcb.Reduction(spec, theory=True, learner_options={"delta": delta})
    agent.warm_start(env.draw(0, 500).context)
    arms = agent.arms()
    assert arms.error == pytest.approx(estimation_error(500, len(arms.vectors), 11, delta))
