import itertools
from dataclasses import replace

import pytest
import torch

import torchcb
from torchcb import ProductReduction, Spec
from torchcb.envs import Product
from torchcb.reduction import g_optimal_design
from torchcb.reduction.arm_sets import lift
from torchcb.testing import check_agent

SPEC = Spec(0, 3, horizon=1000, coordinates=3)
CHOICES = Product(3).draw(0, 50).context.choices


@pytest.mark.parametrize("learner", ["thompson", "ucb", "elimination", "cobe"])
def test_it_conforms(learner, device):
    check_agent(lambda spec: ProductReduction(SPEC, learner).to(device), env=Product(3))


@pytest.mark.parametrize("theory", [False, True])
def test_it_is_saved_and_makes_tensors_on_its_own_device(theory, tmp_path):
    agent = ProductReduction(SPEC, theory=theory)
    with torch.device("meta"):
        agent.learn(agent.act(choices=CHOICES), CHOICES[:, 0, 0])
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt")
    assert torch.equal(loaded.act(choices=CHOICES).action, agent.act(choices=CHOICES).action)


def test_a_case_worked_by_hand():
    lifted = torch.tensor([0.3, -0.06, -0.4, 0.4], dtype=torch.float64)
    best = ProductReduction(Spec(0, 2, coordinates=2)).arms().best(lifted[None])[0]
    assert best.tolist() == [1, 0, 0, 1]
    assert best @ lifted == pytest.approx(0.7)


def test_lifted_arms_have_the_means_of_g(stream):
    theta = torch.randn(3, generator=stream, dtype=torch.float64)
    ends = torch.stack([CHOICES.amax(2).mean(0), CHOICES.amin(2).mean(0)], 1)
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=3)))
    sets = torch.stack([torch.cartesian_prod(*choices) for choices in CHOICES])
    g = torchcb.reduction.expected_best_action(signs, sets).double()
    torch.testing.assert_close(lift(signs) @ (ends * theta[:, None]).flatten(), g @ theta)


def test_the_listed_arms_have_rank_d_plus_1_and_a_uniform_design():
    arms = ProductReduction(SPEC, "elimination").arms().vectors
    leverages = ((arms @ torch.linalg.pinv(arms.T @ arms / 8)) * arms).sum(1)
    assert len(arms.unique(dim=0)) == 8
    assert g_optimal_design(arms).rank == 4
    assert leverages.tolist() == pytest.approx([4] * 8)


def test_it_plays_the_best_of_all_the_combinations():
    decision = ProductReduction(SPEC).act(choices=CHOICES)
    played = CHOICES.gather(2, decision.action[..., None])[..., 0]
    for choices, theta, action in zip(CHOICES, decision.extras["theta"], played, strict=True):
        every = torch.cartesian_prod(*choices)
        assert torch.equal(every[(every.double() @ theta).argmax()], action)


def test_propensities_are_those_of_whole_actions():
    choices = torch.tensor([[0.0, 1, 1], [2, 2, 2], [3, 1, 2]]).expand(40_000, 3, 3)
    decision = ProductReduction(replace(SPEC, horizon=None)).act(choices=choices)
    _, kind, counts = decision.action.unique(dim=0, return_inverse=True, return_counts=True)
    assert len(counts) == 4
    assert (counts[kind] / 40_000 - decision.propensity).abs().max() < 0.01
    frequencies = torch.nn.functional.one_hot(decision.action, 3).double().mean(0)
    torch.testing.assert_close(frequencies, decision.probs[0], atol=0.01, rtol=0)


def test_it_learns_with_100_coordinates(play):
    env = Product(100)
    regret = play(ProductReduction(replace(env.spec, horizon=30_000)), env, 30_000, batch_size=500)
    assert regret[:3000].mean() > 3 * regret[-3000:].mean()


def test_what_it_cannot_play_is_refused():
    with pytest.raises(ValueError, match=r"would list 2\^100 arms"):
        ProductReduction(Product(100).spec, "elimination")
    with pytest.raises(ValueError, match="needs coordinates"):
        ProductReduction(Spec(2, 3))
    with pytest.raises(ValueError, match="floor: ProductReduction expected 0"):
        ProductReduction(SPEC, floor=0.1)
    with pytest.raises(ValueError, match="mask: ProductReduction expected none"):
        ProductReduction(SPEC).act(choices=CHOICES, mask=[True, True, False])
