"""Decisions among named actions, which the ledger keeps and logs as raw requests."""

import json
import shutil

import pandas as pd
import pytest
import torch

import torchcb
from torchcb import Bandit, Ledger, Log, SquareCB
from torchcb.oracles import Ridge
from torchcb.serving import padding

ROWS = [{"user": "u7", "tags": ["a", "b"], "hour": 14}, {"user": '},{"id":\n\ud83d', "hour": None}]
OFFERS = [["app", 7], [{"id": "a1", "topic": "sport"}, {"id": "a2"}, {"price": 2.5}]]
TABLE = {"age": [20, 30, 40, 70], "income": [5, 1, 2, 2]}


def trained(rows=TABLE):
    log = Log(rows, ["a", "b"] * 2, [0, 1, 1, 0], standardize=True)
    torchcb.warm_start(agent := SquareCB(Ridge(log.spec)), log)
    return agent


def lines(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_same(agent, other):
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_log_has_each_request_as_it_came(tmp_path):
    with Ledger(Bandit(), 10, tmp_path) as ledger:
        ids, decision = ledger.act(ROWS, actions=OFFERS, now=3)
        ledger.reward(ids[1], 2.5, now=4)
        ledger.advance(13)
    for row, line in enumerate(lines(tmp_path)):
        assert line == {
            "id": ids[row],
            "time": 3,
            "settled": 13,
            "torchcb_log": 2,
            "reward": [0, 2.5][row],
            "action": decision.action[row].item(),
            "name": decision.names[row],
            "propensity": decision.propensity[row].item(),
            "probs": decision.probs[row, : 2 + row].tolist(),
            "context": ROWS[row],
            "actions": OFFERS[row],
        }


def test_it_learns_what_the_agent_alone_would_also_through_a_kill(tmp_path):
    direct = Bandit()
    with Ledger(Bandit(), 1, tmp_path / "live") as ledger:
        for now in range(4):
            ledger.reward(ledger.act(ROWS, actions=OFFERS, now=now)[0], [1, now % 2], now=now)
            direct.learn(direct.act(ROWS, actions=OFFERS), [1, now % 2])
        folder = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with Ledger.load(folder) as again:
        again.advance(4)
    assert_same(again.agent, direct)


def test_requests_of_different_sizes_are_learned_together_but_a_vast_one_apart(monkeypatch):
    monkeypatch.setattr(padding, "CELLS", 40)
    monkeypatch.setattr(padding, "BYTES", 4000)
    ledger, shapes = Ledger(agent := Bandit(), 1), []
    for count in (2, 5, 3, 30, 4, 2):
        ledger.act({}, actions=range(count), now=0)
    ledger.act({"tags": list(range(200))}, actions=range(2), now=0)
    monkeypatch.setattr(agent, "update", lambda decision, _: shapes.append(decision.probs.shape))
    ledger.advance(1)
    assert shapes == [(3, 5), (1, 30), (2, 4), (1, 2)]


def test_columns_may_join_while_an_action_has_yet_to_be_played():
    ledger = Ledger(Bandit(), 1)
    for now in range(6):
        rows = [{f"c{column}": row / 7 for column in range(1 + now)} for row in range(10)]
        ledger.reward(ledger.act(rows, actions=["a", "b"], now=now)[0], [0, 1] * 5, now=now)
    assert ledger.agent.learned == 50


def test_text_vectors_are_not_stored():
    ledger = Ledger(Bandit(encoder=lambda texts: torch.ones(len(texts), 5000)), 1)
    _, decision = ledger.act({"text": "where is my new card"}, actions=["lost card", "fee"], now=0)
    assert decision.context.text.shape == (1, 5000)
    assert len(ledger._store.samples()[0].records[0]) < 200


@pytest.mark.parametrize(
    "form", [dict, pd.DataFrame, lambda table: pd.DataFrame(table).to_dict("records")]
)
def test_a_tables_agent_logs_raw_rows_with_its_own_actions(tmp_path, form):
    table = TABLE | {"unused": list("wxyz")}
    with Ledger(trained(), 1, tmp_path) as ledger:
        _, decision = ledger.act(form(table), now=0)
        ledger.advance(1)
    assert torch.equal(decision.probs, trained().probs(TABLE))
    assert [line["context"] for line in lines(tmp_path)] == pd.DataFrame(table).to_dict("records")
    assert [(line["actions"], line["name"]) for line in lines(tmp_path)] == [
        (["a", "b"], name) for name in decision.names
    ]


def test_a_new_name_needs_no_checkpoint_and_survives_a_kill(tmp_path, monkeypatch):
    with Ledger(agent := trained(), 1, tmp_path / "live") as ledger:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "save", None)
            ledger.act(agent.schema.encode(TABLE), mask=[True, False], now=0)
            ledger.act({"age": 1, "income": 2}, actions=["c", "a"], now=0)
            ledger.act({"age": 1, "income": 2}, actions=["d"], now=1)
        folder = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with Ledger.load(folder) as again:
        assert (again.agent.schema.actions, again.agent.learned) == (list("abcd"), 9)
        assert_same(again.agent, agent)


@pytest.mark.parametrize("successor", [Bandit, lambda: trained(dict(reversed(TABLE.items())))])
def test_a_successor_with_another_schema_learns_the_pending_decisions(successor):
    ledger = Ledger(trained(), 1)
    ledger.act(TABLE, now=0)
    ledger.agent = other = successor()
    before = other.learned
    ledger.advance(1)
    assert other.learned == before + 4


def test_a_successor_that_forgets_goes_on_learning_though_it_has_played_fewer_rounds():
    ledger = Ledger(Bandit(), 1)
    ledger.agent.rounds = 10**6
    ledger.reward(ledger.act([{}] * 2, actions=["a", "b"], now=0)[0], [0, 1], now=0)
    ledger.agent = Bandit(half_life=1000)
    for now in range(1, 6):
        ids, decision = ledger.act([{}] * 40, actions=["c", "d"], now=now)
        ledger.reward(ids, decision.action, now=now)
    (figures,) = ledger.agent.explain({}, actions=["c", "d"])
    assert figures["d"]["prediction"] - figures["c"]["prediction"] > 0.5


def test_one_that_needs_a_column_which_they_lack_is_refused():
    ledger = Ledger(Bandit(), 1)
    ledger.act({"age": 3}, actions=["a", "b"], now=0)
    with pytest.raises(ValueError, match=r"cannot learn from the pending decisions .*income"):
        ledger.agent = trained()


def test_a_copy_whose_log_is_ahead_of_its_database_learns_each_line_once(tmp_path):
    with Ledger(Bandit(), 1, tmp_path / "live") as ledger:
        ledger.act(ROWS, actions=OFFERS, now=0)
        folder = shutil.copytree(tmp_path / "live", tmp_path / "copy")
        ledger.act(ROWS, actions=OFFERS, now=0)
        ledger.advance(1)
    shutil.copy(tmp_path / "live" / "log.jsonl", folder)
    with Ledger.load(folder) as again:
        again.advance(1)
    assert (again.agent.learned, again.agent.rounds, len(lines(folder))) == (4, 4, 4)


def test_a_whole_number_that_no_float_holds_is_refused():
    with pytest.raises(ValueError, match="expected finite numbers"):
        Ledger(trained(), 1).act({"age": 10**400, "income": 1})


def test_a_request_with_no_actions_gets_only_the_tables_own_also_after_a_restart(tmp_path):
    row = {"age": 1, "income": 2}
    with Ledger(trained(), 1, tmp_path) as ledger:
        ledger.decide(row, ["c"], now=0)
        ledger.decide(row, ["d", "a"], now=0)
    with Ledger.load(tmp_path) as ledger:
        ledger.decide(row, now=0)
        ledger.advance(1)
    assert ledger.agent.schema.actions == list("abcd")
    assert lines(tmp_path)[-1]["actions"] == ["a", "b"]


def test_an_action_with_no_name_is_refused_though_its_place_is_a_known_name():
    agent, row = trained(), {"age": 1, "income": 2}
    agent.act(row, actions=[0, 1])
    for call in (agent.act, agent.probs):
        with pytest.raises(ValueError, match="expected a name under 'id'"):
            call(row, actions=[{"price": 3}, {"price": 4}])


def test_act_refuses_an_id_that_decide_remembers():
    ledger = Ledger(Bandit(), 1)
    ledger.decide({}, ["a", "b"], ids="k", now=0)
    ledger.advance(5)
    with pytest.raises(ValueError, match="got 'k' again"):
        ledger.act({}, actions=["c", "d"], ids="k", now=5)


def test_a_longer_window_reopens_none_that_closed_while_the_ledger_was_down(tmp_path, monkeypatch):
    wall = [1.8e9]
    monkeypatch.setattr("time.time", lambda: wall[0])
    with Ledger(Bandit(), 10, tmp_path) as ledger:
        ledger.decide({}, ["a", "b"], ids="closed")
        wall[0] += 8
        ledger.decide({}, ["a", "b"], ids="open")
    wall[0] += 5
    with Ledger.load(tmp_path) as ledger:
        ledger.configure(window=600, default=-1)
        wall[0] += 100
        assert ledger.reward(["closed", "open"], [1, 1]) == [False, True]
    assert [(line["id"], line["reward"]) for line in lines(tmp_path)] == [("closed", 0)]


def test_a_new_window_lets_no_simulated_time_pass():
    ledger = Ledger(Bandit(), 10)
    ledger.decide({}, ["a", "b"], now=0)
    ledger.configure(window=20)
    assert len(ledger) == 1
