"""A cell gives the same tokens however it comes."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

import torchcb
from torchcb.core import Requests
from torchcb.data import Schema, encoders
from torchcb.envs import News, Table
from torchcb.sweeps.identity import Fingerprint
from torchcb.training import BanditModule
from torchcb.training.delay import Delay

ROWS = 40
LABELS = [0, 1] * (ROWS // 2)
LONG = [2**60 + row % 10 if row % 10 else None for row in range(ROWS)]
TAGS = [["a", "b", "c"][: row % 4] for row in range(ROWS)]


def bags(context):
    rows = zip(context.tokens.tolist(), context.token_values.tolist(), strict=True)
    return [sorted(pair for pair in zip(*row, strict=True) if pair[0]) for row in rows]


def played(env):
    return sorted(bags(env.draw(0, ROWS).context))


def bag(row, **kinds):
    return bags(Schema(open=True, kinds=kinds).context(Requests.of(row, ["a"])))


def requests(**columns):
    table = {"request": np.arange(ROWS) // 2, "price": np.sin(np.arange(ROWS)), "y": LABELS}
    return table | columns


@pytest.mark.parametrize(
    "cells", [pd.array(LONG, dtype="Int64"), [cell and Decimal(cell) for cell in LONG]]
)
def test_long_ids_in_a_frame_stay_apart(cells):
    env = Table(pd.DataFrame({"user_id": cells}), LABELS)
    assert played(env) == sorted(bags(env.schema.context([{"user_id": cell} for cell in LONG])))
    assert len(set(map(str, played(env)))) == 10


@pytest.mark.parametrize(
    "cells",
    [
        [2**63 - 5 + row % 10 for row in range(ROWS)],
        [f"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A1{row % 10}" for row in range(ROWS)],
    ],
)
def test_ids_in_json_stay_as_they_are_written(cells, tmp_path):
    rows = [{"user": cell, "label": label} for cell, label in zip(cells, LABELS, strict=True)]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = Table.from_file(path, kinds={"user": "id"})
    assert played(env) == sorted(bags(env.schema.context(rows)))


def test_ids_that_floats_have_rounded_are_refused():
    rounded = 2.0**60 + 1024 * (np.arange(ROWS) // 2)
    with pytest.raises(ValueError, match="'user_id': expected an id that float64 holds"):
        Table({"user_id": rounded}, LABELS)
    with pytest.raises(ValueError, match="'request': expected an id that float64 holds"):
        Table(requests(request=rounded), rewards="y", group="request")


def test_a_column_called_id_that_is_all_gaps_is_left_out():
    env = Table({"user_id": ["NA"] * ROWS, "x": np.sin(np.arange(ROWS))}, LABELS)
    assert env.left_out == ["user_id"]


@pytest.mark.parametrize("others", [{}, {"x": np.sin(np.arange(ROWS))}])
def test_lists_come_in_a_mapping_of_columns_and_in_one_row(others):
    schema = Table({"tags": TAGS} | others, LABELS).schema
    expected = bags(schema.context([{"tags": "a|b", "x": 0.5}]))
    assert bags(schema.context({"tags": ["a", "b"], "x": 0.5})) == expected
    assert bags(schema.context({"tags": [["a", "b"], []], "x": [0.5, 0]}))[:1] == expected


def test_a_bandit_reads_a_kind_as_a_table_does():
    nested = bag({"user": {"zip": 10115}}, **{"user.zip": "id"})
    assert nested == bag({"user.zip": 10115}, **{"user.zip": "id"})
    assert bag({"n": True}, n="number") == bag({"n": 1}, n="number")
    assert bag({"day": "NA"}, day="date") == [[]]
    assert bag({"day": "2024-02-01"}, day="date:%Y-%d-%m") == bag({"day": "2024-01-02"})
    assert bag({"day": "2024-01-02 00:00+00:00"}) == bag({"day": "2024-01-02"})


def test_the_one_cell_that_is_no_date_is_named():
    days = [f"2024-01-{row % 28 + 1:02}" for row in range(ROWS - 1)]
    with pytest.raises(ValueError, match=f"dates of one format, got 'soon' in row {ROWS}"):
        Table({"day": [*days, "soon"]}, LABELS)


def test_long_texts_count_towards_the_encoders_memory(monkeypatch):
    monkeypatch.setattr(encoders, "CACHE_BYTES", 100_000)
    encoded = []
    encoder = encoders.Encoder(lambda texts: encoded.extend(texts) or np.ones((len(texts), 2)))
    for letter in "abbca":
        encoder([letter * 40_000])
    assert [text[0] for text in encoded] == list("abca")


def test_a_requests_column_that_varies_under_a_schema_is_refused():
    schema = Table(requests(age=np.arange(ROWS) // 2 / 3), rewards="y", group="request").schema
    with pytest.raises(ValueError, match="'age': expected one value in each request"):
        Table(requests(age=np.arange(ROWS) / 3), rewards="y", group="request", schema=schema)


def test_a_sweep_knows_a_table_once_it_has_been_played():
    env = Table({"tags": TAGS}, LABELS)
    before = Fingerprint(env.shuffled(0)).digest
    env.draw(0, 5)
    assert Fingerprint(env.shuffled(0)).digest == before


def test_requests_are_picked_whatever_the_default_device():
    given = Requests.of([{"a": 1}, {"a": 2}], ["x"])
    with torch.device("meta"):
        assert given[[1]].rows == [{"a": 2}]
    assert given[[]].rows == []


def test_training_leaves_a_bandit_its_own_schema():
    agent = torchcb.Bandit(kinds={"quality": "id"})
    for env in (Table({"tags": TAGS}, LABELS), News(publishers=5)):
        with pytest.raises(ValueError, match="a Bandit encodes raw rows itself"):
            BanditModule(agent, env)
    assert agent.schema.kinds == {"quality": "id"}


def test_training_goes_on_only_under_the_same_candidates_and_encoder():
    texts = {"query": [f"a {row} b" for row in range(ROWS)]}
    grouped = {"rewards": "y", "group": "request"}
    pairs = {
        "mean": (
            Table(requests(), **grouped),
            Table(requests(price=np.arange(ROWS) / 3), **grouped),
        ),
        "encoder": (Table(texts, LABELS), Table(texts, LABELS, encoder=encoders.ngrams)),
    }
    for name, (env, other) in pairs.items():
        agent = torchcb.SquareCB(torchcb.oracles.Hashed(env.spec, bits=8))
        agent.schema = env.schema
        agent.learn(agent.act(env.draw(0, 1).context), [1])
        BanditModule(agent, env)
        with pytest.raises(ValueError, match=f"learned under, with {name}"):
            BanditModule(agent, other)
    with pytest.raises(ValueError, match="encoder: expected it or a schema"):
        Table(texts, LABELS, schema=env.schema, encoder=encoders.ngrams)


def test_the_uniform_baseline_plays_requests_with_tokens():
    env = Table(requests(tags=TAGS), rewards="y", group="request")
    assert torchcb.Uniform(env.spec).probs(env.draw(0, 3).context).tolist() == [[0.5, 0.5]] * 3


def test_a_delays_checkpoint_holds_the_vectors_of_names_once():
    env = Table({"query": [f"ask for {row}" for row in range(ROWS)]}, ["yes", "no"] * (ROWS // 2))
    agent, delay = torchcb.Uniform(env.spec), Delay(ROWS)
    for start in range(0, ROWS, 10):
        delay.learn(
            agent, agent.act(context := env.draw(start, start + 10).context), torch.ones(10)
        )
    (saved,) = (part["action_text"] for part in delay.state_dict()["waiting"])
    assert saved.equal(context.action_text[:1].expand(ROWS, -1, -1))
    assert saved.untyped_storage().nbytes() == saved[0].nbytes
