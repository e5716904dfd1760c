import math

import pytest
import torch
from torch.nn.functional import normalize

from torchcb.core import generator
from torchcb.reduction import COBE, Arms, ArmThompson, ArmUCB, PhasedElimination, sphere_net
from torchcb.reduction.cobe import cobe_fails, cobe_weights
from torchcb.reduction.elimination import confidence_width

ARMS = sphere_net(2, 0.2)
THETA = ARMS[3]
GAPS = 1 - ARMS @ THETA


def started(learner, horizon=100_000):
    learner.start(2, horizon, 0)
    return learner


def pull(learner, plan, count, stream, pay):
    """Draw `count` arms from the plan, and report `pay(rows, tags)` for them."""
    slots = plan.weights.multinomial(count, replacement=True, generator=stream)
    rows, tags = plan.choice[slots], plan.tags[slots]
    return learner.observe(ARMS[rows], pay(rows, tags), tags)


def noisy(stream, noise=1.0):
    return lambda rows, _: ARMS[rows] @ THETA + noise * torch.randn(len(rows), generator=stream)


def test_the_width_has_its_three_terms():
    leverage = torch.tensor(4 / 100)
    width = confidence_width(leverage, leverage, 100, noise=3.0, error=0.1, corruption=5.0)
    assert width == pytest.approx(3 * 0.2 + 0.1 * (1 + 2) + 5 * 0.04)


def test_no_bias_or_corruption_moves_an_estimate_by_more_than_its_term(stream):
    pulled = ARMS[torch.randint(len(ARMS), (50,), generator=stream)]
    inverse = torch.linalg.inv(pulled.T @ pulled)
    weights, leverage = ARMS @ inverse @ pulled.T, ((ARMS @ inverse) * ARMS).sum(1)
    bias, hit = (confidence_width(leverage, leverage.max(), 50, 0, *e) for e in [(1, 0), (0, 1)])
    assert (1 + weights.abs().sum(1) <= bias).all()
    assert (weights.abs().amax(1) <= hit + 1e-12).all()


def test_without_noise_the_fit_is_exact(stream):
    learner = started(PhasedElimination("worst_case"))
    pull(learner, learner.plan(Arms.listing(ARMS), None), 30, stream, noisy(stream, 0))
    torch.testing.assert_close(learner.fit.solution[0, :2, 0], THETA)


def test_n_draws_from_the_design_leave_leverages_near_g_over_n(stream):
    learner = started(PhasedElimination("worst_case"))
    pull(learner, learner.plan(Arms.listing(ARMS), None), 10_000, stream, noisy(stream))
    largest = learner.fit.leverage(learner.points).max().item()
    assert largest == pytest.approx(learner.max_leverage / 10_000, rel=0.05)


def test_worst_case_widths_keep_the_best_arm_and_no_bad_one():
    for seed in range(20):
        learner, stream = started(PhasedElimination("worst_case")), generator(seed)
        plan = learner.plan(Arms.listing(ARMS), 1)
        for count in (100, 1000, 10_000):
            before = learner.active
            pull(learner, plan, count, stream, noisy(stream))
            leader = before[(learner.points @ learner.fit.solution[0]).argmax()]
            plan = learner.plan(Arms.listing(ARMS), 1)
            assert {3, int(leader)} <= set(learner.active.tolist()) <= set(before.tolist())
            assert GAPS[learner.active].max() <= min(4 * learner.width, learner.gap)
            assert learner.max_leverage <= 1.1 * 2
        assert len(learner.active) < len(ARMS) / 3


def test_the_worst_case_width_is_the_formula_s():
    learner, arms = started(PhasedElimination("worst_case", 1, 0.1, 7), 1024), torch.eye(2).double()
    tags = learner.plan(Arms.listing(arms, error=0.2), None).tags.repeat(50)
    learner.observe(arms.repeat(50, 1), torch.zeros(100).double(), tags)
    learner.plan(Arms.listing(arms), None)
    noise = math.sqrt((1 + 1.1**2) * 2 * 2 * math.log(2 * 2 * 11**2 / 0.05) / 100)
    assert learner.width == pytest.approx(noise + 0.3 * (1 + 2**0.5) + 7 * 2 / 100)


@pytest.mark.parametrize("widths", ["pairwise", "worst_case"])
@pytest.mark.parametrize(("told", "survives"), [(0, False), (4000, True)])
def test_only_a_learner_that_is_told_of_corruption_survives_it(widths, told, survives, stream):
    learner = started(PhasedElimination(widths, corruption=told))
    plan = learner.plan(Arms.listing(ARMS), 1)
    pull(learner, plan, 2000, stream, lambda rows, _: -ARMS[rows] @ THETA)
    learner.plan(Arms.listing(ARMS), 1)
    assert (3 in learner.active) == survives


def test_phases_double_and_a_late_reward_is_counted(stream):
    learner, arms = started(PhasedElimination("worst_case")), Arms.listing(ARMS)
    plans, ends = [learner.plan(arms, None)], []
    for t in range(1, 120):
        assert pull(learner, plans[-1], 1, stream, noisy(stream)) == 0
        if plan := learner.plan(arms, None):
            plans.append(plan), ends.append(t)
    assert ends == [16, 48, 112]
    assert pull(learner, plans[-2], 5, stream, noisy(stream)) == 5


def test_arms_whose_error_is_vacuous_eliminate_nothing(stream):
    learner = started(PhasedElimination())
    pull(learner, learner.plan(Arms.listing(ARMS, error=2), 1), 1000, stream, noisy(stream, 0.1))
    learner.plan(Arms.listing(ARMS), 1)
    assert len(learner.active) == len(ARMS)


def test_cobe_s_weights():
    assert cobe_weights(4).tolist() == [9 / 16, 1 / 4, 1 / 8, 1 / 16]
    assert cobe_weights(1).tolist() == [1]


@pytest.mark.parametrize(("caution", "guess"), [(1, 2 * 512), (0.05, 2 * 16)])
def test_cobe_s_first_guess_is_near_caution_times_the_root_of_the_horizon(caution, guess):
    assert started(COBE(caution=caution)).diagnostics()["corruption"] == guess


def test_cobe_s_test_fires_only_against_the_more_trusting_learner():
    alpha, zeros = cobe_weights(2), torch.zeros(2)
    # With t = 400, the slack for the second learner is 8 (sqrt(400 / 0.25) + 1 / 0.25) = 352.
    for sums, fails in ([0, 89], True), ([0, 87], False), ([300, 0], False):
        assert cobe_fails(torch.tensor(sums), zeros, alpha, zeros, 400, 1, 8) == fails
    assert not cobe_fails(torch.tensor([0, 89]), zeros + 4, alpha, zeros, 400, 1, 8)


@pytest.mark.parametrize("attacked", [False, True])
def test_cobe_raises_its_guess_only_if_the_trusting_learner_is_fooled(attacked, stream):
    cobe, arms, levels, honest = started(COBE()), Arms.listing(ARMS), [], noisy(stream, 0.3)
    plan = cobe.plan(arms, None)
    for step in range(120):
        sign = -1 if attacked and step < 12 else 1
        pull(cobe, plan, 250, stream, lambda *pulls, sign=sign: sign * honest(*pulls))
        plan = cobe.plan(arms, None) or plan
        levels.append(cobe.level)
        assert plan.weights.sum() == pytest.approx(1)
    assert levels == sorted(levels)
    assert (levels[-1] > levels[0]) == attacked
    assert plan.weights @ GAPS[plan.choice] < 0.3
    if not attacked:
        assert cobe.ledger[0].sum() == 120 * 250


def test_in_cobe_only_the_drawn_learner_learns():
    cobe = started(COBE())
    plan = cobe.plan(Arms.listing(ARMS), None)
    cobe.observe(ARMS[plan.choice[:1]], torch.ones(1).double(), plan.tags[:1])
    counts = [learner.rewards.count for learner in cobe.learners]
    assert counts == [i == cobe.level for i in range(cobe.levels)] == cobe.ledger[0].tolist()


@pytest.mark.parametrize(("horizon", "prior", "scale"), [(None, 8, 0.8), (10**9, 0, 2)])
@pytest.mark.parametrize("batch", [None, 100])
def test_thompson_draws_from_the_posterior(batch, horizon, prior, scale, stream):
    learner = started(ArmThompson(draws=100_000), horizon)
    pulled = (
        torch.randn(500, 2, generator=stream).double() @ torch.tensor([[1, 2], [0, 3.0]]).double()
    )
    reward = pulled @ THETA + 7
    for rows in torch.arange(500).tensor_split([1, 3, 100]):
        learner.observe(pulled[rows], reward[rows], None)
    draws, spread = learner.plan(Arms(normalize), batch).choice, pulled.T.cov(correction=0)
    inverse = torch.linalg.inv(500 * spread + prior * spread.diag().diag())
    mean = inverse @ (500 * spread @ THETA)
    torch.testing.assert_close(draws.mean(0) * reward.std(correction=0), mean, atol=0.005, rtol=0)
    torch.testing.assert_close(draws.T.cov(correction=0), scale**2 * inverse, atol=0, rtol=0.03)


def test_ucb_climbs_to_the_arm_that_a_full_search_finds(stream):
    learner, fine = started(ArmUCB(steps=50)), sphere_net(2, 0.002)
    learner.observe(ARMS, noisy(stream, 0.3)(torch.arange(len(ARMS)), None), None)
    searched = fine[learner.plan(Arms.listing(fine), None).choice[0]]
    climbed = normalize(learner.plan(Arms(normalize), None).choice)
    assert (climbed - searched).norm(dim=1).min() < 0.005


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: PhasedElimination("narrow"), "widths"),
        (lambda: PhasedElimination(corruption=-1), "corruption"),
        (lambda: ArmThompson(scale=0), "scale"),
        (lambda: ArmThompson(paced="no"), "paced"),
        (lambda: ArmUCB(steps=0), "steps"),
        (lambda: COBE(ArmUCB()), "base"),
    ],
)
def test_bad_settings_are_refused(build, name):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        build()


@pytest.mark.parametrize("paced", [False, True])
def test_a_wide_fit_seldom_refits_and_yet_matches_one_made_at_once(paced, stream):
    pulled = torch.randn(800, 100, generator=stream, dtype=torch.float64) + 3
    reward, tags = pulled[:, 0] - pulled[:, 1], torch.zeros(800, dtype=torch.int64)
    singly, at_once = ArmThompson(paced=paced), ArmThompson(paced=paced)
    for learner, size in ((singly, 1), (at_once, 800)):
        learner.start(100, 1000, 0)
        for rows in torch.arange(800).split(size):
            learner.observe(pulled[rows], reward[rows], tags[rows])
    assert singly.fit.absorbed > 700
    slopes, exact = singly.estimate()[:-1], at_once.estimate()[:-1]
    assert (slopes - exact).norm() < 0.1 * exact.norm()
