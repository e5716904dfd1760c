"""Logs of raw rows: with a row for each candidate, from a ledger, and with columns of tokens."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch

from torchcb import Bandit, Log, SquareCB, evaluate, save, warm_start
from torchcb.envs import Table
from torchcb.oracles import Ridge, default
from torchcb.serving import journal

DRINKS = {"Oslo": "tea", "Lima": "cola", "Pune": "juice"}


def rounds(seed, size=600):
    """Uniform play among two or three drinks, of which each city likes one."""
    rng = np.random.default_rng(seed)
    for _ in range(size):
        row = {"city": str(rng.choice(list(DRINKS))), "age": round(rng.normal(40, 9), 3)}
        offer = rng.permutation(list(DRINKS.values()))[: rng.integers(2, 4)].tolist()
        played = int(rng.integers(len(offer)))
        yield row, offer, played, float(offer[played] == DRINKS[row["city"]])


def candidates(seed=0, size=600):
    return pd.DataFrame(
        {"request": f"r{seed}-{number}", **row, "drink": name, "hot": name == "tea"}
        | {"action": int(place == played), "reward": reward if place == played else None}
        | {"propensity": 1 / len(offer)}
        for number, (row, offer, played, reward) in enumerate(rounds(seed, size))
        for place, name in enumerate(offer)
    )


def ledger_log(folder, seed=0, row=dict, action=str, **options):
    lines = [
        {"id": str(time), "time": time, "torchcb_log": 2, "reward": reward, "action": played}
        | {
            "name": offer[played],
            "propensity": 1 / len(offer),
            "probs": [1 / len(offer)] * len(offer),
        }
        | {"context": row(seen), "actions": list(map(action, offer))}
        for time, (seen, offer, played, reward) in enumerate(rounds(seed))
    ]
    (path := folder / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Log.from_file(path, **options)


def from_a_table(labels=("tea", "cola", "juice")):
    rows = {"age": np.linspace(20, 60, 30), "city": list(DRINKS) * 10}
    env = Table(rows, np.resize(labels, 30))
    agent = SquareCB(Ridge(env.spec))
    agent.schema = env.schema
    return agent


def learns_and_knows_its_rows(agent, log):
    earlier, later = log.split()
    warm_start(agent, earlier)
    report = evaluate(later, agent)
    assert (report.verdict, report["dm"].value > 0.6) == ("better", True)
    with pytest.raises(ValueError, match="has learned from"):
        evaluate(earlier[torch.randperm(100, generator=torch.Generator().manual_seed(0))], agent)


CHALLENGERS = {
    "Bandit": lambda log: Bandit(),
    "default": lambda log: SquareCB(default(log.spec)),
    "Ridge": lambda log: SquareCB(Ridge(log.spec)),
    "table": lambda log: from_a_table(),
    "table of fewer actions": lambda log: from_a_table(("tea", "cola")),
}


@pytest.mark.parametrize("challenger", CHALLENGERS)
def test_any_challenger_learns_from_a_ledger(tmp_path, challenger):
    log = ledger_log(tmp_path)
    assert (sorted(log.action_names), log.spec.tokens) == (["cola", "juice", "tea"], False)
    learns_and_knows_its_rows(CHALLENGERS[challenger](log), log)


@pytest.mark.parametrize("challenger", ["Bandit", "default", "table"])
def test_and_from_one_whose_actions_have_columns(tmp_path, challenger):
    log = ledger_log(tmp_path, action=lambda name: {"id": name, "tags": [name[0], "drink"]})
    assert log.has_candidates
    learns_and_knows_its_rows(CHALLENGERS[challenger](log), log)


@pytest.mark.parametrize("challenger", ["Bandit", "table of fewer actions"])
def test_progressive_evaluation_takes_requests_of_any_size(challenger, monkeypatch):
    monkeypatch.setattr("torchcb.logs.learning.STEP_SHARE", 0.5)
    log = Log.from_table(candidates(), group="request")
    assert evaluate(log, CHALLENGERS[challenger](log), False, progressive=True).verdict == "better"


def test_a_ledger_may_have_begun_with_encoded_rows(tmp_path):
    agent, raw = from_a_table(("tea", "cola")), ledger_log(tmp_path)
    decision = agent.act(rows := [{"age": 30, "city": "Oslo"}])
    first = journal.lines(["first"], {"time": [-1]}, decision, torch.ones(1), agent.schema)
    path = tmp_path / "log.jsonl"
    path.write_bytes(first + path.read_bytes())
    with pytest.raises(ValueError, match="pass the schema"):
        Log.from_file(path)
    warm_start(agent, raw)
    save(agent, tmp_path / "checkpoint.pt")
    log, expected = Log.from_file(path), raw.under(agent.schema)
    assert torch.equal(log.context.x, torch.cat([agent.schema.encode(rows), expected.context.x]))
    assert log.mask.tolist() == [[True, True, False], *expected.mask.tolist()]
    assert log.action.tolist() == [decision.action, *expected.action.tolist()]
    with pytest.raises(ValueError, match="has learned from"):
        evaluate(log, agent)


def test_a_ledgers_columns_may_come_and_go_or_be_dropped(tmp_path):
    log = ledger_log(tmp_path, row=lambda row: row | ({"vip": 1} if row["age"] > 50 else {}))
    warm_start(agent := SquareCB(default(log.spec)), log[:50])
    assert agent.act({"age": 30, "city": "Oslo"}, actions=["tea"]).names == ["tea"]
    assert ledger_log(tmp_path).schema.columns == ["age", "city"]
    log = ledger_log(tmp_path, drop="age", cluster="city")
    assert (log.schema.columns, len(log.cluster.unique())) == (["city"], 3)
    assert ledger_log(tmp_path, row=lambda row: row | {"tags": ["a"]}).schema.open
    with pytest.raises(ValueError, match="one column named 'age'"):
        warm_start(from_a_table(), ledger_log(tmp_path, row=lambda row: {"city": row["city"]}))
    with pytest.raises(ValueError, match="some of the agent's actions a, b, got "):
        warm_start(from_a_table(("a", "b")), log)


def test_a_bad_line_of_a_ledger_is_refused_by_its_number(tmp_path):
    ledger_log(tmp_path)
    lines = (path := tmp_path / "log.jsonl").read_text().splitlines()
    for line in (lines[1][:-5], json.dumps(json.loads(lines[1]) | {"actions": ["a", "a"]})):
        path.write_text("\n".join([lines[0], line]))
        with pytest.raises(ValueError, match=r"(line|row) 2\b"):
            Log.from_file(path)


def test_a_warm_start_that_fails_takes_no_new_names(tmp_path, monkeypatch):
    monkeypatch.setattr("torchcb.logs.learning.BATCH", 100)
    log, agent = ledger_log(tmp_path), from_a_table(("tea", "cola"))
    before, log.reward[-1] = copy.deepcopy(agent.state_dict()), 1e200
    with pytest.raises(ValueError, match="counting from row 500"):
        warm_start(agent, log)
    assert sorted(agent.schema.actions) == ["cola", "tea"]
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


def test_what_an_agent_learned_live_is_known_in_a_table_of_any_order():
    agent, (rows, offers, *_) = Bandit(), zip(*rounds(0, 200), strict=True)
    decision = agent.act(list(rows), actions=list(offers))
    agent.learn(decision, reward := np.arange(200) % 2)
    table = pd.DataFrame(rows)[["age", "city"]].assign(action=decision.names, reward=reward)
    table["propensity"] = decision.propensity.numpy()
    numbered = table.reset_index().assign(id=[f"d{row}" for row in range(200)])
    logs = Log.from_table(table[::-1]), Log.from_table(numbered, cluster="city")
    for log in (*logs, Log.from_table(table, time="age"), Log.from_decision(decision, reward)):
        with pytest.raises(ValueError, match="has learned from"):
            evaluate(log, agent)
    evaluate(Log.from_table(table.assign(age=table.age + 0.5)), agent, False)


def test_candidates_become_requests():
    frame = candidates(size=50)
    log, expected = Log.from_table(frame, group="request"), list(rounds(0, 50))
    rows, offers, played, reward = map(list, zip(*expected, strict=True))
    assert (log.action.tolist(), log.reward.tolist(), log.requests.rows) == (played, reward, rows)
    assert log.requests.actions == [[{"id": n, "hot": n == "tea"} for n in o] for o in offers]
    assert log.mask.sum(1).tolist() == list(map(len, offers))
    assert torch.equal(log.probs > 0, log.mask)
    assert evaluate(log, "uniform", False)["ips"].value == pytest.approx(np.mean(reward))


def spread(frame, column):
    """The played row's cell, on every row of its request."""
    return frame[column].where(frame.action == 1).groupby(frame.request).transform("first")


FORMS = {
    "rewards of 0": lambda f: f.assign(reward=f.reward.fillna(0), action=f.action == 1),
    "repeated rewards": lambda f: f.assign(reward=spread(f, "reward")),
    "no column of actions": lambda f: f.drop(columns="action"),
    "a mark under another name": lambda f: f.rename(columns={"action": "shown"}),
    "the name on each row": lambda f: f.assign(
        action=spread(f, "drink"), reward=spread(f, "reward")
    ),
    "the name on its row": lambda f: f.assign(action=f.drink.where(f.action == 1)),
    "actions that name the rows": lambda f: f.assign(action=f.drink).drop(columns="drink"),
    "one propensity": lambda f: f.assign(propensity=f.propensity.where(f.action == 1)),
    "rows apart": lambda f: f.iloc[f.groupby("request").cumcount().argsort(kind="stable")],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_say_what_was_played_agrees(tmp_path, form):
    expected = Log.from_table(frame := candidates(size=50), group="request")
    FORMS[form](frame).to_csv(path := tmp_path / "log.csv", index=False)
    log = Log.from_file(path, group="Request")
    for part in ("action", "reward", "propensity"):
        torch.testing.assert_close(getattr(log, part), getattr(expected, part))
    for part in ("tokens", "action_tokens"):
        assert torch.equal(getattr(log.context, part), getattr(expected.context, part))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(action=f.action | f.hot, reward=0), "one played row in a request"),
        (lambda f: f.assign(reward=0).drop(columns="action"), "a reward for only one row"),
        (lambda f: f.assign(action="milk"), "one of the request's candidates, got 'milk' in row 1"),
        (lambda f: f.assign(reward=f.reward.where(f.index > 5)), "'reward': expected a number for"),
        (lambda f: f.assign(propensity=2), "above 0 and at most 1"),
        (lambda f: f.assign(request=f.index), "several rows"),
    ],
)
def test_candidates_in_doubt_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Log.from_table(change(candidates(size=30)), group="request")


def test_candidates_have_times_clusters_targets_and_unlabelled_requests():
    frame = candidates(size=40)
    number = frame.request.str[3:].astype(int)
    frame = frame.assign(time=1.7e9 - number, mine=frame.action, user=number % 4)
    frame.loc[number == 0, ["action", "reward"]] = 0, np.nan
    frame.loc[0, "mine"], frame.loc[1:, "mine"] = 1, frame.mine[1:] * (number[1:] > 0)
    log = Log.from_table(frame, group="request", target="mine", cluster="user")
    assert (len(log), log.unlabelled, list(log.requests.rows[0])) == (
        39,
        1,
        ["city", "age", "user"],
    )
    assert log.time_order().tolist() == list(range(38, -1, -1))
    report = evaluate(log, model=False)
    assert report["ips"].value == pytest.approx((log.reward / log.propensity).mean().item())
    assert report.clusters == 4


@pytest.mark.parametrize(
    ("challenger", "drop"), [("Bandit", []), ("table", []), ("Ridge", ["hot"])]
)
def test_any_challenger_learns_from_candidates(challenger, drop):
    log = Log.from_table(candidates(), group="request", drop=drop)
    learns_and_knows_its_rows(CHALLENGERS[challenger](log), log)


def tagged(size=600):
    rng = np.random.default_rng(0)
    likes, action = rng.choice(["tea", "cola"], size), rng.choice(["tea", "cola"], size)
    return pd.DataFrame(
        {"user_id": rng.integers(200, size=size), "tags": [[like, "new"] for like in likes]}
        | {"query": [f"some {like} for table {i}" for i, like in enumerate(likes)]}
        | {"joined": np.datetime64("2020-01-01") + rng.integers(900, size=size)}
        | {"action": action, "reward": action == likes, "propensity": 0.5}
    )


@pytest.mark.parametrize("challenger", ["Bandit", "default"])
def test_an_ordinary_log_has_ids_lists_text_and_dates(tmp_path, challenger):
    frame = tagged()
    frame.assign(tags=frame.tags.str.join("|")).to_csv(path := tmp_path / "a.csv", index=False)
    log = Log.from_file(path)
    assert log.schema.kinds == {"user_id": "id", "tags": "list", "query": "text", "joined": "date"}
    learns_and_knows_its_rows(agent := CHALLENGERS[challenger](log), log)
    with pytest.raises(ValueError, match="has learned from"):
        evaluate(Log.from_table(frame[frame.columns[::-1]][:100]), agent)
    assert agent.act(frame[:1], actions=["tea", "cola"]).names[0] in ("tea", "cola")


@pytest.mark.parametrize("clock", ["T00:00:00", " 00:00:00", "T00:00:00.000"])
def test_a_date_that_was_exported_as_its_midnight_is_the_same_date(clock):
    frame = tagged(30)[["joined", "action", "reward", "propensity"]]
    days = frame.joined.dt.strftime("%Y-%m-%d")
    logs = (
        Log.from_table(frame.assign(joined=texts), time=False) for texts in (days, days + clock)
    )
    assert torch.equal(*(log.under(Bandit().schema).context.tokens for log in logs))


def test_a_lone_column_of_lists_is_tags_unless_it_is_an_array():
    frame = tagged(30)[["tags", "action", "reward", "propensity"]]
    assert Log.from_table(frame).spec.tokens
    log = Log.from_table(frame.assign(tags=[[1, 2]] * 30))
    assert (log.spec.features, log.requests.rows[0]) == (2, {"tags": [1, 2]})
    warm_start(agent := Bandit(), log)
    assert agent.learned == 30
    with pytest.raises(ValueError, match="expected named columns"):
        warm_start(Bandit(), Log(np.ones((2, 1)), [0, 1], [0, 1]))


@pytest.mark.parametrize("group", [None, "request"])
def test_a_bandit_reads_the_clusters_column_unless_it_is_left_out(group):
    frame = candidates(size=30)
    frame = frame if group else frame[frame.action == 1].assign(action=frame.drink)
    for options, read in (({}, True), ({"drop": "c*"}, False), ({"features": ["age"]}, False)):
        log = Log.from_table(frame, group=group, cluster="city", **options)
        assert ("city" in log.under(Bandit().schema).context.requests.rows[0]) == read


@pytest.mark.parametrize("grouped", [False, True])
def test_an_agent_takes_the_logs_encoder_and_kinds(grouped):
    def lengths(texts):
        seen.extend(texts)
        return [[len(text), 1.0] for text in texts]

    seen, frame = [], tagged(30).rename(columns={"query": "wish"}).assign(wish="tea")
    options = {"kinds": {"wish": "text"}, "encoder": lengths}
    if grouped:
        frame = pd.concat(frame.assign(request=frame.index, drink=d) for d in ("tea", "cola"))
        options["group"] = "request"
    log = Log.from_table(frame, **options)
    assert log.context.text.tolist() == [[3, 1]] * 30
    warm_start(agent := SquareCB(default(log.spec)), log)
    assert (agent.schema.encoder.model, sorted(seen)) == (lengths, ["cola", "tea"])
    with pytest.raises(ValueError, match="encoder: expected none beside a schema"):
        Log.from_table(frame, **options, schema=Bandit().schema)


def test_an_encoder_with_no_text_is_refused():
    with pytest.raises(ValueError, match="encoder: expected a column of text"):
        Log.from_table(tagged(30).drop(columns="query"), encoder="some-model")


def featured(seed, most, **columns):
    rng, rows = np.random.default_rng(seed), []
    for count in [2, most] * 200:
        features, action = rng.normal(size=(count, 2)), rng.integers(count)
        rows.append({"age": rng.normal(), "of_each": features.tolist(), "action": action})
        rows[-1] |= {"reward": features[action, 0], "propensity": 1 / count} | columns
    return Log.from_table(pd.DataFrame(rows), action_features="of_each")


@pytest.mark.parametrize(
    ("challenger", "columns"), [("Ridge", {}), ("Bandit", {}), ("default", {"tags": ["a"]})]
)
def test_a_logs_largest_k_does_not_limit_the_agent(challenger, columns):
    agent = CHALLENGERS[challenger](log := featured(0, 3, **columns))
    warm_start(agent, log)
    later = featured(1, 6, **columns)
    assert evaluate(later, agent, False).verdict == "better"
    warm_start(agent, later)
    assert (agent.learned, agent.schema.names([8])) == (800, ["8"])


def test_a_warm_started_bandit_takes_candidates_as_the_log_had_them():
    warm_start(agent := Bandit(), Log.from_table(candidates().drop(columns="hot"), group="request"))
    offer = [{"drink": drink} for drink in DRINKS.values()]
    figures = agent.explain([{"city": city} for city in DRINKS], actions=offer)
    assert [max(row, key=lambda name: row[name]["prediction"]) for row in figures] == [
        *DRINKS.values()
    ]


@pytest.mark.parametrize("other", ["item_id", None])
def test_a_price_that_tells_candidates_apart_stays_a_number(other):
    table = candidates(size=40).drop(columns="hot")
    table["cents"] = np.random.default_rng(0).permutation(900)[: len(table)]
    drinks = pd.factorize(table.pop("drink"))[0]
    log = Log.from_table(table.assign(**{other: drinks} if other else {}), group="request")
    first = log.requests.actions[0][0]
    assert first["cents"] == table["cents"][0]
    assert first["id"] == str(drinks[0] if other else table["cents"][0])
