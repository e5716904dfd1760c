import pytest
import torch
from torch.nn.functional import cosine_similarity

from torchcb import envs
from torchcb.reduction import expected_best_action
from torchcb.testing import check_env

LINEAR = [envs.Sphere, envs.Skewed, envs.FiniteContexts, envs.TwoSets, envs.Sparse, envs.Structured]


@pytest.mark.parametrize("build", [*LINEAR, envs.Misspecified, envs.Corrupted, envs.Product])
def test_it_conforms(build):
    check_env(build)


@pytest.mark.parametrize("build", LINEAR)
def test_means_are_linear_and_norms_at_most_1(build):
    rounds = (env := build()).draw(0, 4000)
    sets = rounds.context.action_features
    torch.testing.assert_close(rounds.means, sets @ env.theta)
    assert max(sets.norm(dim=2).max(), env.theta.norm()) <= 1 + 1e-6
    assert (rounds.rewards - rounds.means).std() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(("build", "parallel"), [(envs.Sphere, True), (envs.Skewed, False)])
def test_g_is_parallel_to_theta_on_the_sphere_alone(build, parallel):
    sets = (env := build()).draw(0, 4000).context.action_features
    cosine = cosine_similarity(expected_best_action(env.theta[None], sets), env.theta)
    assert cosine > 0.999 if parallel else cosine < 0.9
    assert (sets.mean((0, 1)).norm() < 0.02) == parallel


def test_finite_contexts_come_as_often_as_their_weights_say():
    sets = (env := envs.FiniteContexts()).draw(0, 20_000).context.action_features
    frequencies = (sets[:, None, 0] == env.support[:, 0]).all(2).double().mean(0)
    torch.testing.assert_close(frequencies, env.weights, atol=0.01, rtol=0)


def test_a_sparse_theta_has_its_sparsity():
    assert envs.Sparse(sparsity=3).theta.count_nonzero() == 3
    with pytest.raises(ValueError, match="sparsity: expected"):
        envs.Sparse(features=2, sparsity=3)


def test_the_structured_map_stretches_no_distance(stream):
    env, (u, v) = envs.Structured(), torch.randn(2, 1000, 2, generator=stream) / 2
    assert ((env.embed(u) - env.embed(v)).norm(dim=1) <= (u - v).norm(dim=1)).all()


def test_misspecified_means_are_epsilon_from_linear():
    rounds = (env := envs.Misspecified(misspecification=0.2)).draw(0, 500)
    moves = rounds.means - rounds.context.action_features @ env.theta
    torch.testing.assert_close(moves.abs(), torch.full_like(moves, 0.2))
    assert moves.mean().abs() < 0.02


def corruption(choose, batch):
    """What the adversary adds to 200 rewards."""
    env, added = envs.Corrupted(corruption=50, noise=0), []
    for start in range(0, 200, batch):
        rounds = env.draw(start, start + batch)
        action = choose(rounds.means, 1)
        added.append(env.play(rounds, action).reward - rounds.means[torch.arange(batch), action])
    return torch.cat(added), env.spent


def test_the_adversary_spends_its_budget_and_no_more_however_rounds_are_batched():
    added, spent = corruption(torch.argmax, 200)
    assert 40 < -added.sum() <= added.abs().sum() <= spent == 50
    torch.testing.assert_close(corruption(torch.argmax, 1)[0], added)


def test_the_adversary_sees_the_past_and_leaves_a_fooled_agent_alone():
    assert corruption(torch.argmin, 50)[0].nonzero().tolist() == [[0]]


def test_a_product_pays_the_sum_over_its_coordinates():
    rounds = (env := envs.Product(4, 3, noise=0)).draw(0, 20)
    values = rounds.context.choices * env.theta[:, None]
    outcome = env.play(rounds, torch.ones(20, 4, dtype=torch.int64))
    torch.testing.assert_close(outcome.reward.float(), values[..., 1].sum(1))
    torch.testing.assert_close((outcome.reward + outcome.regret).float(), values.amax(2).sum(1))
    with pytest.raises(ValueError, match="action: expected shape"):
        env.play(rounds, torch.ones(20, dtype=torch.int64))


@pytest.mark.parametrize(
    "too_large",
    [
        lambda: envs.Sphere(10**6, 10**6),
        lambda: envs.Product(10**6, 10**6),
        lambda: envs.Linear(10**6, 10**6),
        lambda: envs.FiniteContexts(contexts=10**12),
        lambda: envs.Skewed(10**6, 2).draw(0, 1),
        lambda: envs.Sphere().draw(0, 10**12),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_its_size(too_large):
    with pytest.raises(ValueError, match=r"would need [\d,.]+ GiB"):
        too_large()
