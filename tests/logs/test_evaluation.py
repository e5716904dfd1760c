import copy
from collections import Counter

import numpy as np
import pytest
import torch

import torchcb
from torchcb import Log, SquareCB, evaluate
from torchcb.core import generator, pick
from torchcb.core.randomness import uniform_draws
from torchcb.envs import Clicks
from torchcb.functional import sample
from torchcb.logs import log as log_module
from torchcb.oracles import Ridge

ENV = Clicks(3, 4, rate=0.5)
UNBIASED = ("ips", "snips", "dr", "sndr", "cressie_read")


def leaning(means, sharpness):
    return (sharpness * means / means.std(1, keepdim=True)).softmax(1, dtype=torch.float64)


def simulate(rows=2000, logger=0.0, seed=0, env=ENV, **options):
    """A log and the true means. The logger is a sharpness, or fixed probabilities."""
    rounds = env.draw(seed * rows, (seed + 1) * rows)
    if isinstance(logger, list):
        probs = torch.tensor(logger).expand(rows, -1)
    else:
        probs = leaning(rounds.means, logger)
    action = sample(probs, uniform_draws(len(probs), generator(seed, "logger"), probs.device))
    reward = pick(rounds.rewards, action)
    log = Log(rounds.context.x, action, reward, pick(probs, action), actions=4, **options)
    return log, rounds.means


def test_it_finds_the_value_and_ranks_the_policies():
    log, means = simulate(5000)
    for sharpness, verdict in ((2, "better"), (-2, "worse")):
        target = leaning(means, sharpness)
        found, truth = evaluate(log, target), (target * means).sum(1).mean().item()
        assert (found.verdict, found.warnings) == (verdict, [])
        assert f"The target is {verdict}" in str(found)
        assert found.lift.value == pytest.approx(found[found.lift_by].value - found.logged)
        for name, estimate in found.estimates.items():
            assert estimate.value == pytest.approx(truth, abs=0.04)
            assert (estimate.low is not None) == (name in UNBIASED)


@pytest.mark.parametrize(
    ("rate", "logger"), [(0.5, 0.0), (0.01, 0.0), (0.5, -1.5)], ids=["mild", "rare", "heavy"]
)
def test_intervals_cover_the_truth(rate, logger):
    env, covered = Clicks(3, 4, rate=rate), Counter()
    many = env.draw(10**6, 10**6 + 10**5).means
    truth = (leaning(many, 2) * many).sum(1).mean().item()
    for seed in range(200):
        log, means = simulate(1000, logger, seed, env)
        found = evaluate(log, leaning(means, 2), means.flip(1), reward_range=(0, 1))
        covered.update(n for n in UNBIASED if found[n].low <= truth <= found[n].high)
    assert min(covered[name] for name in UNBIASED) >= 0.93 * 200


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ([0, 1], torch.tensor([0, 1, 1, 1])),
        (["a", "b"], ["a", "b", "b", "b"]),
        (["a", "b"], [0, 1, 1, 1]),
        ([1, 2], [1, 2, 2, 2]),
    ],
)
def test_a_target_may_be_the_actions_that_it_chooses(names, chosen):
    log = Log(None, names * 2, [1, 2, 4, 8], [0.5] * 4)
    assert evaluate(log, chosen)["ips"].value == 2 * (1 + 2 + 8) / 4


def test_chosen_actions_that_sum_to_one_are_not_probabilities():
    log = Log(None, [0, 1] * 2, [1, 2, 4, 8], [0.5] * 4, target=[0, 1, 0, 0])
    assert evaluate(log)["ips"].value == evaluate(log, [0, 1, 0, 0])["ips"].value == 3.5


def test_the_logger_cannot_be_ranked_against_itself():
    found = evaluate(simulate()[0], "uniform")
    assert found.effective_sample_size == pytest.approx(2000)
    assert found["ips"].value == pytest.approx(found.logged)
    assert "cannot rank" in found.conclusion


def test_the_rewards_unit_does_not_matter():
    log, means = simulate()
    scaled = Log(log.context.x, log.action, 1000 * log.reward - 500, log.propensity)
    first, second = (evaluate(each, leaning(means, 2)) for each in (log, scaled))
    for name in ("snips", "dr", "sndr"):
        expected = [1000 * end - 500 for end in vars(first[name]).values()]
        assert list(vars(second[name]).values()) == pytest.approx(expected)


def test_it_says_when_there_is_little_overlap():
    log, means = simulate(logger=-3.0)
    found = evaluate(log, leaning(means, 3))
    assert any("little overlap" in warning for warning in found.warnings)
    assert found.verdict == "unknown"


def test_a_few_rows_that_may_lack_a_rare_prize_give_no_verdict():
    probs, rate = torch.tensor([0.98, 0.02]).expand(2000, 2), torch.tensor([0.6, 0.1])
    for seed in range(30):  # the second action is worth 1.1, and the logger 0.61
        stream = generator(seed, "prize")
        action = sample(probs, uniform_draws(len(probs), stream, probs.device))
        prize = 100 * action * (torch.rand(2000, generator=stream) < 0.01)
        reward = rate[action].bernoulli(generator=stream) + prize
        found = evaluate(Log(None, action, reward, pick(probs, action)), [0, 1], False)
        assert found.verdict == "unknown"
        assert "A verdict needs 100" in str(found)


def test_a_small_log_that_explores_well_gets_its_verdict():
    action = torch.arange(240) % 2
    reward = (0.2 + 0.6 * action).bernoulli(generator=generator(0, "reward"))
    log = Log(None, action, reward, [0.5] * 240)
    assert [evaluate(log, target).verdict for target in ([0, 1], [1, 0])] == ["better", "worse"]


@pytest.mark.parametrize("told", ["probs", "mask", "nothing"])
def test_it_says_when_the_target_plays_what_the_logger_could_not(told):
    logger = [0.5, 0.25, 0.25, 0]
    options = {"probs": {"probs": logger}, "mask": {"mask": [True] * 3 + [False]}}.get(told, {})
    found = evaluate(simulate(logger=logger, **options)[0], [0.2, 0.2, 0.2, 0.4])
    assert found.unsupported == pytest.approx(0.4)
    assert "40.0% of its probability" in found.warnings[0]
    assert all(found[name].high - found[name].low > 0.39 for name in UNBIASED)


@pytest.mark.parametrize("guess", [0.0, 0.3, 1.0])
def test_no_model_can_vouch_for_an_action_that_was_never_played(guess):
    log = simulate(logger=[0.5, 0.25, 0.25, 0])[0]
    found = evaluate(log, [0.2, 0.2, 0.2, 0.4], [0.9, 0.1, 0.5, guess])
    for name in ("dr", "sndr"):  # each played action's mean is 0.5
        assert 0.2 < found[name].low < 0.3
        assert 0.7 < found[name].high < 0.8


def test_a_deterministic_logger_supports_nothing_else():
    action = torch.arange(100) % 2
    found = evaluate(Log(None, action, action, torch.ones(100)), "uniform")
    assert found.unsupported == 0.5
    assert found.verdict == "unknown"


@pytest.mark.parametrize(("factor", "words"), [(2, "seldom or never"), (0.5, "Trust none")])
def test_it_notices_wrong_propensities(factor, words):
    log, means = simulate()
    wrong = Log(None, log.action, log.reward, factor * log.propensity)
    found = evaluate(wrong, leaning(means, 2))
    assert words in found.warnings[0]
    assert found.verdict == "unknown"


def test_degenerate_logs_get_no_interval_and_no_nan():
    found = evaluate(Log(None, [0, 1, 0], [0, 0, 0], [0.5] * 3), "uniform")
    assert (found["dr"].value, found["dr"].low) == (0, None)
    assert "every reward is 0" in found.warnings[-1]
    found = evaluate(Log(None, [0, 0, 0], [0, 1, 0], [0.5] * 3, actions=2), [0, 1])
    assert (found["snips"].value, found["ips"].low, found.verdict) == (None, None, "unknown")
    assert "nan" not in str(found)


def test_an_agent_is_evaluated_by_its_probs_and_left_alone(device, monkeypatch):
    past, recent = simulate()[0].split()
    agent = SquareCB(Ridge(past.spec)).to(device)
    torchcb.warm_start(agent, past)
    before, stream = copy.deepcopy(agent.state_dict()), torch.get_rng_state()
    whole = evaluate(recent, agent.probs(recent.context))
    monkeypatch.setattr(log_module, "TILE", 1000)
    tiled = evaluate(recent, agent)
    for name, estimate in whole.estimates.items():
        assert vars(tiled[name]) == pytest.approx(vars(estimate))
    assert tiled.verdict == "better"
    assert evaluate(recent, agent, agent.oracle)["dr"].value == pytest.approx(
        whole["dr"].value, abs=0.05
    )
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())


@pytest.mark.parametrize("size", [1, 50], ids=["rows", "clusters"])
def test_cross_fitting_never_predicts_what_it_learned(size):
    asked = set()

    class Memory(torchcb.Oracle):
        def forward(self, context):
            assert not set((context.round // size).tolist()) & self.seen
            asked.update(context.round.tolist())
            return torch.zeros(len(context), 4)

        def update(self, context, action, reward):
            self.seen = getattr(self, "seen", set()) | set((context.round // size).tolist())

    cluster = torch.arange(200) // size if size > 1 else None
    evaluate(simulate(200)[0], "uniform", Memory, cluster=cluster)
    assert asked == set(range(200))


def test_the_fitted_model_is_near_the_rate_of_rare_clicks():
    found = evaluate(simulate(1000, env=Clicks(30, 4, rate=0.02))[0], "uniform")
    assert found["dm"].value == pytest.approx(found.logged, abs=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "target: expected an agent"),
        ({"target": [0.5, 0.5]}, r"target: expected shape \(50, 4\)"),
        ({"target": [0.5] * 50}, r"\(50, 4\) or \(4,\), got \(50,\)"),
        ({"target": [4] * 50}, "one of the actions 0, 1, 2, 3, got '4'"),
        ({"target": [0.5, 0.5, 0.5, 0]}, "whose sum is 1, got 1.5 in row 0"),
        ({"target": [1.5, -0.5, 0, 0]}, "none negative"),
        ({"target": [torch.nan, 1, 0, 0]}, "got nan"),
        ({"model": [torch.nan, 0, 0, 0]}, "model: expected finite"),
        ({"reward_range": (0, 0.5)}, "reward: expected 0 to 0.5"),
        ({"confidence": 95}, "confidence"),
        ({"cluster": [7] * 50}, "at least 2 clusters, got 1"),
        ({"cluster": [1, 2]}, "cluster: expected shape"),
        ({"cluster": ["a", None] * 25}, "the row's cluster, got an empty cell in row 2"),
        ({"cluster": "user"}, "holds no column 'user'; name it as the log is read"),
        ({"progressive": True}, "target: expected an agent, to be evaluated as it learns"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(simulate(50)[0], **{"target": "uniform"} | options)


def test_a_log_without_propensities_is_refused():
    with pytest.raises(ValueError, match="expected propensities"):
        evaluate(Log(None, [0, 1], [0, 1]), "uniform")


def users(sizes, seed, gain=0.0):
    """Each user has a rate for each action. The first action is worth 0.5, plus `gain`."""
    rng, user = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    action = rng.integers(2, size=len(user))
    rate = rng.random((len(sizes), 2))[user, action]
    reward = (rng.random(len(user)) < rate) + gain * (action == 0)
    return {"user": user, "action": action, "reward": reward, "propensity": [0.5] * len(user)}


@pytest.mark.parametrize(
    "sizes", [[50] * 40, [300] * 4, [1000] + [20] * 50], ids=["equal", "few", "unequal"]
)
def test_clustered_intervals_cover_the_truth(sizes):
    covered, logs = Counter(), 100
    for seed in range(logs):
        found = evaluate(Log.from_table(users(sizes, seed), cluster="user"), [1, 0], [0.4, 0.6])
        covered.update(n for n in UNBIASED if found[n].low <= 0.5 <= found[n].high)
        covered["lift"] += found.lift.low <= 0 <= found.lift.high
        covered["verdict"] += found.verdict == "unknown"
    assert min(covered[name] for name in (*UNBIASED, "lift", "verdict")) >= 0.93 * logs


def test_many_clusters_carry_a_verdict_and_a_few_do_not():
    many, few = (
        evaluate(Log.from_table(users(sizes, 0, gain=0.5), cluster="user"), [1, 0])
        for sizes in ([100] * 50, [1000] * 5)
    )
    assert (many.verdict, many.clusters, many.warnings) == ("better", 50, [])
    assert few.verdict == "unknown"
    assert "the 5 clusters say as much" in few.warnings[0]


def test_clusters_of_one_row_change_nothing():
    log, means = simulate(500)
    plain, alone = (evaluate(log, leaning(means, 2), means, cluster=c) for c in (None, range(500)))
    for name in UNBIASED:
        assert vars(alone[name]) == pytest.approx(vars(plain[name]))


def test_copies_of_a_row_add_nothing_to_its_cluster():
    log, means = simulate(500)
    rows = torch.arange(500).repeat(20)
    once = evaluate(log, "uniform", means)
    copied = evaluate(log[rows], "uniform", means[rows], cluster=rows)
    for name in ("ips", "snips", "dr", "sndr"):
        assert vars(copied[name]) == pytest.approx(vars(once[name]), abs=1e-5)


def test_progressive_evaluation_scores_each_row_before_it_is_learned(device):
    log, means = simulate(150, time=torch.randperm(150, generator=generator(0, "time")))
    agent = SquareCB(Ridge(log.spec)).to(device)
    before, live = copy.deepcopy(agent.state_dict()), copy.deepcopy(agent)
    probs = torch.empty(150, 4, dtype=torch.float64)
    for row in log.time.argsort().tolist():
        decision = live.act(log[row].context.x)
        probs[row], decision.action = decision.probs[0], log[row].action.to(device)
        live.learn(decision, log[row].reward)
    found, expected = evaluate(log, agent, means, progressive=True), evaluate(log, probs, means)
    for name, estimate in expected.estimates.items():
        assert vars(found[name]) == pytest.approx(vars(estimate))
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


def test_progressive_evaluation_credits_learning_and_not_memory(monkeypatch):
    monkeypatch.setattr(log_module, "TILE", 10_000)
    log = simulate(4000)[0]
    assert evaluate(log, SquareCB(Ridge(log.spec)), progressive=True).verdict == "better"
    stream = generator(0, "coins")
    flips = torch.randint(2, (2, 1000), generator=stream)
    coins = Log(torch.randn(1000, 200, generator=stream), *flips, [0.5] * 1000)
    found = evaluate(coins, SquareCB(Ridge(coins.spec)), False, progressive=True)
    assert found["snips"].low < 0.5 < found["snips"].high
