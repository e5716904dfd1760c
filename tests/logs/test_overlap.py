"""An agent is refused on rows that it has learned from, and on no others."""

import numpy as np
import pytest
import torch

import torchcb
from torchcb import Log, Spec, SquareCB, Uniform, evaluate, warm_start
from torchcb.oracles import Ridge


def coins(rows, seed=0, x="normal", actions=2, reward="clicks"):
    rng = np.random.default_rng(seed)
    features = {
        "normal": lambda: rng.normal(size=(rows, 3)),
        "none": lambda: None,
        "few": lambda: np.eye(4)[rng.integers(4, size=rows)],
        "many": lambda: rng.integers(40, size=(rows, 2)).astype(float),
        "skewed": lambda: rng.zipf(1.5, size=(rows, 1)).astype(float),
        "panel": lambda: np.arange(rows, dtype=float)[:, None],  # the same users in every log
    }[x]()
    rewards = {
        "clicks": lambda: rng.integers(2, size=rows),
        "zeros": lambda: np.zeros(rows),
        "prices": lambda: rng.integers(100_000, size=rows) / 100,
        "normal": lambda: rng.normal(size=rows),
    }[reward]()
    action, propensity = rng.integers(actions, size=rows), np.full(rows, 1 / actions)
    return Log(features, action, rewards, propensity, actions=actions)


def taught(log):
    warm_start(agent := Uniform(log.spec), log)
    return agent


def is_refused(log, agent, **options):
    try:
        evaluate(log, agent, False, **options)
    except ValueError as error:
        if "has learned from" not in str(error):
            raise
        return True
    return False


def shuffled(log):
    return log[np.random.default_rng(0).permutation(len(log))]


def test_the_refusal_names_the_remedies_and_outlives_saving(tmp_path, device):
    log = coins(300)
    warm_start(agent := SquareCB(Ridge(log.spec)).to(device), log)
    torchcb.save(agent, tmp_path / "agent.pt")
    for each in (agent, torchcb.load(tmp_path / "agent.pt")):
        with pytest.raises(ValueError, match=r"has learned from .*progressive=True.*log\.split"):
            evaluate(log, each)
    assert is_refused(log, agent, progressive=True)


@pytest.mark.parametrize("kind", [{}, {"x": "panel"}, {"x": "none", "reward": "normal"}], ids=str)
def test_any_large_part_of_the_learned_rows_is_refused(kind):
    log = coins(4000, **kind)
    agent = taught(log[:2000])
    for part in (log[:2000], log[500:1000], log[1500:], log):
        assert is_refused(shuffled(part), agent)
    assert not is_refused(log[2000:], agent)


def test_twenty_learned_rows_among_thousands_are_refused():
    log = coins(6000)
    assert is_refused(shuffled(log[980:]), taught(log[:1000]))


def test_learned_rows_are_known_after_millions():
    log = coins(2_010_000)
    agent = taught(log[:2_000_000])
    for rows in (slice(5000), slice(1_000_000, 1_005_000), slice(1_999_950, None)):
        assert is_refused(shuffled(log[rows]), agent)
    assert not is_refused(log[2_000_000:], agent)
    assert sum(part.nbytes for part in agent.row_sketch.state_dict().values()) < 140_000


@pytest.mark.parametrize("x", ["few", "many"])
def test_rows_whose_contexts_recur_are_known_by_their_order_or_their_counts(x):
    log = coins(2000, x=x)
    agent = taught(log[:1000])
    assert is_refused(log[500:], agent)
    assert is_refused(log[200:600], agent)
    assert is_refused(shuffled(log[:1000]), agent)


def test_a_subset_is_known_where_some_contexts_were_learned_once():
    log = coins(2000, x="many")
    assert is_refused(shuffled(log[500:1000]), taught(log))


@pytest.mark.parametrize("reward", ["clicks", "zeros", "prices"])
@pytest.mark.parametrize("x", ["none", "few", "many", "skewed", "panel"])
def test_rows_that_are_equal_by_chance_are_not_refused(x, reward):
    for seed, (learned, held) in enumerate([(8, 8), (100, 100), (20_000, 1000), (300, 5000)] * 3):
        agent = taught(coins(learned, 2 * seed, x, reward=reward))
        assert not is_refused(coins(held, 2 * seed + 1, x, reward=reward), agent)


def test_rows_that_were_learned_one_by_one_are_refused(stream):
    agent, x = SquareCB(Ridge(Spec(3, 4))), torch.randn(40, 3, generator=stream)
    decision, reward = agent.act(x), torch.rand(40, generator=stream)
    log = Log.from_decision(decision, reward)
    assert not is_refused(log, agent)
    for row in range(40):
        agent.learn(decision[row], reward[row : row + 1])
    assert is_refused(log, agent)


def test_a_log_is_known_whatever_the_order_of_its_columns_and_actions():
    rng = np.random.default_rng(0)
    table = {"age": rng.normal(40, 9, 400), "city": rng.choice(["Oslo", "Lima"], 400)}
    table |= {"action": rng.choice(["a", "b"], 400), "reward": rng.integers(2, size=400)}
    agent = taught(Log.from_table(table | {"propensity": [0.5] * 400}, standardize=True))
    part = {name: cells[100:200] for name, cells in reversed(table.items())}
    assert is_refused(Log.from_table(part | {"propensity": [0.5] * 100}, actions=["b", "a"]), agent)


@pytest.mark.parametrize("featured", [False, True])
def test_a_ledgers_agent_is_refused_on_its_own_log(tmp_path, stream, featured):
    spec = Spec(3, None, 2) if featured else Spec(3, 2)
    with torchcb.Ledger(SquareCB(Ridge(spec)), window=1, folder=tmp_path) as ledger:
        for now in range(4):
            features = torch.randn(50, 2 + now, 2, generator=stream) if featured else None
            ids, _ = ledger.act(torch.randn(50, 3, generator=stream), features, now=now)
            ledger.reward(ids, torch.rand(50, generator=stream), now=now)
        ledger.advance(6)
    log, agent = Log.from_file(tmp_path / "log.jsonl"), torchcb.load(tmp_path / "checkpoint.pt")
    assert is_refused(log, agent)
    assert is_refused(log[:50], agent)


def test_a_newest_first_log_whose_times_repeat_is_known():
    log = coins(20_000, x="none")
    log = Log(None, log.action, log.reward, log.propensity, time=-(np.arange(20_000) // 50))
    assert is_refused(log, taught(log))


def test_a_ledger_that_learns_out_of_time_order_is_refused_on_its_own_log(tmp_path, stream):
    with torchcb.Ledger(Uniform(Spec(1, 2)), 3, tmp_path, hold=False) as ledger:
        for now in range(20):
            ids, _ = ledger.act(torch.ones(20, 1), now=now)
            ledger.reward(ids[:10], torch.rand(10, generator=stream) < 0.5, now=now)
    assert is_refused(Log.from_file(tmp_path / "log.jsonl")[1:], ledger.agent)


@pytest.mark.parametrize("rows", [100, 40_000])
def test_learned_rows_are_known_with_fewer_decimals(rows):
    rng = np.random.default_rng(0)
    x, reward = rng.normal(size=(2 * rows, 20)), rng.random(2 * rows)
    action, propensity = rng.integers(2, size=2 * rows), np.full(2 * rows, 0.5)
    agent = taught(Log(x, action, reward, propensity)[:rows])
    exported = Log(x.round(6), action, reward.round(6), propensity)
    assert is_refused(shuffled(exported[:rows]), agent)
    assert not is_refused(exported[rows:], agent)


def test_a_state_without_rough_hashes_loads_and_knows_its_rows():
    state = taught(log := coins(300)).state_dict()
    del state["row_sketch.rough"]
    (agent := Uniform(log.spec)).load_state_dict(state)
    assert is_refused(log, agent)
    assert not is_refused(coins(300, 1), agent)


@pytest.mark.parametrize("actions", [2, 10])
def test_new_actions_for_the_rows_of_a_learned_table_are_refused(actions):
    rng = np.random.default_rng(0)
    x, label = rng.normal(size=(4000, 5)), rng.integers(actions, size=4000)

    def simulated(rows):
        action = rng.integers(actions, size=len(rows))
        return Log(x[rows], action, action == label[rows], np.full(len(rows), 1 / actions))

    table = np.arange(4000)
    assert is_refused(simulated(table), taught(simulated(table)))
    # Contexts that recur as often within each log are a population, and no table.
    earlier, later = map(simulated, rng.integers(4000, size=(2, 4000)))
    assert not is_refused(later, taught(earlier))


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("kind", ["switchback", "A/B"])
def test_actions_that_are_kept_are_no_sign_of_learned_rows(kind, clustered):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        if kind == "switchback":
            user = np.arange(4000) // 200
            x, action = None, user % 2
        else:
            user = rng.integers(800, size=4000)
            x, action = rng.normal(size=(800, 1))[user], rng.integers(2, size=800)[user]
        reward = rng.random(4000) < (0.01 if seed else 0.3)
        log = Log(x, action, reward, np.full(4000, 0.5), cluster=user if clustered else None)
        agent = taught(log[:2000])
        assert not is_refused(log[2000:], agent)
        assert is_refused(log[:2000], agent)
        if kind == "A/B" or not seed:
            assert is_refused(log[1000:], agent)


def test_the_refusal_names_the_way_past_it():
    agent = taught(log := coins(300))
    with pytest.raises(ValueError, match=r"held_out=True \(--held-out\)"):
        evaluate(log, agent)
    assert not is_refused(log, agent, held_out=True)
