"""What cannot fit in memory is refused with its size, and what need not be held is not."""

import duckdb
import numpy as np
import pytest
import torch

from torchcb import Ledger, Log, Spec, Uniform, evaluate
from torchcb.core import memory
from torchcb.data import Schema, database
from torchcb.envs import Table

ROWS = 2000


@pytest.fixture
def small_machine(monkeypatch):
    for module in (memory, database):
        monkeypatch.setattr(module, "memory_limit", lambda: 10 * 8 * ROWS)


@pytest.mark.parametrize("name", ["file.csv", "file.csv.gz", "file.parquet", "file.jsonl"])
def test_a_file_counts_by_the_columns_that_are_read(name, tmp_path, small_machine):
    features = ", ".join(f"{k} AS x{k}" for k in range(10))
    rows = f"SELECT {features}, range % 2 AS action, 1 AS reward FROM range({ROWS})"
    duckdb.connect().execute(f"COPY ({rows}) TO '{(path := tmp_path / name)}'")
    with pytest.raises(ValueError, match="2,000 rows of 12 columns would need"):
        Table.from_file(path, "action")
    with pytest.raises(ValueError, match="2,000 rows of 12 columns would need"):
        Log.from_file(path, propensity=None)
    assert len(Log.from_file(path, propensity=None, features=["x1"])) == ROWS
    assert Table.from_file(path, "action", drop=["x1", "x2", "x3"]).length == ROWS


def test_a_text_counts_by_its_length(tmp_path, small_machine):
    rows = f"SELECT 1 AS x, repeat('a', 100) AS words, range % 2 AS label FROM range({ROWS})"
    duckdb.connect().execute(f"COPY ({rows}) TO '{(path := tmp_path / 'file.parquet')}'")
    with pytest.raises(ValueError, match="2,000 rows of 3 columns would need"):
        Table.from_file(path)
    assert Table.from_file(path, drop=["words"]).length == ROWS


def test_columns_in_memory_and_their_expansion(small_machine):
    numbers, action = {f"x{k}": np.ones(ROWS) for k in range(11)}, np.arange(ROWS) % 100
    with pytest.raises(ValueError, match="2,000 rows of 11 columns would need"):
        Table(numbers, action)
    table = Table({"kind": action}, action, categorical=["kind"])
    assert table.draw(0, 10).context.x.shape == (10, 100)
    with pytest.raises(ValueError, match="2,000 rows of 100 features would need"):
        table.draw(0, ROWS)
    with pytest.raises(ValueError, match="2,000 rounds of 100 actions would need"):
        Table(np.ones((ROWS, 1)), action).draw(0, ROWS)


def test_one_long_list_among_short_ones(small_machine):
    probs = np.array([[1.0]] * (ROWS - 1) + [[0.01] * 100], dtype=object)
    table = {"action": np.zeros(ROWS), "reward": np.zeros(ROWS), "probs": probs}
    with pytest.raises(ValueError, match=r"'probs': .* shape \(2000, 100\) would need"):
        Log.from_table(table, propensity=None, probs="probs")


def test_a_ledger_that_outgrows_memory_keeps_what_it_has(small_machine):
    ledger = Ledger(Uniform(Spec(1, 1000)), 10)
    ledger.act(torch.ones(10, 1), now=0)
    with pytest.raises(ValueError, match="110 pending decisions would need"):
        ledger.act(torch.ones(100, 1), now=0)
    assert len(ledger) == 10


def test_no_matrix_is_made_of_chosen_actions_or_of_a_row_that_all_share():
    action, chance = np.array(["a", "b", "b", "a"]), [0.5] * 4
    log = Log(
        None, action, [1, 2, 3, 4], chance, target=list("abaa"), model=[5, 6], time=[3, 2, 1, 0]
    )
    log = log.in_time_order().under(Schema(actions=["b", "a"]))
    assert (log.target, log.chosen.tolist()) == (None, [1, 1, 0, 1])
    assert (log.model.stride(0), log.model.tolist()) == (0, [[6, 5]] * 4)
    assert evaluate(log)["ips"].value == 3.5
