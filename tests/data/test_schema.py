import numpy as np
import pandas as pd
import pytest
import torch

from torchcb import Uniform
from torchcb.envs import Table

ROWS = {
    "n": [1, 3, 5, 7],
    "gap": [2, None, 4, 6],
    "city": ["a", "b", "a", "True"],
    "zip": [1, 2, 2, 1],
}
TABLE = Table(ROWS, ["x", "y", "y", "x"], categorical=["zip"])
SCHEMA = TABLE.schema


@pytest.mark.parametrize("form", [dict, pd.DataFrame, lambda r: pd.DataFrame(r).to_dict("records")])
def test_raw_rows_are_encoded_as_the_table_played_them(form):
    reordered = {"other": [0] * 4} | dict(reversed(ROWS.items()))
    assert sorted(SCHEMA.encode(form(reordered)).tolist()) == sorted(
        TABLE.draw(0, 4).context.x.tolist()
    )


def test_an_unseen_category_is_all_zeros_and_a_new_gap_is_the_mean():
    x = SCHEMA.encode({"n": None, "gap": "4", "city": "new", "zip": 2.0})
    assert x.tolist() == [[0, 0, 0, 0, 0, 0, 0, 1]]
    assert SCHEMA.encode({"n": 4, "gap": 4, "city": "true", "zip": 9}).nonzero().tolist() == [
        [0, 5]
    ]


def test_each_row_of_a_list_is_matched_as_a_lone_row_is():
    rest = {"gap": 4, "city": "a", "zip": 1}
    first, second = SCHEMA.encode([{"n": 7} | rest, {"N": 7} | rest])
    assert torch.equal(first, second)
    with pytest.raises(ValueError, match="row 2: expected one column named 'n' among gap"):
        SCHEMA.encode([{"n": 7} | rest, rest])


def test_actions_have_names():
    assert SCHEMA.names(torch.tensor([1, 0])) == ["y", "x"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": ["many"] * 4}, "'n': expected a number, got 'many' in row 1"),
        ({"n": [1, np.inf, 1, 1]}, "got inf in row 2"),
        ({"n": [1]}, "one length"),
        ({"n": None}, "expected one column named 'n'"),
    ],
)
def test_bad_rows_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        SCHEMA.encode({name: cells for name, cells in (ROWS | change).items() if cells})


def test_an_agent_reads_every_kind_of_named_row_by_name():
    frame = pd.DataFrame({"age": [20.0, 50.0], "income": [3e4, 9e4]})
    table = Table(frame, [0, 1])
    agent = Uniform(table.spec)
    agent.schema = table.schema
    request = {"income": 3e4, "tags": ["a", ["b"]], "Age": 20}
    for row in (frame.iloc[0], next(frame.itertuples(index=False)), request):
        for rows in (row, [row]):
            assert agent.act(rows).context.x.tolist() == [[-1, -1]]
    assert len(agent.act(frame.to_dict("list") | {"page": 1, "tags": ["a"]})) == 2
    with pytest.raises(ValueError, match="one length, got a single value, 2"):
        agent.act({"age": 20, "income": [1, 2]})
