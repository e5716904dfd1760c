import numpy as np
import pytest
import torch

from torchcb import Context, Spec, SquareCB
from torchcb.core import generator, seeded
from torchcb.core.randomness import Draws
from torchcb.functional import sample
from torchcb.oracles import Ridge


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"features": -1}, "features"),
        ({"features": (3, 0)}, "features"),
        ({"actions": 0}, "actions"),
        ({"actions": 2.5}, "actions"),
        ({"horizon": 0}, "horizon"),
        ({"reward_range": (1, 1)}, "reward_range"),
        ({"reward_range": (0, float("inf"))}, "reward_range"),
        ({"reward_range": 1}, "reward_range"),
    ],
)
def test_a_bad_spec_is_refused_by_name(fields, name):
    with pytest.raises(ValueError, match=name):
        Spec(**{"features": 3, "actions": 2} | fields)


def test_a_spec_holds_plain_values():
    spec = Spec([np.int64(2), 3], np.int32(4), reward_range=[np.float32(0), 1])
    assert repr(spec) == repr(Spec((2, 3), 4, reward_range=(0.0, 1.0)))
    assert spec.size == 6


def test_a_context_numbers_its_rounds():
    assert Context(torch.zeros(3, 2)).round.tolist() == [0, 1, 2]


def test_a_decision_gives_its_rows(stream):
    decision = SquareCB(Ridge(Spec(2, 3))).act(torch.randn(5, 2, generator=stream))
    part = decision[[3, 1]]
    assert part.context.round.tolist() == [3, 1]
    assert torch.equal(part.action, decision.action[[3, 1]])
    assert part.extras["scores"].shape == (2, 3)
    for index in (4, np.int64(4), torch.tensor(4)):
        assert decision[index].probs.shape == (1, 3)


def test_draws_are_the_same_in_any_batches():
    draws, sizes = Draws(3, "a"), [1, 255, 1, 700, 67, 2]
    expected = torch.rand(sum(sizes), generator=generator(3, "a"), dtype=torch.float64)
    assert torch.equal(torch.cat([draws.take(size) for size in sizes]), expected)


def test_sampling_matches_the_probabilities_and_skips_zeros():
    probs = torch.tensor([0, 0.7, 0, 0.29, 0.01, 0]).expand(100_000, 6)
    frequency = sample(probs, Draws(0, "a").take(100_000)).bincount(minlength=6) / 100_000
    assert frequency[[0, 2, 5]].tolist() == [0, 0, 0]
    torch.testing.assert_close(frequency, probs[0], rtol=0, atol=0.006)


def test_streams_differ_by_seed_and_role_and_repeat():
    keys = [(0, "a"), (0, "b"), (1, "a"), (0, "a")]
    draws = [torch.rand(1, generator=generator(*key)).item() for key in keys]
    assert len(set(draws)) == 3
    assert draws[0] == draws[3]


def test_a_fork_repeats_and_puts_the_global_generator_back(device):
    device = torch.empty(0, device=device).device
    state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    before, draws = state(), []
    for _ in range(2):
        with seeded(3, "test", device=device):
            draws.append(torch.rand(4, device=device))
    assert torch.equal(*draws)
    assert torch.equal(state(), before)
