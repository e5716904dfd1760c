import pytest
import torch

from torchcb.agents import inverse_gap_weighting, with_floor


def random_case(stream, rows, actions):
    """Scores with many ties, and masks that allow at least one action."""
    scores = torch.randint(5, (rows, actions), generator=stream).double() / 4
    mask = torch.rand(rows, actions, generator=stream) < 0.7
    mask[torch.arange(rows), torch.randint(actions, (rows,), generator=stream)] = True
    return scores, mask


def test_a_case_worked_by_hand(device):
    scores = torch.tensor([[0.9, 0.5, 0.1]], dtype=torch.float64, device=device)
    assert inverse_gap_weighting(scores, 10)[0].tolist() == pytest.approx([59 / 77, 1 / 7, 1 / 11])


def test_ties_share_equally_and_masked_actions_do_not_count():
    scores, mask = torch.tensor([[1.0, 0, 1, 9]]), torch.tensor([[True, True, True, False]])
    probs = inverse_gap_weighting(scores, 7, mask)
    assert probs[0].tolist() == pytest.approx([0.45, 0.1, 0.45, 0], abs=1e-15)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "actions"), [(1, 1), (1, 5), (5, 5), (7, 3), (3, 2000)])
@pytest.mark.parametrize("gamma", [0, 1e-9, 3, 1e12])
def test_it_is_always_a_distribution(dtype, rows, actions, gamma, stream):
    scores, mask = random_case(stream, rows, actions)
    probs = inverse_gap_weighting((scores * 6e4 - 3e4).to(dtype), gamma, mask)
    torch.testing.assert_close(probs.sum(1), torch.ones(rows).double())
    assert torch.equal(probs > 0, mask)
    assert (probs[~mask] == 0).all()


def test_bounds_and_symmetries(stream):
    scores, _ = random_case(stream, 200, 6)
    probs, best = inverse_gap_weighting(scores, 20), scores == scores.amax(1, keepdim=True)
    assert (probs[best] >= 1 / 6 - 1e-15).all()
    assert ((probs[~best] < 1 / 6) & (probs[~best] >= 1 / 26)).all()
    order = torch.randperm(6, generator=stream)
    torch.testing.assert_close(inverse_gap_weighting(scores[:, order], 20), probs[:, order])
    torch.testing.assert_close(inverse_gap_weighting(1000 * scores - 500, 20 / 1000), probs)
    torch.testing.assert_close(inverse_gap_weighting(scores, 0), torch.full_like(scores, 1 / 6))


@pytest.mark.parametrize("actions", [2, 3, 10])
def test_lemma_2_holds_against_the_worst_means(actions, stream):
    """The worst f for the comparator a is y + 2 (1_a - p) / (gamma p). Nearby ones do less harm."""
    scores, mask = random_case(stream, 500, actions)
    gamma = 10 ** (4 * torch.rand(500, generator=stream).double() - 1)
    probs = inverse_gap_weighting(scores, gamma, mask)
    bound = 2 * (mask.sum(1) - 1) / gamma

    def excess(means, comparator):
        error = (probs * (scores - means) ** 2).sum(1)
        return means[:, comparator] - (probs * means).sum(1) - gamma / 4 * error

    closest = 0
    for comparator, target in enumerate(torch.eye(actions)):
        worst = scores + (2 * (target - probs) / (gamma[:, None] * probs)).where(mask, 0)
        nearby = worst + 0.1 * torch.randn(worst.shape, generator=stream)
        value, rows = excess(worst, comparator), mask[:, comparator]
        assert (value <= bound + 1e-9)[rows].all()
        assert (excess(nearby, comparator) <= value + 1e-9)[rows].all()
        closest = max(closest, (value / bound)[rows & (bound > 0)].max())
    assert closest > 0.9


def test_a_floor_lifts_allowed_actions_only():
    probs, mask = torch.tensor([[1.0, 0, 0]]), torch.tensor([[True, True, False]])
    assert with_floor(probs, 0.1, mask)[0].tolist() == pytest.approx([0.9, 0.1, 0])
    assert with_floor(probs, 0.4)[0].tolist() == pytest.approx([1 / 3] * 3)
