"""What an agent reports is the law that it plays by."""

from itertools import product

import pytest
import torch

import torchcb
from torchcb import Context
from torchcb.envs import Linear

from .roster import (
    AGENTS,
    NO_ACTIONS,
    OVER_AN_ORACLE,
    REDUCTIONS,
    because,
    build,
    every_agent,
)

FIXED_RULE = because("the lowest allowed index wins a tie, as it does in g", *REDUCTIONS)


def check_distribution(decision, shape, mask=None):
    probs = decision.probs
    assert probs.shape == shape
    assert (probs >= 0).all()
    assert (probs.sum(-1) - 1).abs().max() < 1e-9
    assert ((decision.propensity > 0) & (decision.propensity <= 1)).all()
    assert mask is None or (probs[~mask] == 0).all()


@every_agent()
def test_gives_a_distribution_for_any_shape_dtype_and_mask(name, trained, stream, device):
    agent = trained.to(device)
    shapes = (1, 1), (1, 4), (4, 4), (3, 1), (3, 7)
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64
    for (rounds, actions), dtype in zip(shapes, dtypes, strict=True):
        if name == "ProductReduction":
            choices = (3 * torch.randn(rounds, 3, 6, generator=stream)).to(dtype)
            check_distribution(agent.act(choices=choices), (rounds, 3, 6))
            continue
        sets = (3 * torch.randn(rounds, actions, 3, generator=stream)).to(dtype)
        some = torch.rand(rounds, actions, generator=stream)
        for mask in (None, some >= some.median(1, keepdim=True).values):
            decision = agent.act(action_features=sets, mask=mask).to("cpu")
            check_distribution(decision, (rounds, actions), mask)


class Given(torchcb.Oracle):
    """Takes each action's mean and width from its first two features, to the seventh power."""

    def forward(self, context):
        return context.action_features[..., 0] ** 7

    def width(self, context):
        return context.action_features[..., 1].abs() ** 7

    def update(self, context, action, reward):
        pass


@every_agent(OVER_AN_ORACLE)
@pytest.mark.parametrize("unit", [1e-90, 1, 1e90])
def test_gives_a_distribution_for_any_scores_and_any_gamma(name, unit, sets):
    """Every agent's sharpness follows the unit of its rewards."""
    agent = build(name, oracle=lambda spec: Given(spec))
    agent.oracle.register_buffer("precision", torch.zeros((), dtype=torch.float64))
    agent.learn(
        agent.act(action_features=sets.repeat(6, 1, 1)), unit * torch.arange(120.0).double()
    )
    sizes = torch.tensor(list(product([0, 1e-43, 1, 1e43], repeat=2)), dtype=torch.float64)
    scores = sets[:16].double() * torch.cat([sizes, torch.ones(16, 1)], 1)[:, None]
    for mask in (None, sets[:16, :, 2] >= sets[:16, :1, 2]):
        check_distribution(agent.act(action_features=scores, mask=mask), (16, 6), mask)


@every_agent(SpannerIGW="it needs action features", **NO_ACTIONS)
def test_plays_a_single_action(name, play):
    env = Linear(features=2, actions=1)
    assert (play(AGENTS[name](env.spec), env, 120, batch_size=60) == 0).all()


@every_agent()
def test_propensities_are_the_sampled_frequencies(name, trained, context, device):
    agent, draws = trained.to(device), 2000
    decision = agent.act(context[[0] * draws]).to("cpu")
    torch.testing.assert_close(decision.probs[0], agent.probs(context[:1])[0].cpu())
    _, which, counts = decision.action.unique(dim=0, return_inverse=True, return_counts=True)
    stated = torch.zeros(len(counts), dtype=torch.float64)
    stated[which] = decision.propensity
    torch.testing.assert_close(stated[which], decision.propensity)
    noise = (draws * stated * (1 - stated)).clamp_min(0).sqrt()
    assert ((counts - draws * stated).abs() <= 5 * noise + 1).all()
    assert 0.99 < stated.sum() < 1 + 1e-6


@every_agent(**NO_ACTIONS)
def test_a_masked_action_is_as_good_as_absent(name, trained, sets, device, unchanged):
    mask, alone = torch.tensor([1, 0, 1, 1, 0, 1]).bool(), torch.eye(6).bool()
    for agent in (build(name).to(device), trained.to(device)):
        probs = agent.probs(action_features=sets, mask=mask).cpu()
        assert (probs[:, ~mask] == 0).all()
        without = agent.probs(action_features=sets[:, mask]).cpu()
        torch.testing.assert_close(probs[:, mask], without, rtol=0, atol=1e-5)
        assert agent.act(action_features=sets[:6], mask=alone).action.tolist() == [*range(6)]
    alone[4] = False
    with unchanged(agent), pytest.raises(ValueError, match=r"one allowed action.* row 4"):
        agent.act(action_features=sets[:6], mask=alone)


@pytest.fixture
def twins(stream):
    """Halves of whole numbers, in 16 places, so that twins get the same score to the last bit."""
    return (torch.randint(-2, 3, (20, 8, 3), generator=stream) / 2).repeat(1, 2, 1)


@every_agent(**FIXED_RULE)
def test_ties_are_shared(name, trained, twins, device):
    for agent in (build(name), trained):
        probs = agent.to(device).probs(action_features=twins)
        torch.testing.assert_close(probs[:, :8], probs[:, 8:])


@every_agent(REDUCTIONS)
def test_a_reduction_gives_a_tie_to_the_lowest_index(name, trained, twins):
    if name == "ProductReduction":
        context = Context(choices=twins[:, :3].mT.repeat(1, 1, 2))
    else:
        context = Context(action_features=twins)
    first, second = trained.probs(context).chunk(2, -1)
    assert first.sum(-1).min() > 1 - 1e-9
    assert not second.any()


@every_agent()
def test_permuting_actions_permutes_probs(name, trained, context, device):
    agent, order = trained.to(device), [3, 0, 5, 1, 4, 2]
    if context.choices is None:
        permuted = Context(action_features=context.action_features[:, order])
    else:
        permuted = Context(choices=context.choices[..., order])
    expected = agent.probs(context)[..., order]
    torch.testing.assert_close(agent.probs(permuted), expected, rtol=0, atol=1e-5)


@every_agent(**NO_ACTIONS)
def test_a_floor_lifts_every_action_and_is_in_the_propensities(name, trained, sets, device):
    agent = build(name, floor=0.1).to(device)
    agent.load_state_dict(trained.state_dict())
    decision = agent.act(action_features=sets[:1].expand(1000, -1, -1)).to("cpu")
    assert (probs := decision.probs[0]).min() >= 0.1 - 1e-12
    frequency = decision.action.bincount(minlength=6) / 1000
    assert ((frequency - probs).abs() < 5 * (probs * (1 - probs) / 1000).sqrt()).all()
    with pytest.raises(ValueError, match="floor: expected at most 1/12"):
        agent.act(action_features=sets.repeat(1, 2, 1))
