"""Slates and continuous actions in a ledger."""

import math
import shutil

import pytest
import torch

from torchcb import Bandit, Ledger, LinUCB, Log, SquareCB, envs, evaluate, warm_start
from torchcb.oracles import Ridge
from torchcb.serving.journal import parse_line
from torchcb.serving.pending import unpack

OFFERS = [["a", "b", "c"], ["d", "b"]]
ROWS = [{"user": "u1"}, {"user": "u2"}]


def test_each_place_has_its_reward_and_its_line(tmp_path, events):
    with Ledger(Bandit(), 10, tmp_path, dashboard=True) as ledger:
        ids, decision = ledger.act(ROWS, actions=OFFERS, slots=2, now=0)
        (alone,), _ = ledger.act(ROWS[0], actions=OFFERS[0], now=0)
        for id, reward in ((ids[0], 1), (alone, [1, 0]), ([alone], [[1]])):
            with pytest.raises(ValueError, match="slate"):
                ledger.reward(id, reward, now=1)
        assert ledger.reward(ids[0], [0, 2], now=1) == [True, True]
        assert ledger.reward(ids, [3, 4], place=1, now=1) == [False, True]
        ledger.advance(20)
        assert (ledger.agent.rounds, ledger.agent.learned) == (3, 5)
    log = Log.from_file(tmp_path / "log.jsonl")
    assert (log.reward.tolist(), log.position.tolist()) == ([0, 2, 0, 4, 0], [0, 1, 0, 1, 0])
    assert log.propensity[:4].tolist() == decision.propensity.flatten().tolist()
    found = evaluate(log, Bandit(), False)
    assert (found.clusters, found.mean_weight) == (3, pytest.approx(1))
    assert "examination/place_1" in events(tmp_path)


@pytest.mark.parametrize("env", [envs.Ranking(), envs.Pricing()], ids=["slates", "interval"])
def test_a_crash_loses_nothing_and_exploring_is_in_the_log(env, tmp_path):
    agent = SquareCB(Ridge(env.spec))
    with Ledger(agent, 1, tmp_path / "live", explore=0.5, checkpoint_every=600) as ledger:
        for now in range(5):
            rounds = env.draw(300 * now, 300 * now + 300)
            ids, decision = ledger.act(rounds.context.x, slots=env.slots, now=now)
            assert all(ledger.reward(ids, env.play(rounds, decision.action).reward, now=now))
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
        with Ledger.load(tmp_path / "crashed") as loaded:
            torch.testing.assert_close(
                loaded.agent.state_dict(), agent.state_dict(), rtol=0, atol=0
            )
    log = Log.from_file(tmp_path / "live" / "log.jsonl")
    assert (len(log), log.interval) == (1200 * (env.slots or 1), env.spec.interval)
    assert evaluate(log, "uniform").mean_weight == pytest.approx(1, abs=0.1)


def test_a_line_gives_its_place_back(tmp_path):
    agent = SquareCB(Ridge(envs.Ranking().spec))
    with Ledger(agent, 1, tmp_path) as ledger:
        ledger.act(torch.zeros(1, 4), now=0)
        ledger.act(torch.ones(1, 4), slots=2, now=0)
        ledger.advance(5)
    path = tmp_path / "log.jsonl"
    assert Log.from_file(path).position.tolist() == [0, 0, 1]
    batch, _ = parse_line(path.read_bytes().splitlines()[-1], 0)
    assert unpack(batch.layout, batch.records).extras["place"].tolist() == [1]


@pytest.mark.parametrize("named", [True, False])
def test_an_unseen_place_teaches_nothing_wherever_its_line_goes(named, tmp_path):
    def fresh():
        return Bandit() if named else SquareCB(Ridge(envs.Ranking().spec))

    asked = {"x": ROWS, "actions": OFFERS[0]} if named else {"x": torch.ones(2, 4)}
    with Ledger(fresh(), 10, tmp_path / "live", checkpoint_every=600, dashboard=True) as ledger:
        (alone, _), _ = ledger.act(**asked, now=0)
        ids, _ = ledger.act(**asked, slots=3, now=0)
        for place in (None, 0):
            with pytest.raises(ValueError, match="reward: "):
                ledger.reward(alone, None, place=place, now=1)
        assert ledger.reward(ids[0], [0.1, None, None], now=1) == [True] * 3
        assert ledger.reward(ids, [None, None], place=0, now=1) == [False, True]
        assert ledger.reward(ids[0], 2, place=1, now=2) == [True]
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with Ledger.load(tmp_path / "crashed") as loaded:
        loaded.advance(20)
        assert [loaded.status[name] for name in ("learned", "refused", "reward")] == [6, 0, 2.1]
    log = Log.from_file(path := tmp_path / "crashed" / "log.jsonl")
    assert log.reward.tolist() == [0, 0, 0.1, 2, 0, 0, 0, 0]
    assert (~log.seen).nonzero().flatten().tolist() == [4, 5]
    assert math.isnan(parse_line(path.read_bytes().splitlines()[4], 0)[0].rewards[0])
    warm_start(agent := fresh(), log)
    assert agent.learned == 6


def test_an_agent_that_knows_no_positions_takes_no_slates_over():
    spec = envs.Ranking().spec
    with Ledger(SquareCB(Ridge(spec)), 10) as ledger:
        _, decision = ledger.act(torch.ones(1, 4), slots=2, now=0)
        with pytest.raises(ValueError, match="LinUCB cannot learn from slates"):
            ledger.agent = LinUCB(spec)
    with pytest.raises(ValueError, match="LinUCB cannot learn from slates"):
        LinUCB(spec).learn(decision, [[1, 0]])
