import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import torchcb
from torchcb import BatchedReduction, Context, KnownReduction, Reduction, Spec
from torchcb.envs import FiniteContexts, Linear, Product, Skewed, Sphere, TwoSets
from torchcb.reduction import (
    Arms,
    ArmThompson,
    ArmUCB,
    Learner,
    PhasedElimination,
    Plan,
    action_vectors,
    best_action,
    best_actions,
    expected_best_action,
    quasi_random_directions,
    set_reduction,
)
from torchcb.reduction.arm_sets import Window
from torchcb.testing import check_agent

SPEC = Spec(0, 4, action_features=3, horizon=1000)
NET = quasi_random_directions(3, 40)
SETS = Sphere(3, 4).draw(0, 300).context.action_features
AGENTS = {
    "default": Reduction,
    "not paced": partial(Reduction, learner_options={"paced": False}),
    "floor": partial(Reduction, floor=0.05, max_contexts=30),
    "ucb": partial(Reduction, learner="ucb", learner_options={"scale": 1.0}),
    "ucb on a net": partial(Reduction, learner="ucb", net=NET),
    "sparse": partial(Reduction, sparsity=2, radius=0.5),
    "elimination": partial(Reduction, learner="elimination", net_size=40),
    "cobe": partial(Reduction, learner="cobe", net_size=8, restart=True),
    "theory": partial(Reduction, theory=True, radius=0.5),
    "batched": partial(BatchedReduction, batches=12),
    "batched theory": partial(BatchedReduction, theory=True, radius=0.5),
    "known": partial(KnownReduction, support=SETS),
    "known on a net": partial(KnownReduction, support=SETS, learner="elimination", net=NET),
}
every_agent = pytest.mark.parametrize("build", AGENTS.values(), ids=AGENTS)


class Fixed(Learner):
    """Always plans the same, and keeps what it is told."""

    def __init__(self, *plan):
        super().__init__()
        self.fixed = Plan(*plan)

    def start(self, features, horizon, seed):
        self.seen, self.offered = [], []

    def plan(self, arms, batch):
        self.offered.append(arms)
        return self.fixed

    def observe(self, pulled, reward, tags):
        self.seen.append((pulled, reward, tags))


def timed(env, horizon):
    return replace(env.spec, horizon=horizon)


@every_agent
def test_it_conforms(build, device):
    check_agent(lambda spec: build(SPEC).to(device), env=Sphere(3, 4))


@pytest.mark.parametrize("build", [Reduction, BatchedReduction, AGENTS["elimination"]])
@pytest.mark.parametrize("spec", [Spec(2, 3), Spec(2, None, 2), Spec((2, 2), 3)])
def test_it_conforms_with_masks_and_any_kind_of_features(build, spec, device):
    check_agent(lambda spec: build(spec).to(device), replace(spec, horizon=500))


@every_agent
def test_a_saved_agent_continues_exactly(build, play, tmp_path):
    agent, env = build(SPEC, seed=3), Sphere(3, 4)
    play(agent, env, 100, batch_size=25)
    torchcb.save(agent.half(), tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt")
    assert torch.equal(play(agent, env, 400, 100, 50), play(loaded, env, 400, 100, 50))


@every_agent
def test_tensors_are_made_on_the_inputs_device(build):
    agent, reward = build(SPEC), SETS[:100, 0, 0]
    with torch.device("meta"):
        for _ in range(3):
            agent.learn(agent.act(action_features=SETS[:100]), reward)
        assert agent.probs(action_features=SETS).device.type == "cpu"


@every_agent
def test_theta_is_drawn_before_the_context_is_seen(build):
    first, second = (build(SPEC).act(action_features=sets) for sets in SETS.split(150))
    assert torch.equal(first.extras["theta"], second.extras["theta"])


@every_agent
def test_shuffling_a_batch_s_contexts_leaves_later_thetas_alone(build, stream, monkeypatch):
    monkeypatch.setattr(set_reduction, "TILE", 300)
    agent, twin, env = build(SPEC), build(SPEC), Sphere(3, 4)
    for start in range(0, 600, 100):
        rounds = env.draw(start, start + 100)
        decision = agent.act(rounds.context)
        shuffled = twin.act(rounds.context[torch.randperm(100, generator=stream)])
        torch.testing.assert_close(
            decision.extras["theta"], shuffled.extras["theta"], atol=1e-4, rtol=0
        )
        reward = env.play(rounds, decision.action).reward
        agent.learn(decision, reward)
        twin.learn(shuffled, reward)
    assert agent.updates > 0


@pytest.mark.parametrize("listed", [False, True])
def test_on_ties_the_mean_played_action_is_the_arm_that_is_credited(listed, stream, device):
    sets = torch.randint(-1, 2, (500, 4, 3), generator=stream) * 0.1
    mask = torch.rand(500, 4, generator=stream).argsort(1) != 0
    theta = torch.tensor([[1.0, 1.0, 0.0]])
    agent = Reduction(SPEC, Fixed(theta), net=theta if listed else None).to(device)
    decision = agent.act(action_features=sets, mask=mask)
    agent.learn(decision, torch.zeros(500))
    played = sets[torch.arange(500), decision.action.cpu()].mean(0)
    torch.testing.assert_close(agent.learner.seen[0][0][0].cpu().float(), played)
    torch.testing.assert_close(expected_best_action(theta, sets, mask)[0], played)


@pytest.mark.parametrize("floor", [0, 0.1])
def test_actions_are_played_as_often_as_probs_says(floor):
    agent, mask = Reduction(SPEC, ArmThompson(paced=False), floor=floor), [True, True, False, True]
    decision = agent.act(action_features=SETS[:1].expand(40_000, 4, 3), mask=mask)
    frequencies = decision.action.bincount(minlength=4).double() / 40_000
    torch.testing.assert_close(frequencies, decision.probs[0], atol=0.01, rtol=0)
    assert decision.probs[0, 2] == 0
    assert decision.probs[0, mask].min() >= floor


def test_a_floor_under_uneven_masks_leaves_rewards_linear_in_the_arm():
    sets = torch.tensor([[[1.0], [0], [0], [0]], [[-1], [0], [0], [0]]]).repeat(10_000, 1, 1)
    mask = torch.tensor([[True] * 4, [True, False, False, False]]).repeat(10_000, 1)
    agent = Reduction(Spec(0, 4, 1), Fixed(torch.ones(1, 1)), floor=0.2, max_contexts=20_000)
    decision = agent.act(action_features=sets, mask=mask)
    agent.learn(decision, sets[torch.arange(20_000), decision.action, 0])
    pulled, reward, _ = agent.learner.seen[0]
    assert pulled[0].item() == pytest.approx((0.2 - 0.8) / (0.2 + 0.8))
    assert reward.mean().item() == pytest.approx(-0.6, abs=0.03)
    assert agent.unused == 20_000 - len(reward)


def test_example_1_has_the_arms_0_and_1(play):
    env = TwoSets()
    agent = KnownReduction(env.spec, env.support, env.weights, net=[[1], [-1]])
    assert agent.arms().vectors.tolist() == [[1], [0]]
    assert agent.arms().error == 0
    assert play(agent, env, 2000)[1000:].mean() < 0.01


@pytest.mark.parametrize("net", [None, NET])
def test_a_theta_s_expected_regret_is_its_arm_s_gap(net):
    env = FiniteContexts(3, 4)
    agent = KnownReduction(SPEC, env.support, env.weights, learner=Fixed(NET[:1]), net=net)
    means = (env.support @ env.theta).double()
    played = means[torch.arange(20), agent.act(action_features=env.support).action]
    arm = agent.arms().best(NET[:1])[0]
    best = expected_best_action(env.theta[None], env.support, weights=env.weights)[0]
    assert abs(env.weights @ played - arm @ env.theta.double()) < 1e-6
    gap = (best - arm) @ env.theta.double()
    assert abs(env.weights @ (means.amax(1) - played) - gap) < 1e-6


def test_on_one_fixed_context_it_is_the_learner_itself(stream):
    arms, alone = SETS[0].double(), ArmUCB()
    agent = KnownReduction(SPEC, arms[None], learner="ucb", net=arms)
    alone.start(3, None, 0)
    rewards = arms[:, 0] + torch.randn(100, 4, generator=stream)
    for paid in rewards:
        row = alone.plan(Arms.listing(arms), None).choice
        alone.observe(arms[row], paid[row], row)
        decision = agent.act(action_features=arms)
        agent.learn(decision, paid[decision.action])
        assert decision.action == row


@pytest.mark.parametrize("seed", range(3))
def test_theorem_1_the_two_regrets_differ_by_a_martingale(seed):
    env = FiniteContexts(3, 4, seed=seed)
    agent, difference = KnownReduction(env.spec, env.support, env.weights, seed=seed), 0
    g = partial(expected_best_action, action_sets=env.support, weights=env.weights)
    for start in range(0, 2000, 100):
        decision = agent.act((rounds := env.draw(start, start + 100)).context)
        agent.learn(decision, (outcome := env.play(rounds, decision.action)).reward)
        thetas = decision.extras["theta"]
        assert torch.equal(decision.action, best_action(thetas, rounds.context.action_features))
        difference += (outcome.regret - (g(env.theta[None]) - g(thetas)) @ env.theta).sum()
    assert abs(difference) < math.sqrt(2 * 2000 * math.log(2 / 0.05))


def test_algorithm_1_freezes_the_mean_of_earlier_contexts_for_each_epoch(stream):
    agent, starts, errors = Reduction(SPEC, Fixed(torch.arange(40)), NET, restart=True), [], []
    for t in range(70):
        if not agent.learner.seen:
            starts.append(t)
        if t:
            expected = expected_best_action(NET, SETS[: starts[-1]].double())
            torch.testing.assert_close(agent.arms().vectors, expected, atol=1e-6, rtol=0)
        errors.append(agent.arms().error)
        agent.learn(agent.act(action_features=SETS[t]), torch.randn(1, generator=stream))
    assert starts == [0, 1, 2, 4, 8, 16, 32, 64]
    assert set(starts[1:]) <= {agent.next_boundary(t) for t in range(70)}
    assert errors == sorted(errors, reverse=True)
    assert errors[0] == 2
    assert errors[-1] == pytest.approx(math.sqrt(2 * math.log(2 * 64 * 40 / 0.05) / 64))


def test_the_stated_error_covers_the_true_one():
    for seed in range(20):
        env, agent = FiniteContexts(3, 4, seed=seed), Reduction(SPEC, net=NET)
        agent.warm_start(env.draw(0, 200).context)
        exact = expected_best_action(NET, env.support, weights=env.weights)
        worst = ((agent.arms().vectors - exact) @ env.theta.double()).abs().max()
        assert 0 < worst < agent.arms().error < 0.35


def test_a_warm_start_reaches_the_first_plan_and_comes_before_any_round():
    agent = Reduction(SPEC, Fixed(torch.arange(40)), NET, restart=True)
    agent.warm_start(action_features=SETS)
    offered = agent.learner.offered[0].vectors
    torch.testing.assert_close(offered.float(), expected_best_action(NET, SETS))
    assert agent.act(action_features=SETS).context.round[0] == 0
    with pytest.raises(ValueError, match="has not yet acted"):
        agent.warm_start(action_features=SETS)


def test_a_warm_start_in_inference_mode_leaves_it_able_to_act():
    agent, twin = Reduction(SPEC), Reduction(SPEC)
    with torch.inference_mode():
        agent.warm_start(action_features=SETS)
    twin.warm_start(action_features=SETS)
    assert torch.equal(*(one.act(action_features=SETS[:1]).probs for one in (agent, twin)))


@pytest.mark.parametrize("learner", ["thompson", "elimination"])
def test_a_batch_s_rewards_change_no_action_in_it(learner):
    agent = BatchedReduction(SPEC, learner, net=NET)
    env, start = Sphere(3, 4), 0
    for end in agent.ends:
        fresh = BatchedReduction(SPEC, learner, net=NET)
        fresh.load_state_dict(agent.state_dict())
        for rows in np.array_split(np.arange(start, end), 3):
            rounds = env.draw(int(rows[0]), int(rows[-1]) + 1)
            decision, other = agent.act(rounds.context), fresh.act(rounds.context)
            assert torch.equal(decision.action, other.action)
            agent.learn(decision, reward := env.play(rounds, decision.action).reward)
            fresh.learn(other, -reward)
        assert agent.next_boundary(start) == end
        start = end
    assert agent.updates == len(agent.ends) - 1 <= 5
    with pytest.raises(ValueError, match=r"round: expected below 1000"):
        agent.act(action_features=SETS)


def test_a_plan_is_copied_whatever_its_dtypes(unchanged):
    rows, tags = torch.tensor([3, 5]), torch.tensor([7, 8])
    agent = Reduction(SPEC, Fixed(rows, np.float32([1, 2]), tags), NET)
    with unchanged(agent):
        rows.zero_(), tags.zero_()
    shares = agent.mixture.probability(agent.mixture.mass)
    assert shares.tolist() == pytest.approx([1 / 3, 2 / 3], abs=1e-12)


def test_late_rewards_are_used_or_counted():
    default, phased = Reduction(SPEC), AGENTS["theory"](SPEC)
    for agent in (default, phased):
        early, later = (agent.act(action_features=sets) for sets in SETS.split(150))
        agent.learn(later, SETS[:150, 0, 0])
        agent.learn(early, SETS[:150, 0, 0])
    assert (default.unused, default.learner.rewards.count) == (0, 300)
    assert phased.unused == 150


def test_stored_contexts_are_the_latest_up_to_the_cap_whatever_their_k():
    agent = Reduction(Spec(0, None, 3), max_contexts=100)
    for sets in (SETS[:150], SETS[150:200, :2], SETS[200:250]):
        agent.act(action_features=sets)
    halves = [expected_best_action(NET, sets) for sets in (SETS[150:200, :2], SETS[200:250])]
    torch.testing.assert_close(agent.arms().best(NET).float(), sum(halves) / 2)
    assert len(agent.arm_set.sets) == 100


def test_a_window_slides_as_cat_would_and_never_changes_what_it_gave(stream):
    window, rows, given = Window(), torch.empty(0, 2), []
    for step, size in enumerate(torch.randint(1, 4, (200,), generator=stream).tolist()):
        new = torch.randn(100 if step == 90 else size, 2, generator=stream)
        new = new.double() if step == 150 else new
        expected = torch.cat([rows, new])[-64:]
        rows = window.slide(rows, new, len(expected))
        given.append((rows, expected))
    torch.testing.assert_close(*zip(*given, strict=True), rtol=0, atol=0)
    assert len({rows.untyped_storage().data_ptr() for rows, _ in given}) < 100


@every_agent
def test_one_row_at_a_time_continues_exactly_from_an_earlier_state(build, play):
    env, agent = Sphere(3, 4), build(SPEC)
    play(agent, env, 40, batch_size=40)
    state = copy.deepcopy(agent.state_dict())
    first = play(agent, env, 52, 40, batch_size=1)
    ended = copy.deepcopy(agent.state_dict())
    agent.load_state_dict(state)
    assert torch.equal(play(agent, env, 52, 40, batch_size=1), first)
    torch.testing.assert_close(agent.state_dict(), ended, rtol=0, atol=0)


def test_a_plan_that_repeats_arms_plays_each_theta_s_best_action(stream):
    rows = torch.randint(len(NET), (1000,), generator=stream)
    decision = Reduction(SPEC, Fixed(rows), net=NET).act(action_features=SETS)
    assert torch.equal(decision.action, best_action(decision.extras["theta"], SETS))
    shares = torch.nn.functional.one_hot(best_actions(NET[rows], SETS), 4).double().mean(1)
    torch.testing.assert_close(decision.probs, shares)


def test_what_cannot_fit_in_memory_is_refused_with_its_size(unchanged):
    with pytest.raises(ValueError, match=r"^draws: .* would need [\d,.]+ GiB"):
        Reduction(SPEC, learner_options={"draws": 10**12})
    many = torch.zeros(1, dtype=torch.int64).expand(10**6)
    agent = Reduction(SPEC, Fixed(many), net=NET)
    with unchanged(agent), pytest.raises(ValueError, match=r"^context: 300,000 rounds.* GiB"):
        agent.act(action_features=SETS.repeat(1000, 1, 1))
    with pytest.raises(ValueError, match=r"^thetas: .* GiB"):
        best_actions(NET[:1].expand(10**6, -1), SETS[:1].expand(10**6, -1, -1))


def test_without_action_features_each_action_has_a_block():
    vectors = action_vectors(Context(torch.tensor([[2, 3]])), Spec(2, 2))
    assert vectors.tolist() == [[[2, 3, 1, 0, 0, 0], [0, 0, 0, 2, 3, 1]]]


@pytest.mark.parametrize("build", [Reduction, BatchedReduction])
@pytest.mark.parametrize("env", [Sphere(4), Skewed(4), Linear(2, 3)], ids=type)
def test_the_defaults_learn(build, env, play):
    regret = play(build(timed(env, 20_000)), env, 20_000)
    assert regret[:2000].mean() > 3 * regret[-2000:].mean()


@pytest.mark.parametrize("learner", ["thompson", "ucb", "elimination"])
def test_the_reward_s_unit_does_not_matter(learner, play):
    env = Sphere(3, 4)
    plain, scaled = (
        play(Reduction(env.spec, learner), env, 3000, batch_size=100, reward=reward).sum()
        for reward in (lambda r: r, lambda r: 1000 * r - 500)
    )
    assert scaled == pytest.approx(plain.item(), rel=0.02)
    assert plain < 0.4 * 3000 * 0.6


def test_it_keeps_exploring_while_rewards_are_equal(play):
    agent = Reduction(SPEC)
    play(agent, Sphere(3, 4), 990, batch_size=90, reward=lambda r: 0 * r + 0.1)
    assert agent.probs(action_features=SETS).amax(1).mean() < 0.7


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Reduction(None), "spec: expected"),
        (lambda: Reduction(Product().spec), "Reduction cannot score a product"),
        (lambda: Reduction(Spec(784, 10)), "at most 1024 features in all, got 7850"),
        (lambda: Reduction(Sphere().spec, theory=True), "needs a horizon"),
        (lambda: BatchedReduction(Sphere().spec), "BatchedReduction needs a horizon"),
        (lambda: Reduction(timed(Sphere(20), 10**5), theory=True), "points of 20 features"),
        (lambda: Reduction(SPEC, "greedy"), "learner: expected one of"),
        (lambda: Reduction(SPEC, "thompson", theory=True), "learner: expected one of"),
        (lambda: Reduction(SPEC, learner_options={"size": 1}), "expected one of scale, draws"),
        (lambda: Reduction(SPEC, ArmUCB(), learner_options={"scale": 1}), "expected none with"),
        (lambda: Reduction(SPEC, Reduction(SPEC).learner), "that another agent uses"),
        (lambda: KnownReduction(SPEC, "absent.npy"), "support: expected a .npy file"),
        (lambda: Reduction(SPEC, net="sparse"), "net: expected"),
        (lambda: Reduction(SPEC, net=torch.ones(5, 2)), "net: expected shape"),
        (lambda: Reduction(SPEC, net="directions", radius=0.1), "radius: expected None"),
        (lambda: Reduction(SPEC, net=NET, sparsity=1), "sparsity: expected None"),
        (lambda: Reduction(SPEC, restart=True), "net: expected one for restart"),
        (lambda: Reduction(SPEC, PhasedElimination(), sparsity=4), "sparsity"),
        (lambda: BatchedReduction(SPEC, batches=0), "batches: expected"),
        (lambda: KnownReduction(SPEC, SETS[..., :2]), "support: expected shape"),
        (lambda: KnownReduction(SPEC, SETS, [1.0]), "weights"),
        (lambda: Reduction(SPEC, Fixed(torch.arange(2))), "expected directions"),
        (lambda: Reduction(SPEC, Fixed(torch.tensor([40])), NET), "rows from 0 to 39"),
        (lambda: Reduction(SPEC, Fixed(NET[:1] / 0)), "Plan.choice: expected finite"),
        (lambda: Reduction(SPEC, Fixed(NET[:2], torch.tensor([2, -1]))), "Plan.weights"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_refused_input_changes_nothing(unchanged):
    agent, crowded = AGENTS["batched theory"](SPEC), Reduction(SPEC, floor=0.3)
    decision = agent.act(action_features=SETS[:2])
    with unchanged(agent), pytest.raises(ValueError, match="norms of at most 1,"):
        agent.act(action_features=2 * SETS)
    with unchanged(agent), pytest.raises(ValueError, match="one that a reduction made"):
        agent.learn(replace(decision, extras={}), [0, 1])
    with unchanged(crowded), pytest.raises(ValueError, match="floor: expected at most"):
        crowded.act(action_features=SETS)
