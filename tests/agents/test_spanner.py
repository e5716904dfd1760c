import pytest
import torch

from torchcb import SpannerIGW, SquareCB
from torchcb.agents import spanner_weighting
from torchcb.agents.spanner import spanner_coefficients
from torchcb.envs import Sphere
from torchcb.oracles import Ridge


@pytest.mark.parametrize(("actions", "rank"), [(1, 1), (3, 3), (500, 2), (500, 8)])
def test_a_spanner_rebuilds_every_point_with_small_coefficients(actions, rank, stream, device):
    points = torch.randn(30, actions, rank, generator=stream).double() ** 3
    points = points @ torch.randn(30, rank, 8, generator=stream).double()
    points = (points * torch.logspace(-6, 6, 8)).to(device)
    table = spanner_coefficients(points)
    assert table.abs().max() <= 2
    members = (table == 1) & (table.abs().sum(1, keepdim=True) == 1)
    assert (members.sum((1, 2)) == rank).all()
    units = points.abs().amax(1, keepdim=True)
    torch.testing.assert_close(table.mT @ (members.double() @ points) / units, points / units)


def test_by_hand():
    # The third action is between the others, so playing those says all that it could.
    features = torch.tensor([[[1, 0], [0, 1], [0.3, 0.3]]])
    probs = spanner_weighting(torch.tensor([[0.9, 0.5, 0.42]]), features, gamma=10)
    assert probs[0].tolist() == pytest.approx([6 / 7, 1 / 7, 0])


@pytest.mark.parametrize("gamma", [0, 10, 1e4])
def test_a_few_actions_bound_every_leverage(gamma, stream):
    features = torch.randn(20, 2000, 4, generator=stream).double()
    scores = features @ torch.randn(4, generator=stream).double()
    probs, gaps = spanner_weighting(scores, features, gamma), scores.amax(1, True) - scores
    assert (probs > 0).sum(1).max() <= 5
    assert (gamma * (probs * gaps).sum(1) <= 4).all()
    inverse = (features.mT @ (probs.unsqueeze(2) * features)).inverse()
    assert (((features @ inverse) * features).sum(2) <= 4 * 4 * (5 + gamma * gaps)).all()


def test_it_decides_among_a_hundred_thousand_actions(play, device):
    env = Sphere(features=3, actions=100_000, noise=0.1)
    spanner, squarecb = (
        play(agent(Ridge(env.spec)).to(device), env, 60, batch_size=2)[30:].mean()
        for agent in (SpannerIGW, SquareCB)
    )
    assert spanner < squarecb / 4


def test_fewer_points_than_axes_each_get_a_slot(stream):
    points = torch.randn(3, 4, 50, generator=stream)
    points[..., :20] = points[0, :, 30:] = 0
    table = spanner_coefficients(points)
    assert (table.sum(1) == 1).all()
    assert (table.count_nonzero(1) == 1).all()
