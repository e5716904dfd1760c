import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from torchcb.reduction import (
    expected_best_action,
    lipschitz_net,
    quasi_random_directions,
    sparse_net,
    sphere_net,
)


def directions(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(shape, generator=generator, dtype=torch.float64), dim=-1)


def furthest(points, net):
    return float(torch.cdist(points, net).amin(1).max())


def paraboloid(points):
    """On the unit disc it stretches distances by at most sqrt(8)."""
    return torch.cat([2 * points, points.square().sum(1, keepdim=True)], dim=1)


@pytest.mark.parametrize(("features", "radius"), [(2, 0.01), (3, 0.1), (4, 0.25), (6, 0.9)])
def test_sphere_net_covers_the_sphere_without_much_waste(features, radius):
    net = sphere_net(features, radius)
    assert_close(net.norm(dim=1), net.new_ones(len(net)))
    assert len(net.unique(dim=0)) == len(net)
    assert radius / 2 < furthest(directions(3000, features), net) <= radius


def test_smallest_nets():
    assert sphere_net(1, 1e-9).tolist() == [[1], [-1]]
    assert sparse_net(2, 1, 0.1).tolist() == [[1, 0], [-1, 0], [0, 1], [0, -1]]


def test_a_net_costs_at_most_twice_its_radius_a_round():
    truths, sets = directions(200, 3), directions(300, 8, 3, seed=1)
    best = (expected_best_action(truths, sets) * truths).sum(1)
    gaps = best - (expected_best_action(sphere_net(3, 0.2), sets) @ truths.T).amax(0)
    assert -1e-12 <= gaps.min() < gaps.max() <= 0.4


def test_sparse_net_is_sparse_and_covers_sparse_vectors():
    net = sparse_net(7, 3, 0.3)
    assert (net != 0).sum(1).max() == 3
    assert_close(net.norm(dim=1), net.new_ones(len(net)))
    for sparsity in 1, 2, 3:
        keep = directions(500, 7, seed=1).argsort(1) < sparsity
        assert furthest(normalize(directions(500, 7) * keep), net) <= 0.3


def test_lipschitz_net_lies_in_the_image_and_covers_it():
    net = lipschitz_net(paraboloid, 2, 0.2, lipschitz=math.sqrt(8))
    assert_close(paraboloid(net[:, :2] / 2), net)
    assert net[:, 2].max() <= 1 + 1e-12
    disc = torch.cat([directions(2000, 4)[:, :2], directions(500, 2)])
    assert 0.1 < furthest(paraboloid(disc), net) <= 0.2


def test_quasi_random_directions_are_seeded_and_more_even_than_random():
    state = torch.get_rng_state()
    net = quasi_random_directions(5, 1024, seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(net[:10], quasi_random_directions(5, 10, seed=3))
    assert not torch.equal(net, quasi_random_directions(5, 1024, seed=4))
    assert_close(net.norm(dim=1), net.new_ones(1024))
    assert net.mean(0).norm() < 0.25 / math.sqrt(1024)  # independent draws give 1 / sqrt(N)
    assert_close(net.T @ net / 1024, torch.eye(5).double() / 5, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sphere_net(5, 0.01), "16,000,000,000 points of 5"),
        (lambda: sphere_net(3, 0.1, max_entries=4049), "1,350 points of 3"),
        (lambda: sphere_net(10**9, 1e-320), r"about 10\^\d+ points"),
        (lambda: sparse_net(1000, 2, 0.1), "19,980,000 points of 1000"),
        (lambda: sparse_net(10**9, 10**6, 0.1), r"about 10\^\d+ points"),
        (lambda: quasi_random_directions(20, 10**9), "1,000,000,000 points"),
        (lambda: lipschitz_net(paraboloid, 20, 0.1), r"about 10\^33 points"),
        (lambda: lipschitz_net(paraboloid, 2, 1e-300, 1e300), r"about 10\^\d+ points"),
        (lambda: lipschitz_net(lambda x: x.repeat(1, 10**5), 1, 1e-3), "1,000 points of 100000"),
        (lambda: lipschitz_net(lambda x: x.sum(1), 2, 0.1), "function: expected shape"),
        (lambda: lipschitz_net(torch.log, 2, 0.1), "function: expected finite"),
        (lambda: sphere_net(0, 0.1), "features"),
        (lambda: sphere_net(2, 0), "radius"),
        (lambda: sparse_net(2, 3, 0.1), "sparsity"),
        (lambda: quasi_random_directions(30_000, 2), "features"),
        (lambda: quasi_random_directions(3, 2, seed=None), "seed"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_nets_are_made_on_the_cpu():
    def nets():
        return [
            sphere_net(3, 0.5),
            sparse_net(4, 2, 0.5),
            quasi_random_directions(3, 5),
            lipschitz_net(paraboloid, 2, 0.5),
        ]

    with torch.device("meta"):
        results = nets()
    assert_close(results, nets())
