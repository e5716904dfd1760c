"""Progressive evaluation learns a row no sooner than the agent that logged it did."""

import json

import pytest

from torchcb import Ledger, Log, SquareCB, evaluate, warm_start
from torchcb.logs import learning
from torchcb.oracles import Ridge

ROWS = [{"age": age} for age in (20, 30, 40, 70)]


def new_agent():
    log = Log({"age": [25, 35, 45, 75]}, ["a", "b"] * 2, [0, 1, 1, 0], standardize=True)
    warm_start(agent := SquareCB(Ridge(log.spec)), log)
    return agent


def serve(folder, raw, hold=True):
    """The log, and how many rewards the agent had learned at each decision."""
    learned = []
    with Ledger(agent := new_agent(), 3, folder, hold=hold) as ledger:
        for now in range(8):
            ids, decision = ledger.act(ROWS if raw else agent.schema.encode(ROWS), now=now)
            learned += [agent.learned] * len(ROWS)
            ledger.reward(ids[1:], decision.action[1:], now=now)
        ledger.advance(20)
    return folder / "log.jsonl", learned


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("hold", [True, False])
def test_a_copy_of_the_live_agent_knows_what_that_knew(tmp_path, raw, hold):
    (path, learned), copy = serve(tmp_path, raw, hold), new_agent()
    log = Log.from_file(path).under(copy.schema).in_time_order()
    progressive = learning.Progressive(copy, log)
    for row in range(len(log)):
        progressive(log[row])
        assert progressive.agent.learned == learned[row]


def test_so_it_has_no_lift(tmp_path):
    log = Log.from_file(serve(tmp_path, raw=True)[0])
    found = evaluate(log, new_agent(), False, progressive=True)
    assert found["ips"].value == pytest.approx(log.reward.mean().item(), abs=1e-4)


@pytest.mark.parametrize("raw", [True, False])
def test_a_line_that_does_not_say_was_settled_when_it_was_decided(tmp_path, raw):
    lines = list(map(json.loads, (path := serve(tmp_path, raw)[0]).read_text().splitlines()))
    for line in lines[:4]:
        del line["settled"]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert Log.from_file(path).settled[:8].tolist() == [0] * 4 + [4] * 4
    assert Log.from_file(path, time=False).settled is None


def test_it_needs_the_time_and_is_an_ordinary_column_in_other_logs():
    table = {"settled": [3, 1], "action": [0, 1], "reward": [0, 1], "propensity": [0.5, 0.5]}
    assert Log.from_table(table).schema.columns == ["settled"]
    with pytest.raises(ValueError, match="settled: expected the rows' time"):
        Log(None, [0, 1], [0, 1], settled=[1, 2])
