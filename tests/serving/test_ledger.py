import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pandas as pd
import pytest
import torch

import torchcb
from torchcb import Ledger, Log, Spec, SquareCB
from torchcb.core import generator
from torchcb.envs import Product, Sphere
from torchcb.oracles import Ridge
from torchcb.serving import database, replay

SPEC = Spec(2, 3)
X = torch.randn(1000, 2, generator=generator(0, "x"))


def ledger_in(folder=None, **options):
    return Ledger(SquareCB(Ridge(SPEC, centre=False), clip=False), 10, folder, **options)


def assert_learned_in_order(agent, decisions, rewards):
    oracle = Ridge(SPEC, centre=False)  # its fit does not depend on the batches
    for decision, reward in zip(decisions, rewards, strict=True):
        oracle.update(
            decision.context, decision.action, torch.tensor([reward], dtype=torch.float64)
        )
    assert agent.learned == len(rewards)
    torch.testing.assert_close(agent.oracle.fit.solution, oracle.fit.solution, rtol=0, atol=1e-9)


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_any_orders_repeats_expiries_restarts_and_crashes(tmp_path, seed, hold):
    rng, now, folder = random.Random(seed), 0, tmp_path / "0"
    ledger = ledger_in(folder, hold=hold, default=-1, checkpoint_every=1e9)
    made, paid, every_id = {}, {}, []
    for step in range(1, 150):
        now, event = now + rng.choice([0, 0, 1, 2]), rng.random()
        if event < 0.4:
            ids, decision = ledger.act(X[step : step + rng.randint(1, 4)], now=now)
            assert not set(ids) & set(every_id)
            made |= {id: (now, decision[row]) for row, id in enumerate(ids)}
            every_id += ids
        elif event < 0.88:
            ids = rng.choices([*every_id[-25:], "unknown"], k=rng.randint(1, 5))
            values, expected = [rng.random() for _ in ids], []
            for id, value in zip(ids, values, strict=True):
                expected.append(id in made and id not in paid and now < made[id][0] + 10)
                if expected[-1]:
                    paid[id] = value
            assert ledger.reward(ids, values, now=now) == expected
        elif event < 0.94:
            ledger.close()
            ledger = Ledger.load(folder)
        else:  # a crash leaves the files as they are, perhaps with half a line
            folder = shutil.copytree(folder, tmp_path / str(step))
            with (folder / "log.jsonl").open("a") as file:
                file.write('{"id":"torn')
            ledger.close()
            ledger = Ledger.load(folder)
    ledger.advance(now + 10)
    ledger.close()
    rewards = [paid.get(id, -1) for id in made]
    assert_learned_in_order(ledger.agent, [decision for _, decision in made.values()], rewards)
    assert (len(ledger), ledger.counts["rewarded"]) == (0, len(paid))
    rounds = [decision.context.round.item() for _, decision in made.values()]
    assert rounds == list(range(len(made)))
    assert sorted(Log.from_file(folder / "log.jsonl").reward.tolist()) == sorted(rewards)


def test_rewards_are_held_until_the_window_closes():
    ledger = ledger_in()
    ids, _ = ledger.act(X[:2], now=0)
    ledger.reward(ids[0], 1, now=9.9)
    assert ledger.agent.learned == 0
    assert ledger.reward(ids[1], 1, now=10) == [False]
    assert ledger.agent.learned == 2
    assert ledger.counts == {"rewarded": 1, "defaulted": 1, "refused": 0, "ignored": 1}


def test_a_settled_id_names_a_new_decision():
    ledger = ledger_in()
    ledger.act(X[:1], now=0, ids="a")
    ledger.advance(10)
    ledger.act(X[1:2], now=10, ids="a")
    assert ledger.reward("a", 1, now=11) == [True]


ROWS = {"age": [20, 30, 40, 70], "income": [5, 1, 2, 2]}


def trained(rows=ROWS, **options):
    log = Log(rows, ["a", "b"] * 2, [0, 1, 1, 0], standardize=True, **options)
    torchcb.warm_start(agent := SquareCB(Ridge(log.spec)), log)
    return agent


def served(agent, folder):
    with Ledger(agent, 1, folder) as ledger:
        ledger.act(agent.schema.encode(ROWS), now=0)
        ledger.advance(1)
    return folder / "log.jsonl"


@pytest.mark.parametrize(
    "options",
    [
        {"rows": dict(reversed(ROWS.items()))},
        {"rows": ROWS | {"age": [21, 30, 40, 70]}},
        {"actions": ["b", "a"]},
    ],
)
def test_its_log_refuses_an_agent_with_another_schema(tmp_path, options):
    log, other = Log.from_file(served(trained(), tmp_path))[1:], trained(**options)
    with pytest.raises(ValueError, match="a ledger's with another"):
        torchcb.evaluate(log, other)
    with pytest.raises(ValueError, match=r"schema=torchcb\.load"):
        torchcb.warm_start(other, log)
    assert other.learned == 4
    schema = torchcb.load(tmp_path / "checkpoint.pt").schema
    torchcb.warm_start(alike := trained(options.get("rows", ROWS), schema=schema), log)
    assert alike.learned == 7


def test_an_agent_with_another_schema_takes_over_no_pending_decision():
    ledger, other = Ledger(first := trained(), 1), trained(dict(reversed(ROWS.items())))
    ledger.act(ROWS, now=0)
    ledger.act(first.schema.encode(ROWS), now=0)
    with pytest.raises(ValueError, match=r"another schema; settle them first"):
        ledger.agent = other
    ledger.advance(1)
    ledger.agent = other
    assert (first.learned, ledger.agent.learned) == (12, 4)


@pytest.mark.parametrize("dimension", [3, 5])
def test_nor_does_one_that_cannot_learn_from_it(dimension):
    env, other = Sphere(3, 4), Sphere(dimension, 4)
    ledger, reduction = Ledger(SquareCB(Ridge(env.spec)), 10), torchcb.Reduction(other.spec)
    reduction.act(other.draw(0, 20).context)
    ledger.act(env.draw(0, 5).context, now=0)
    with pytest.raises(ValueError, match="cannot learn from the pending decisions"):
        ledger.agent = reduction
    ledger.advance(10)
    assert ledger.agent.learned == 5


def test_frames_and_dicts_go_by_name():
    agent = trained()
    ledger, x = Ledger(agent, 1), agent.schema.encode(ROWS)
    swapped = dict(reversed(ROWS.items()))
    for rows in (swapped, pd.DataFrame(swapped), pd.DataFrame(swapped).to_dict("records")):
        assert torch.equal(ledger.act(rows, now=0)[1].context.x, x)


def test_ids_stay_the_text_that_they_were(tmp_path):
    ids = [
        "007",
        "7",
        "7.0",
        "1e3",
        "",
        "a",
        "A",
        "a\0b",
        "a\0c",
        "\ud800",
        '},{"id":',
        "},{",
        "é'\"\n;--",
    ]
    with ledger_in(tmp_path) as ledger:
        ledger.act(X[: len(ids)], now=0, ids=ids)
    with Ledger.load(tmp_path) as ledger:
        assert all(ledger.reward(ids[::-1], range(len(ids))[::-1], now=1))
        ledger.advance(10)
    lines = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [(line["reward"], line["id"]) for line in lines] == list(enumerate(ids))


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_its_files_are_the_owners_alone(tmp_path):
    with ledger_in(tmp_path) as ledger:
        ledger.act(X[:1], now=0)
        for name in ("ledger.sqlite", "ledger.sqlite-wal", "log.jsonl", "checkpoint.pt"):
            assert (tmp_path / name).stat().st_mode & 0o777 == 0o600, name


def test_the_work_of_a_call_does_not_grow_with_the_number_pending(tmp_path, monkeypatch):
    """Work is counted in SQLite's instructions, and in the checkpoint's bytes."""
    steps, connect = [], database.connect

    def counting(path):
        (connection := connect(path)).set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def work(folder, pending):
        with ledger_in(folder) as ledger:
            ledger.act(X[:2], now=0)
            ledger.act(torch.zeros(pending, 2), now=5)
            ledger.save()
            ledger.save()
        with monkeypatch.context() as patch:
            patch.setattr(database, "connect", counting)
            steps.clear()
            with Ledger.load(folder) as ledger:
                ledger.reward(ledger.act(X[:2], now=10, ids=["a", "b"])[0], [1, 1], now=10)
                ledger.set_clock(0)
                assert len(ledger) == pending + 2
        return len(steps), (folder / "checkpoint.pt").stat().st_size

    assert work(tmp_path / "a", 10) == work(tmp_path / "b", 10_000)


@pytest.mark.parametrize("on_disk", [True, False])
def test_the_database_stops_growing_though_no_checkpoint_is_due(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(replay, "BACKLOG", 100_000)
    with ledger_in(tmp_path if on_disk else None, checkpoint_every=1e9) as ledger:
        pages = []
        for now in range(100):
            ledger.act(X[:100], now=now)
            pages += ledger._store.connection.execute("PRAGMA page_count").fetchone()
    assert pages[-1] <= 1.1 * pages[30]


def test_logs_of_two_schemas_cannot_be_joined(tmp_path):
    first = served(trained(), tmp_path / "a")
    second = served(trained(actions=["b", "a"]), tmp_path / "b")
    first.write_text(first.read_text() + second.read_text())
    with pytest.raises(ValueError, match="in row 5; the rows are encoded in different ways"):
        Log.from_file(first)


def test_at_its_cap_it_refuses_and_never_evicts():
    ledger = ledger_in(capacity=3, hold=False)
    ids, _ = ledger.act(X[:2], now=0)
    with pytest.raises(ValueError, match="at most 3 pending decisions, got 2 and 2 more"):
        ledger.act(X[:2], now=1)
    assert ledger.agent.rounds == 2
    assert ledger.reward(ids[0], 1, now=2) == [True]
    ledger.act(X[:2], now=3)
    assert len(ledger) == 3


def test_refused_calls_change_nothing():
    ledger = ledger_in()
    assert ledger.act(X[:2], now=0, ids=[7, "b"])[0] == ["7", "b"]
    for call, message in (
        (lambda: ledger.act(X[:1], now=50, ids="b"), "got 'b' again"),
        (lambda: ledger.act(X[:2], now=50, ids=["c", "c"]), "got 'c' again"),
        (lambda: ledger.act(X[:2], now=50, ids=["c"]), "each of 2 rounds"),
        (lambda: ledger.act(X[:1, :1], now=50), "x: expected shape"),
        (lambda: ledger.reward([7, "b"], [1, torch.nan], now=50), "got nan in row 1"),
        (lambda: ledger.reward([7.0], [1], now=50), "texts or whole numbers"),
        (lambda: ledger.advance(torch.inf), "now: expected a finite"),
        (lambda: ledger.advance(datetime.now()), "now: expected a finite number, got datetime"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert (len(ledger), ledger.agent.rounds) == (2, 2)
    assert ledger.reward([7, "b"], [1, 1], now=1) == [True, True]


def test_a_reward_that_the_agent_refuses_blocks_no_other(caplog):
    spec = Spec(2, 3, reward_range=(0, 1), horizon=100)
    ledger = Ledger(SquareCB(Ridge(spec), gamma="theorem"), 10)
    ledger.reward(ledger.act(X[:5], now=0)[0], [0, 1, 7, 1, 0], now=1)
    ledger.advance(10)
    assert (ledger.agent.learned, ledger.counts["refused"], len(ledger)) == (4, 1, 0)
    assert "got 7.0" in caplog.text


def test_an_interrupted_update_is_never_saved(tmp_path, monkeypatch):
    def interrupted(*_):
        ledger.agent.learned += 1
        raise KeyboardInterrupt

    with ledger_in(tmp_path, checkpoint_every=0) as ledger:
        ledger.act(X[:5], now=0)
        monkeypatch.setattr(ledger.agent, "learn", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ledger.advance(10)
        with pytest.raises(ValueError, match="was interrupted"):
            ledger.advance(11)
    with Ledger.load(tmp_path) as ledger:
        ledger.advance(10)
    assert ledger.agent.learned == len(Log.from_file(tmp_path / "log.jsonl")) == 5


def test_a_folder_whose_oracle_keeps_raising_can_be_opened(tmp_path, monkeypatch):
    def faulty(oracle, context, action, reward):
        absorb(oracle, context, action, reward)
        if (reward == 7).any():
            raise RuntimeError("seven")

    absorb, healthy = Ridge.absorb, SquareCB(Ridge(Spec(2, 3)))
    monkeypatch.setattr(Ridge, "absorb", faulty)
    with Ledger(SquareCB(Ridge(healthy.spec)), 10, tmp_path) as ledger:
        ids, decision = ledger.act(X[:3], now=0)
        ledger.reward([*ids, *ledger.act(X[:1], now=5)[0]], [1, 7, 0, 7], now=5)
        with pytest.raises(RuntimeError, match="seven"):
            ledger.advance(10)
    with pytest.raises(ValueError, match=r"RuntimeError\('seven'\).*skip_errors=True"):
        Ledger.load(tmp_path)
    with Ledger.load(tmp_path, skip_errors=True) as ledger:
        ledger.advance(15)
    with Ledger.load(tmp_path) as ledger:
        assert (ledger.agent.learned, ledger.counts["refused"]) == (2, 2)
    healthy.learn(decision[[0, 2]], [1, 0])
    found, expected = (agent.oracle(decision.context) for agent in (ledger.agent, healthy))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert Log.from_file(tmp_path / "log.jsonl").reward.tolist() == [1, 7, 0, 7]


def test_a_folder_has_one_ledger(tmp_path):
    with ledger_in(tmp_path) as ledger:
        ledger.act(X[:1], now=0)
        ledger.advance(10)
        with pytest.raises(ValueError, match="another ledger is open"):
            Ledger.load(tmp_path)
    with pytest.raises(ValueError, match=r"call Ledger\.load"):
        ledger_in(tmp_path)
    assert torchcb.load(tmp_path / "checkpoint.pt").learned == 1
    (tmp_path / "log.jsonl").write_text("{")
    with pytest.raises(ValueError, match="bytes that the ledger wrote"):
        Ledger.load(tmp_path)


def test_a_start_that_fails_leaves_the_folder_free(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        with pytest.raises(OSError, match="no space") as failure:
            ledger_in(tmp_path)
    ledger_in(tmp_path).close()
    del failure  # until here it kept the first ledger, and any lock of its, alive


def test_a_reward_for_another_ledgers_decision_matches_nothing():
    ids, _ = ledger_in().act(X[:2], now=0)
    restarted = ledger_in()
    restarted.act(X[2:4], now=1)
    assert restarted.reward(ids, [1, 1], now=2) == [False, False]


def test_a_changing_catalogue_is_logged_and_read_back(tmp_path, device):
    agent, decisions = SquareCB(Ridge(Spec(2, None, 2))).to(device), []
    with Ledger(agent, 10, tmp_path) as ledger:
        for items, mask in ((X[:2], None), (X[:4], [True, False, True, True]), (X[5:8], None)):
            decisions.append(ledger.act(X[:2], items, mask, now=0)[1].to("cpu"))
        ledger.advance(10)
    log = Log.from_file(tmp_path / "log.jsonl")
    assert log.spec == agent.spec
    assert log.mask[::2].int().tolist() == [[1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 1, 0]]
    assert torch.equal(log.context.x, X[:2].repeat(3, 1).double())
    assert torch.equal(log.action_features[4, :3], X[5:8].double())
    assert torch.equal(log.propensity, torch.cat([each.propensity for each in decisions]))
    assert torchcb.evaluate(log, "uniform").mean_weight == pytest.approx(1)


@pytest.mark.parametrize(
    ("env", "kind"), [(Sphere(3, 4), torchcb.Reduction), (Product(), torchcb.ProductReduction)]
)
def test_a_reductions_extras_survive_a_restart(tmp_path, env, kind):
    direct, rounds = kind(env.spec), env.draw(0, 20)
    with Ledger(kind(env.spec), 10, tmp_path) as ledger:
        ids, decision = ledger.act(rounds.context, now=0)
    reward = env.play(rounds, decision.action).reward
    with Ledger.load(tmp_path) as ledger:
        ledger.reward(ids, reward, now=1)
        ledger.advance(10)
    direct.learn(direct.act(rounds.context), reward)
    torch.testing.assert_close(ledger.agent.state_dict(), direct.state_dict(), equal_nan=True)


def test_threads_may_share_a_ledger():
    ledger = ledger_in(hold=False)

    def serve(row):
        return ledger.reward(ledger.act(X[row : row + 1], now=0)[0], 1, now=0)

    with ThreadPoolExecutor(4) as pool:
        assert all(counted == [True] for counted in pool.map(serve, range(100)))
    assert ledger.agent.learned == 100


def test_a_fresh_process_serves_raw_rows_without_lightning_or_duckdb(tmp_path):
    rows = {"age": [20, 30, None, 60] * 50, "city": ["Oslo", "Lima", "Lima", "Oslo"] * 50}
    env = torchcb.envs.Table(rows, ["tea", "cola", "cola", "tea"] * 50)
    torchcb.train(SquareCB(Ridge(env.spec)), env, out=tmp_path, batch_size=50, device="cpu")
    script = f"""
import sys, torchcb
agent = torchcb.load({str(tmp_path / "checkpoint.pt")!r})
rows = [("Lima", 25), ("Oslo", None), ("Rome", None)]
x = agent.schema.encode([dict(city=city, age=age) for city, age in rows])
ids, decision = torchcb.Ledger(agent, 1).act(x, now=0)
print(agent.schema.names(decision.probs.argmax(1))[:2], len(ids))
print([name for name in ("lightning", "duckdb", "pandas") if name in sys.modules])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.splitlines() == ["['cola', 'tea'] 3", "[]"], printed.stderr
