import copy

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

import torchcb
from torchcb import Log, SquareCB, evaluate, warm_start
from torchcb.data import Schema
from torchcb.envs import Sphere, Table
from torchcb.oracles import Ridge

CSV = """timestamp,age,city,action,reward,propensity,target_b,target_a
2024-01-03 00:00:00,30,Oslo,b,1,0.5,0.75,0.25
2024-01-01T12:00:00+02:00,,Lima,a,0,0.25,1,0
2024-01-02,50,Oslo,a,0.5,1,0.5,0.5
"""


def written(tmp_path, text=CSV, name="log.csv"):
    (path := tmp_path / name).write_text(text)
    return path


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "frame"])
def test_every_format_gives_the_same_log(tmp_path, kind):
    path = written(tmp_path)
    if kind in ("parquet", "jsonl"):
        source, path = path, tmp_path / f"log.{kind}"
        duckdb.connect().execute(f"COPY (FROM '{source}') TO '{path}'")
    if kind == "frame":
        log = Log.from_table(pd.read_csv(path), target="target_*")
    else:
        log = Log.from_file(path, target="target_*")
    assert log.action_names == ["a", "b"]
    assert log.action.tolist() == [1, 0, 0]
    assert log.propensity.tolist() == [0.5, 0.25, 1]
    assert log.target.tolist() == [[0.25, 0.75], [0, 1], [0.5, 0.5]]
    assert log.context.x.tolist() == [[30, 0, 1, 0], [40, 1, 0, 1], [50, 0, 1, 0]]
    past, recent = log.split(2 / 3)
    assert (past.reward.tolist(), recent.reward.tolist()) == ([0, 0.5], [1])
    assert recent.target.tolist() == [[0.25, 0.75]]
    assert recent.context.x.tolist() == [[30, 0, 1, 0]]


@pytest.mark.parametrize(
    ("action", "options", "names", "indices"),
    [
        ([1, 0], {}, ["0", "1"], [1, 0]),
        ([0, 3], {"actions": 4}, ["0", "1", "2", "3"], [0, 3]),
        ([0, 10], {"actions": [0, 10]}, ["0", "10"], [0, 1]),
        ([1001, 20], {}, ["20", "1001"], [1, 0]),
        ([2.0, 1.0], {"actions": 3}, ["0", "1", "2"], [2, 1]),
        ([2, 1], {"target": [0, 0, 1]}, ["0", "1", "2"], [2, 1]),
        ([2, 1], {"target": [0, 1]}, ["1", "2"], [1, 0]),
        (["x", "z"], {"actions": ["z", "y", "x"]}, ["z", "y", "x"], [2, 0]),
    ],
)
def test_actions_are_names_or_numbers(action, options, names, indices):
    log = Log(None, action, [0, 1], **options)
    assert (log.action_names, log.action.tolist()) == (names, indices)


def test_numbers_that_could_be_codes_or_indices_are_refused():
    table = {"offer": [0, 10, 20], "reward": [0, 1, 0]}
    with pytest.raises(
        ValueError, match=r"'offer': .* skip no number, got 0, 10, 20; pass actions"
    ):
        Log.from_table(table, action="offer", propensity=None)


def test_an_action_that_the_agent_lacks_is_refused_by_its_column():
    log = Log.from_table({"offer": ["a", "c"], "reward": [0, 1]}, action="offer", propensity=None)
    with pytest.raises(ValueError, match="'offer': expected one of the actions a, b, got 'c'"):
        log.under(Schema(actions=["a", "b"]))


def test_an_action_that_is_never_played_may_be_a_part_of_the_target():
    table = {"action": ["a"], "reward": [1], "target_a": [0.5], "target_b": [0.5]}
    assert Log.from_table(table, propensity=None, target="target_*").action_names == ["a", "b"]


def test_the_order_of_text_columns_is_the_agents():
    table = {"city": ["a", "b"], "device": ["p", "p"]}
    log, other = (Log(t, [0, 1], [0, 1]) for t in (table, dict(reversed(table.items()))))
    assert log.under(other.schema).context.x.tolist() == [[1, 1, 0], [1, 0, 1]]


def test_numbered_columns_go_by_number_not_by_spelling():
    table = {f"target_{k}": [float(k == 10)] for k in sorted(range(11), key=str)}
    table |= {"action": [10], "reward": [1], "propensity": [0.5]}
    assert Log.from_table(table, target="target_*").target.argmax() == 10


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("propensity", "prob", "expected one column named 'propensity' among timestamp, age"),
        (",0.25,1,0", ",0,1,0", "'propensity': expected above 0 and at most 1, got 0.0 in row 2"),
        (",0.25,1,0", ",50,1,0", "got 50.0 in row 2"),
        (",0.25,1,0", ",,1,0", "'propensity': expected a number, got an empty cell in row 2"),
        ("b,1,", "b,yes,", "'reward': expected a number, got 'yes' in row 1$"),
        ("a,0.5,", "a,5%,", "'reward': expected a number, got '5%' in row 3$"),
        ("Oslo,b", "Oslo,", "expected an action, got an empty cell in row 1"),
        ("Oslo,b", "Oslo,c", "one of the actions a, b, got 'c' in row 1"),
        ("2024-01-02", "01/02/2024", "got '01/02/2024' in row 3"),
        ("target_", "t", r"named 'target_\*'"),
    ],
)
def test_bad_files_are_refused_by_row(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        Log.from_file(written(tmp_path, CSV.replace(old, new)), target="target_*")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"propensity": [0.5, 0]}, "propensity: expected above 0"),
        ({"propensity": [0.5]}, "propensity: expected shape"),
        ({"mask": [True, False]}, "an allowed action, got 1 in row 1"),
        ({"propensity": [0.5, 0.5], "probs": [0.9, 0.1]}, "entry of probs"),
        ({"actions": ["0", "0"]}, "different names"),
        ({"target": [0.5, 0.5], "model": [0, 0, 0]}, "model: expected shape"),
    ],
)
def test_bad_parts_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Log(None, [0, 1], [0, 1], **options)


def test_json_lines_may_mix_numbers_and_texts_but_not_be_torn(tmp_path):
    text = '{"action": 7, "reward": 1}\n{"action": "other", "reward": "0"}\n'
    log = Log.from_file(written(tmp_path, text, "a.jsonl"), propensity=None)
    assert (log.action_names, log.reward.tolist()) == (["7", "other"], [1, 0])
    with pytest.raises(ValueError, match="not one whole JSON object"):
        Log.from_file(written(tmp_path, text + '{"act', "b.jsonl"), propensity=None)


def test_a_reward_may_be_true_or_false(tmp_path):
    path = written(tmp_path, "action,reward\na,True\nb,false\n")
    assert Log.from_file(path, propensity=None).reward.tolist() == [1, 0]


def test_unused_columns_are_not_parsed(tmp_path):
    path = written(tmp_path, CSV.replace(",30,", ",3O,"))
    assert Log.from_file(path, features=["city"]).spec.features == 2
    assert Log.from_file(path, drop=["age", "target_*"]).spec.features == 2


def test_an_agent_reads_a_log_with_its_own_encoding():
    rng = np.random.default_rng(0)
    rows = {"size": rng.normal(50, 10, 300), "kind": rng.choice(["p", "q", "r"], 300)}
    env = Table(rows, np.where(rows["kind"] == "q", "yes", "no"))
    agent = SquareCB(Ridge(env.spec))
    agent.schema, rounds = env.schema, env.draw(0, 300)
    agent.learn(decision := agent.act(rounds.context), env.play(rounds, decision.action).reward)
    # Other rows, with the columns, the categories and the actions in other orders.
    new = {"extra": rng.random(400), "kind": np.array(["r", "q"] * 200), "size": np.full(400, 60)}
    action = rng.choice(["yes", "no"], 400)
    reward = (action == "yes") == (new["kind"] == "q")
    log = Log(new, action, reward, np.full(400, 0.5), actions=["yes", "no"])
    assert evaluate(log, agent)["snips"].value > 0.95


def test_a_models_columns_are_in_the_logs_order_whatever_the_agents():
    action = np.array(["a", "b"] * 100)
    parts = {"size": np.ones(200)}, action, action == "a", [0.5] * 200
    warm_start(agent := SquareCB(Ridge(Log(*parts).spec)), Log(*parts))
    assert evaluate(Log(*parts, actions=["b", "a"]), agent, [0, 1])["dm"].value > 0.95


def played(env=None, rows=300):
    env = env or torchcb.envs.Linear(3, 4)
    rounds = env.draw(0, rows)
    decision = torchcb.Uniform(env.spec).act(rounds.context)
    return decision, env.play(rounds, decision.action).reward


@pytest.mark.parametrize("propensities", [True, False])
def test_a_warm_start_is_the_same_as_having_learned(propensities, device):
    decision, reward = played()
    log = Log(decision.context.x, decision.action, reward, [0.25] * 300 if propensities else None)
    warm, live = (SquareCB(Ridge(log.spec)).to(device) for _ in range(2))
    warm_start(warm, log)
    live.learn(decision, reward)
    assert (warm.rounds, warm.learned) == (0, 300)
    torch.testing.assert_close(warm.probs(log.context), live.probs(log.context))


def test_a_second_log_is_later_than_the_first():
    action = torch.arange(1000) % 2
    rewards = action, 1 - action
    twice, once = (SquareCB(Ridge(torchcb.Spec(0, 2), half_life=50)) for _ in range(2))
    for reward in rewards:
        warm_start(twice, Log(None, action, reward))
    warm_start(once, Log(None, action.repeat(2), torch.cat(rewards)))
    for agent in (twice, once):
        agent.learn(agent.act(mask=torch.ones(20, 2, dtype=torch.bool)), torch.ones(20))
    torch.testing.assert_close(twice.oracle.fit.solution, once.oracle.fit.solution)


def test_a_log_that_is_refused_late_teaches_nothing():
    spec = torchcb.Spec(0, 2, reward_range=(0, 1), horizon=10)
    agent, reward = SquareCB(Ridge(spec), gamma="theorem"), torch.zeros(5000)
    before, reward[-1] = copy.deepcopy(agent.state_dict()), 7
    with pytest.raises(ValueError, match=r"got 7\.0 in row 903, counting from row 4096"):
        warm_start(agent, Log(None, torch.arange(5000) % 2, reward))
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


def test_an_agent_that_needs_propensities_refuses_a_log_without():
    decision, reward = played()
    log = Log(decision.context.x, decision.action, reward)
    agent = torchcb.EXP4(log.spec, policies=8)
    before = copy.deepcopy(agent.state_dict())
    with pytest.raises(ValueError, match="EXP4 needs propensities"):
        warm_start(agent, log)
    torch.testing.assert_close(agent.state_dict(), before)
    warm_start(agent, Log.from_decision(decision, reward))
    assert agent.learned == 300


def test_a_reduction_takes_the_contexts_alone():
    decision, reward = played(env := Sphere(3, 4))
    warm, direct = (torchcb.Reduction(env.spec) for _ in range(2))
    warm_start(warm, Log.from_decision(decision, reward))
    direct.warm_start(decision.context)
    assert warm.learned == 0
    torch.testing.assert_close(warm.state_dict(), direct.state_dict(), equal_nan=True)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ("abc", ["A", "B", "C"] * 100, "the one spelling 'a', got 'A' in row 301"),
        ("abc", ["error"], "as often as its propensity says, got 'error' in row 301"),
        ([0, 1, 2], ["error"] * 100, "a number like the rest, got 'error' in row 301"),
        ([0, 1, 2], [-1] * 100, "an index like the rest, got '-1' in row 301"),
        ([0, 1, 1], [-1], "as often as its propensity says, got '-1' in row 301"),
        ([0, 1, 2], [3, 3], "as often as its propensity says, got '3' in row 301"),
    ],
)
def test_a_stray_value_is_no_action_unless_it_is_listed(usual, odd, message):
    action = [*usual] * 100 + odd
    parts = None, action, np.ones(len(action)), np.full(len(action), 1 / 3)
    with pytest.raises(ValueError, match=f"{message}; .*--actions"):
        Log(*parts)
    names = list(dict.fromkeys(map(str, action)))
    assert evaluate(Log(*parts, actions=names), "uniform", False).actions == names


@pytest.mark.parametrize(
    ("action", "propensity", "options"),
    [
        (["a", "b"] * 150 + ["c"], [0.499] * 300 + [0.002], {}),
        ([0, 1] * 150 + [2], [1 / 3] * 301, {"probs": [1 / 3] * 3}),
        ([-1, 0, 1] * 100, [1 / 3] * 300, {}),
        ([f"item {k}" for k in range(300)], [0.5] * 300, {}),
    ],
    ids=["as rare as its propensity", "among the logger's probs", "a scale", "come and go"],
)
def test_real_actions_need_no_list(action, propensity, options):
    log = Log(None, action, np.ones(len(action)), propensity, **options)
    assert set(log.action_names) == set(map(str, action))


DAYS = np.arange(60)[::-1]
DATES = np.datetime64("2024-01-01") + DAYS
SHUFFLE = np.random.default_rng(0).permutation(60)


def dated(name, times, rows=slice(None)):
    """A newest-first table, whose reward is the row's day."""
    table = {name: times, "size": DAYS % 7, "action": DAYS % 2, "reward": DAYS}
    return pd.DataFrame(table | {"propensity": 0.5}).iloc[rows]


@pytest.mark.parametrize("source", ["file", "frame", "constructor"])
@pytest.mark.parametrize(
    ("name", "times", "rows"),
    [
        ("time", DAYS, slice(None)),
        ("Time", DAYS + 1.7e9, SHUFFLE),
        ("date", DATES.astype(str), SHUFFLE),
        ("date", DATES[DAYS // 7 * 7][::-1], slice(None)),
        ("createdAt", DATES, SHUFFLE),
        ("ts_ms", DAYS * 1000, np.arange(60) ^ 1),
        ("order_date", DATES, slice(None)),
        ("zeitpunkt", DATES.astype(str), slice(None)),
    ],
)
def test_the_past_is_before_the_future_whatever_its_name(tmp_path, source, name, times, rows):
    frame = dated(name, times, rows)
    if source == "constructor":
        log = Log(frame[[name, "size"]], frame.action.to_numpy(), frame.reward.to_numpy())
    elif source == "file":
        log = Log.from_file(written(tmp_path, frame.to_csv(index=False)))
    else:
        log = Log.from_table(frame)
    assert log.split()[0].reward.tolist() == list(range(30))
    assert log.schema.columns == ["size"]


@pytest.mark.parametrize("options", [{"drop": ["time"]}, {"features": ["size"]}, {"keep": "time"}])
def test_the_time_orders_the_rows_whether_or_not_it_is_a_feature(tmp_path, options):
    log = Log.from_file(written(tmp_path, dated("time", DAYS).to_csv(index=False)), **options)
    assert log.split()[0].reward.max() == 29
    assert ("time" in log.schema.columns) == ("keep" in options)


@pytest.mark.parametrize(
    ("name", "values", "first"),
    [
        ("time", ["lunch", "dinner"] * 30, 59),
        ("time_left", DAYS / 2, 59),
        ("response_time", SHUFFLE, 59),
        ("month", DAYS // 30, 0),
    ],
)
def test_a_quantity_stays_a_feature(name, values, first):
    log = Log.from_table(dated(name, values))
    assert name in log.schema.columns
    assert log.in_time_order().reward[0] == first


@pytest.mark.parametrize(
    "times", [SHUFFLE, [*DAYS[:-1], None], [f"{day % 28 + 1}/02/2024" for day in DAYS]]
)
def test_a_doubtful_time_must_be_settled_before_order_matters(times):
    frame = dated("time", times)
    log = Log.from_table(frame, features=["size"])
    evaluate(log, "uniform")
    with pytest.raises(ValueError, match=r"column 'time': .* pass time=False"):
        log.split()
    assert Log.from_table(frame, features=["size"], time=False).split()[0].reward[0] == 59


def visits():
    rng = np.random.default_rng(0)
    table = {"user": rng.choice(list("abcdefghijkl"), 400), "size": rng.normal(size=400)}
    table |= {"action": rng.integers(2, size=400), "reward": rng.random(400), "propensity": 0.5}
    return pd.DataFrame(table)


def test_every_way_to_name_the_cluster_agrees(tmp_path):
    frame = visits()
    parts = [frame[name].to_numpy() for name in ("action", "reward", "propensity")]
    long_ids = frame.assign(user=[str(10**20 + ord(user)) for user in frame.user])
    logs = [
        Log.from_table(frame, cluster="user"),
        Log.from_file(written(tmp_path, long_ids.to_csv(index=False)), cluster="User"),
        Log(frame[["user", "size"]], *parts, cluster="user"),
        Log(frame[["size"]], *parts, cluster=frame.user),
    ]
    expected = evaluate(Log.from_table(frame), [1, 0], False, cluster="user")
    assert expected.clusters == 12
    for log in logs:
        assert log.schema.columns == ["size"]
        assert evaluate(log, [1, 0], False) == expected
        assert evaluate(log[:3], [1, 0], False).clusters == frame.user[:3].nunique()


def test_an_agent_may_have_the_cluster_or_the_time_as_a_feature():
    frame = visits().assign(time=np.arange(400) * 2)
    earlier = Log.from_table(frame[:200], cluster="user", features=["user", "time"])
    warm_start(agent := SquareCB(Ridge(earlier.spec)), earlier)
    assert agent.schema.columns == ["time", "user"]
    for options in ({}, {"schema": agent.schema}):
        later = Log.from_table(frame[200:], cluster="user", **options)
        assert torch.equal(later.under(agent.schema).context.x, agent.schema.encode(frame[200:]))


@pytest.mark.parametrize("options", [{}, {"drop": ["created_at"]}, {"drop": ["event_time"]}])
@pytest.mark.parametrize("times", [DAYS + 1.7e9, DATES.astype(str)], ids=["Unix", "ISO"])
def test_clocks_that_disagree_must_be_settled(times, options):
    frame = dated("created_at", times[SHUFFLE]).assign(event_time=times)
    with pytest.raises(ValueError, match=r"'created_at' and 'event_time': .*different orders"):
        Log.from_table(frame, **options).split()
    assert Log.from_table(frame, time="event_time", **options).split()[0].reward.max() == 29


def test_clocks_that_agree_order_the_rows():
    frame = dated("event_time", DAYS + 1.7e9).assign(month=DAYS // 30, wait_time=DAYS[::-1] / 2)
    assert Log.from_table(frame).split()[0].reward.tolist() == list(range(30))


def test_a_countdown_does_not_reverse_the_log():
    frame = dated("remaining_time", DAYS * 2.5)
    with pytest.raises(ValueError, match=r"'remaining_time': .*time=False"):
        Log.from_table(frame).split()
    assert Log.from_table(frame, time=False).split()[0].reward[0] == 59


@pytest.mark.parametrize("options", [{}, {"time": "time"}, {"drop": ["time"]}])
def test_the_remedy_for_dates_that_cannot_be_read_works(options):
    frame = dated("time", pd.to_datetime(DATES).strftime("%m/%d/%Y %H:%M"))
    with pytest.raises(ValueError, match=r"such as 2024-01-31.*pass time=False"):
        Log.from_table(frame, **options).split()
    log = Log.from_table(frame, **options | {"time": False})
    assert (log.split()[0].reward[0], log.schema.columns) == (59, ["size"])
