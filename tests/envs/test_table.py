import hashlib
import io
import json
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

import torchcb
from torchcb.envs import Table
from torchcb.testing import check_env

CLEAN = """\
size,colour,same,label
1.5,red,7,cat
,blue,7,dog
4.5,,7,cat
3,red,7,emu
"""
#: size, same, whether size is missing, and then red, blue and no colour.
Z = 1.5**0.5
ENCODED = [
    ([-Z, 0, 0, 1, 0, 0], [1, 0, 0]),
    ([0, 0, 0, 1, 0, 0], [0, 0, 1]),
    ([0, 0, 1, 0, 1, 0], [0, 1, 0]),
    ([Z, 0, 0, 0, 0, 1], [1, 0, 0]),
]


@pytest.fixture
def load(tmp_path):
    def load(contents, name="table.csv", **options):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return Table.from_file(tmp_path / name, **options)

    return load


def assert_clean(table):
    rounds = table.draw(0, table.length)
    rows = sorted(torch.cat([rounds.context.x, rounds.rewards], 1).tolist())
    np.testing.assert_allclose(rows, [x + rewards for x, rewards in ENCODED], atol=1e-6)
    assert table.action_names == ["cat", "dog", "emu"]


def test_a_file_is_encoded_as_worked_by_hand(load):
    assert_clean(load(CLEAN))


def test_parquet_frames_and_arrays_give_the_same(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    duckdb.from_df(frame).write_parquet(str(tmp_path / "table.parquet"))
    assert_clean(Table.from_file(tmp_path / "table.parquet"))
    labels = frame.pop("label")
    for features in (frame, frame.convert_dtypes(), frame.to_numpy(), frame.to_dict("list")):
        assert_clean(Table(features, labels))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace("4.5", "inf"), "'size': expected a finite number"),
        (CLEAN.replace("dog", ""), "'label': expected a label, got an empty cell in row 2"),
        ("x,label\n" + "".join(f"1,{i / 7}\n" for i in range(500)), "got 500 in 500 rows"),
    ],
    ids=["infinity", "no label", "no classes"],
)
def test_a_file_that_cannot_be_played_gets_a_message_with_the_cause(contents, message, load):
    with pytest.raises(ValueError, match=message):
        load(contents)


def test_a_frames_answers_never_become_features():
    frame = pd.read_csv(io.StringIO(CLEAN))
    assert_clean(Table(frame, frame["label"]))
    assert_clean(Table(frame, "label"))
    frame = pd.DataFrame({"x": pd.Categorical([10, 20, 30]), "a": [0, 1, 0], "b": [1, 0, 0]})
    assert Table(frame, rewards=frame[["a", "b"]]).schema.categories == {"x": ["10", "20", "30"]}
    assert Table(frame, rewards=frame[["a", "b"]]).spec.features == 3


def test_columns_can_be_dropped_or_read_as_categories(load):
    table = load(CLEAN.replace("4.5", "4+"), drop=["colour", "same"], categorical=["size"])
    assert table.draw(0, 4).context.x.sum(0).tolist() == [1, 1, 1, 1]


def test_a_column_of_rewards_for_each_action(load):
    table = load("x,a,b\n1,-2,5\n1,3,0.5\n", rewards=["b", "a"])
    assert (table.spec.features, table.spec.reward_range) == (1, (-2, 5))
    outcome = table.play(table.draw(0, 2), torch.tensor([0, 0]))
    assert (outcome.reward.sum(), outcome.regret.sum()) == (5.5, 2.5)
    with pytest.raises(ValueError, match="'b': expected a reward, got an empty cell in row 2"):
        load("x,a,b\n1,-2,5\n1,3,\n", rewards=["a", "b"])


def test_each_pass_plays_each_row_once_in_a_new_order():
    rows = np.arange(50)
    table = Table(rows[:, None], rows % 3, passes=2)
    rounds = table.draw(0, 100)
    first, second = rounds.context.x.view(2, 50).tolist()
    assert sorted(first) == sorted(second) == rows.tolist()
    assert rows.tolist() != first != second
    assert torch.equal(rounds.rewards.argmax(1), rounds.context.x[:, 0] % 3)
    with pytest.raises(ValueError, match="rounds 0 to 100"):
        table.draw(99, 101)


def test_a_shuffled_table_plays_as_one_made_with_that_seed():
    table = Table.digits(seed=1)
    before = table.draw(0, 20).context.x
    twin = table.shuffled(7)
    assert torch.equal(twin.draw(0, 20).context.x, Table.digits(seed=7).draw(0, 20).context.x)
    assert torch.equal(table.draw(0, 20).context.x, before)
    with pytest.raises(ValueError, match="seed"):
        table.shuffled(-1)


def test_tables_conform():
    check_env(Table.digits)
    check_env(lambda: Table(np.eye(30), rewards=np.eye(30)[:, :4], passes=4))


def test_an_openml_data_set(monkeypatch, tmp_path):
    """scikit-learn's own client and parser run, on canned answers."""
    kinds = {"size": "numeric", "colour": "{1,2}", "same": "numeric", "kind": "{cat,dog,emu}"}
    arff = "@relation pets\n" + "".join(f"@attribute {n} {kind}\n" for n, kind in kinds.items())
    arff += "@data\n1.5,1,7,cat\n?,2,7,dog\n4.5,?,7,cat\n3,1,7,emu\n"
    description = {"id": 9, "name": "pets", "version": 1, "status": "active", "format": "ARFF"}
    description |= {"url": "http://127.0.0.1/pets.arff", "file_id": 9, "description": ""}
    description |= {"md5_checksum": hashlib.md5(arff.encode()).hexdigest()}
    features = [
        {
            "index": index,
            "name": name,
            "data_type": kind if kind == "numeric" else "nominal",
            "is_target": str(name == "kind").lower(),
            "is_ignore": "false",
            "is_row_identifier": "false",
            "number_of_missing_values": 0,
        }
        for index, (name, kind) in enumerate(kinds.items())
    ]
    answers = {
        "features/9": json.dumps({"data_features": {"feature": features}}),
        "qualities/9": json.dumps({"data_qualities": {"quality": []}}),
        "data/9": json.dumps({"data_set_description": description}),
        ".arff": arff,
    }

    def urlopen(request):
        text = next(text for end, text in answers.items() if request.full_url.endswith(end))
        response = io.BytesIO(text.encode())
        response.info = dict
        return response

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", urlopen)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    assert_clean(Table.from_openml(9))


def test_long_ids_stay_apart_as_labels(load):
    ids = [2**60, 2**60 + 1, 2**60 + 5000]
    assert Table(np.eye(3), ids).action_names == list(map(str, ids))
    assert load("x,label\n" + "".join(f"1,{id}\n" for id in ids)).spec.actions == 3
    assert load("x,label\n" + "".join(f"1,{1000 * id}\n" for id in ids)).spec.actions == 3
    with pytest.raises(ValueError, match="float64 holds exactly"):
        Table(np.eye(3), list(map(float, ids)))


def test_a_missing_value_is_missing_in_a_list_of_texts_and_in_a_masked_array():
    with pytest.raises(ValueError, match="a label, got an empty cell in row 2"):
        Table(np.eye(3), ["a", np.nan, "b"])
    schema = Table({"c": ["a", None, "1"]}, [0, 1, 2]).schema
    assert torch.equal(schema.encode([{"c": "a"}, {"c": np.nan}, {"c": 1.0}]), torch.eye(3))
    masked = np.ma.masked_equal([[1.0], [-999], [3]], -999)
    assert Table(masked, [0, 1, 2]).schema.gaps == [0]


def test_scales_come_from_every_row():
    amount = np.tile([0.0, 6.0, 0.0], 15_000)
    gappy = np.tile([np.nan, 1.0, 3.0], 15_000)
    schema = Table({"amount": amount, "gappy": gappy, "same": amount * 0 + 0.1}, amount > 0).schema
    assert schema.mean == [2, 2, 0.1]
    assert schema.deviation == pytest.approx([8**0.5, 1, 1])


def test_a_table_plays_with_the_scales_of_its_schema():
    table = Table({"x": [0.5, 0.5]}, ["a", "b"])
    table.schema = replace(table.schema, mean=[0.0], deviation=[0.25])
    assert table.draw(0, 2).context.x.tolist() == [[2], [2]]


def test_a_resumed_run_keeps_the_scales_that_it_began_with(tmp_path):
    first, second = (Table({"x": [0.5, 1.5] * 10}, ["a", "b"] * 10) for _ in range(2))
    first.schema = replace(first.schema, mean=[0.0], deviation=[0.25])
    for table, rounds in ((first, 10), (second, 20)):
        agent = torchcb.Uniform(table.spec)
        torchcb.train(agent, table, rounds, tmp_path, device="cpu", resume=True)
    assert agent.schema == torchcb.load(tmp_path / "checkpoint.pt").schema == first.schema
    assert second.draw(0, 20).context.x.unique().tolist() == [2, 6]


def test_a_formula_error_is_no_label():
    with pytest.raises(ValueError, match="got '#VALUE!' in row 2; mend the spreadsheet's formula"):
        Table(np.eye(3), ["a", "#VALUE!", "b"])
    assert Table(np.eye(3), ["#1", "#f00", "#wow!"]).spec.actions == 3


def test_what_may_be_a_mistake_or_may_be_true_is_warned_of():
    x = np.arange(41.0) % 7
    with pytest.warns(UserWarning, match="'dgo' is the label of row 41 alone"):
        assert Table({"x": x}, ["cat", "dog"] * 20 + ["dgo"]).spec.actions == 3
    with pytest.warns(UserWarning, match="'x': -999, first in row 4, is its only negative"):
        Table({"x": np.where(x == 3, -999, x)}, x > 2)
    Table({"x": np.where(x == 3, -999, x - 1)}, x > 2)
