"""Learning works whatever the rewards' unit, the columns' scale, and when an action arrives."""

import copy

import torch

from torchcb import Context, Spec

from .conftest import ROUNDS
from .roster import AGENTS, NO_ACTIONS, REDUCTIONS, because, build, every_agent, problem


@every_agent(Uniform="it never learns")
def test_learns(name, trained, play, device):
    env = problem(name)
    regret = play(trained.to(device), env, 1000, ROUNDS, batch_size=170)[-340:].mean()
    means = env.draw(0, 1000).means
    blind = (means.amax(-1) - means.mean(-1)).sum() / 1000
    assert regret < 0.4 * blind


@every_agent()
def test_the_unit_of_reward_does_not_matter(name, trained, play, context):
    scaled = build(name)
    play(scaled, problem(name), ROUNDS, batch_size=50, reward=lambda r: 1000 * r - 500)
    torch.testing.assert_close(scaled.probs(context), trained.probs(context), rtol=0, atol=1e-3)


@every_agent()
def test_equal_rewards_do_not_lock_it_onto_the_first_action(name, context):
    agent = build(name)
    agent.learn(agent.act(context), torch.zeros(20))
    assert (agent.act(context).action == 0).double().mean() < 0.6


@every_agent()
def test_stays_finite_on_constant_duplicate_and_huge_columns(name, device, stream):
    product = name == "ProductReduction"
    agent = (build(name) if product else AGENTS[name](Spec(3, 4, action_features=3))).to(device)
    for _ in range(4):
        column = torch.randn(35, 6, 1, generator=stream)
        columns = torch.cat([1e6 * column, 1e6 * column, torch.ones_like(column)], 2)
        context = Context(choices=columns.mT) if product else Context(columns[:, 0], columns[:, 2:])
        decision = agent.act(context)
        assert (decision.probs >= 0).all()
        assert (decision.probs.sum(-1) - 1).abs().max() < 1e-9
        agent.learn(decision, column[:, 0, 0])


@every_agent(**{"SquareCB-Neural": "a user's module gets whole numbers as tokens"}, **NO_ACTIONS)
def test_takes_whole_numbers_after_floats(name, trained, sets):
    twin = copy.deepcopy(trained)
    for one, features in ((trained, (4 * sets).round()), (twin, (4 * sets).round().long())):
        one.learn(one.act(action_features=features), sets[:, 0, 0])
    torch.testing.assert_close(*(one.probs(action_features=sets) for one in (trained, twin)))


NO_NEW_ACTIONS = {
    "Greedy": "it never explores",
    **because("it stops exploring after its budget", "ExploreFirst", "PolicyExploreFirst"),
    **because("it needs contexts that are i.i.d.", "FALCON", *REDUCTIONS),
    **because("its oracle has no width to tell a new action by", "SquareCB-MLP", "SquareCB-Neural"),
}


def check_a_late_action_is_tried(agent, features):
    """It is the best. Trying it must show in the propensities."""
    pays, tries, expected = torch.tensor([0.2, 0.5, 0.4, 0.9]), 0, 0
    for offered, rounds in [(3, 25), (3, 25), (3, 350), *[(4, 50)] * 4]:
        decision = agent.act(torch.ones(rounds, 1), features, mask=torch.arange(4) < offered)
        agent.learn(decision, pays[decision.action])
        tries += (decision.action == 3).sum().item()
        expected += decision.probs[:, 3].sum().item()
    assert tries >= 4  # 2% of its 200 rounds
    assert abs(tries - expected) < 5 * expected**0.5


@every_agent(**NO_NEW_ACTIONS)
def test_an_action_with_new_features_is_tried_promptly(name):
    check_a_late_action_is_tried(AGENTS[name](Spec(1, 4, action_features=4)), torch.eye(4))


@every_agent(SpannerIGW="it needs action features", **NO_NEW_ACTIONS)
def test_an_action_that_was_masked_is_tried_promptly(name):
    check_a_late_action_is_tried(AGENTS[name](Spec(1, 4)), None)
