import math

import pytest
import torch

from torchcb import Context
from torchcb.oracles.tally import CAPACITY, Tally, neglect


def zeros(size, device="cpu"):
    return torch.zeros(size, dtype=torch.float64, device=device)


def test_the_surprise_is_a_mean_that_favours_an_actions_recent_plays():
    tally, context = Tally(3), Context(torch.zeros(2, 1))
    tally.add(context, torch.tensor([0, 1]), torch.tensor([8.0, 5]).double())
    tally.add(context, torch.tensor([0, 2]), torch.tensor([0.0, -1]).double())
    assert tally(context)[2][0].tolist() == [1, 5, -1]


def test_neglect_by_hand():
    width = neglect(torch.tensor([0.0, 12]), torch.tensor([0.0, 3]), 2, noise=1, span=8)
    assert width.tolist() == pytest.approx([0, math.sqrt(math.log(4)) * (1 / 2 + 8 / 4)])


def test_a_masked_action_is_not_offered(device):
    context = Context(mask=torch.tensor([[True, True, False], [True, False, False]])).to(device)
    tally = Tally(3).to(device)
    for _ in range(2):
        tally.add(context, torch.tensor([1, 0], device=device), zeros(2, device))
    assert [counts[0].tolist() for counts in tally(context)] == [[4, 2, 0], [2, 2, 0], [0, 0, 0]]


def test_actions_are_known_by_their_features_in_any_order_and_dtype(device):
    tally, items = Tally(None).to(device), torch.eye(40, device=device)
    tally.add(
        Context(action_features=items[:3].expand(5, -1, -1)),
        torch.ones(5).long().to(device),
        zeros(5, device),
    )
    offered, played, _ = tally(Context(action_features=items.flip(0).double()[None]))
    assert offered[0].tolist() == [0] * 37 + [5] * 3
    assert played[0].tolist() == [0] * 38 + [5, 0]


def test_actions_that_never_return_do_not_crowd_out_one_that_does(stream):
    tally = Tally(None)
    for _ in range(10):
        features = torch.randn(100, 10, 3, generator=stream)
        features[:, 0] = 1
        tally.add(Context(action_features=features), torch.zeros(100).long(), zeros(100))
    assert len(tally.keys) == CAPACITY
    assert tally(Context(action_features=features))[1][0].tolist() == [1000] + [0] * 9


def test_a_newcomer_is_counted_though_the_tally_is_full():
    tally, first = Tally(None), torch.zeros(5, dtype=torch.int64)
    old = torch.arange(5000.0).view(1, -1, 1).expand(5, -1, -1)
    tally.add(Context(None, old), first, first.double())
    new = Context(None, torch.full((1, 1, 1), -1.0))
    for _ in range(3):
        tally.add(new, first[:1], first[:1].double())
    assert tally(new)[0].item() == 3


def test_every_action_of_a_large_catalogue_is_counted():
    tally, action = Tally(2 * CAPACITY), torch.tensor([0, 2 * CAPACITY - 1])
    tally.add(context := Context(torch.zeros(2, 1)), action, zeros(2))
    offered, played, _ = tally(context)
    assert offered.unique().tolist() == [2]
    assert played[0].nonzero().flatten().tolist() == action.tolist()
