import math

import pytest
import torch

from torchcb import Context, Decision, Oracle, Spec, SquareCB
from torchcb.agents.action_counts import SLOTS, action_keys
from torchcb.functional import count_bonus, fences, headroom, merge_extremes


class Zero(Oracle):
    def forward(self, context):
        return torch.zeros_like(context.mask, dtype=torch.float64)

    def update(self, context, action, reward):
        pass


def teach(agent, action, reward=0.0, features=None, mask=None):
    action = torch.tensor(action, device=agent.device)
    mask = torch.ones(features.shape[-2], dtype=torch.bool) if mask is None else torch.tensor(mask)
    mask = mask.expand(len(action), -1)
    made = agent.act(action_features=features, mask=mask)
    decision = Decision(made.context, action, made.propensity, made.probs, made.extras)
    agent.learn(decision, torch.tensor(reward).expand(len(action)))


def plays(agent, features):
    counts = agent.bonus.counts
    slots = counts.slots(action_keys(features.to(agent.device)))
    return counts.played[slots].where(slots < SLOTS, 0).tolist()


def test_the_terms_by_hand():
    bonus = count_bonus(torch.tensor([0.0, 3]), torch.tensor([0.0, 3]), noise=1, reach=8)
    assert bonus.tolist() == pytest.approx([0, math.sqrt(math.log(4)) * (1 / 2 + 8 / 4)])
    best, high = torch.tensor([0.0, 0.75, 2]), torch.tensor(1.0)
    assert headroom(best, high, most=high / 2).tolist() == [0.5, 0.25, 0]


def test_fences_by_hand():
    extremes = merge_extremes(torch.full((2, 16), -torch.inf), torch.arange(100.0))
    low, high = fences(extremes, torch.tensor([1, 3, 99]), reach=2)
    assert (low.tolist(), high.tolist()) == ([-198, -188, -178], [297, 287, 277])


@pytest.mark.parametrize(("clicks", "fence"), [(0, math.inf), (1, 3), (9, 3)])
def test_a_rare_click_is_no_freak(clicks, fence):
    extremes = merge_extremes(torch.full((2, 16), -torch.inf), (torch.arange(99) < clicks).float())
    assert fences(extremes, torch.tensor([16]), reach=2)[1].item() == fence


def test_a_masked_action_is_not_offered(device):
    agent = SquareCB(Zero()).to(device)
    for _ in range(2):
        teach(agent, [1, 0], mask=[[True, True, False], [True, False, False]])
    assert agent.bonus.counts.offered.tolist() == [2.5, 0.5, 0]
    assert agent.bonus.counts.played.tolist() == [2, 2, 0]


def test_plays_that_wait_are_all_counted():
    agent = SquareCB(Zero())
    for round in range(501):
        teach(agent, [round % 2], mask=[True, True])
    teach(agent, [0] * 99, mask=[True, True])
    assert agent.bonus.counts.played.tolist() == [350, 250]
    assert agent.bonus.counts.offered.tolist() == [150, 150]


def test_actions_are_known_by_their_features_in_any_order_and_dtype(device):
    agent, items = SquareCB(Zero()).to(device), torch.eye(40)
    teach(agent, [1] * 5, features=items[:3])
    assert plays(agent, items.flip(0).double()) == [0] * 38 + [5, 0]


def test_actions_that_never_return_do_not_crowd_out_one_that_does(stream):
    agent = SquareCB(Zero())
    for _ in range(50):
        features = torch.randn(100, 10, 3, generator=stream)
        features[:, 0] = 1
        teach(agent, [0] * 100, features=features)
    assert plays(agent, features[0]) == [5000] + [0] * 9


def test_a_newcomer_takes_the_slot_of_an_action_that_is_gone():
    agent, new = SquareCB(Zero()), torch.full((1, 1), -1.0)
    for _ in range(2):
        teach(agent, [0], features=torch.arange(200_000.0).view(-1, 1))
    teach(agent, [0] * 4096, features=new)
    assert plays(agent, new) == [0]
    teach(agent, [0] * 100, features=new)
    assert plays(agent, new) == [100]


def test_an_action_that_beats_its_predictions_gains_by_as_much():
    agent, items = SquareCB(Zero()), torch.eye(2)
    teach(agent, [0, 1] * 200, [0.0, 1.0] * 200, features=items)
    scores = agent.act(action_features=items, mask=[True, True]).extras["scores"][0]
    assert scores[1] - scores[0] == pytest.approx(1 - 2 * 0.5 / 200**0.5)


def test_a_users_estimate_is_called():
    class Together(Zero):
        def width(self, context):
            pytest.fail("asked apart")

        def estimate(self, context):
            return self(context), torch.tensor([[0.0, 1]]).expand(len(context), -1)

    agent = SquareCB(Together(Spec(0, 2)))
    teach(agent, [0, 0, 1, 1], [0.0, 1, 0, 1], mask=[True, True])
    scores = agent.score(Context(mask=torch.ones(1, 2, dtype=torch.bool)))["scores"][0]
    assert scores[1] - scores[0] == pytest.approx(0.6 * 1.05)


def test_a_play_that_waits_may_be_of_an_action_that_later_rounds_lack():
    agent = SquareCB(Zero())
    teach(agent, [0] * 500, mask=[True, True])
    teach(agent, [4], mask=[True] * 5)
    teach(agent, [1] * 20, mask=[True, True])
    assert agent.bonus.counts.played.tolist() == [500, 20, 0, 0, 1]


def test_a_waiting_plays_one_feature_is_not_taken_for_an_index():
    agent = SquareCB(Zero())
    teach(agent, [0] * 500, mask=[True, True])
    teach(agent, [0], features=torch.ones(2, 1))
    teach(agent, [0] * 20, mask=[True, True])
    assert agent.bonus.counts.played.tolist() == [520, 0]


def test_the_count_bonus_has_the_precision_of_float64():
    agent = SquareCB(Zero())
    teach(agent, [0, 0], [0.0, 1.0], mask=[True] * 7)
    untried = math.sqrt(math.log1p(2 / 49)) * (1.3 * 0.5 + 0.5 + 1 + 12 / 7)
    assert agent.bonus.of_counts[1].item() == pytest.approx(untried, rel=1e-13)


def test_an_action_beyond_the_probabilities_is_refused_where_no_spec_gives_k():
    class Three(Zero):
        def forward(self, context):
            return torch.zeros(len(context), 3)

        def update(self, context, action, reward):
            pytest.fail("learned")

    agent = SquareCB(Three())
    decision = agent.act(torch.zeros(1, 2))
    decision.action.fill_(3)
    with pytest.raises(ValueError, match="action: expected indices from 0 to 2, got 3"):
        agent.learn(decision, [1.0])
