import json
import math

import pytest

from torchcb.serving.jsons import from_json, to_json


@pytest.mark.parametrize(
    "value",
    [1.0, 1e16, 5e-324, -0.0, 0.1 + 0.2, 10**60, -(2**63) - 1, math.inf, math.nan, None, True],
)
@pytest.mark.parametrize("text", ["a\n\0", "käse\u2028", "\ud83d"])
def test_a_value_is_one_ascii_line_that_reads_back_exactly(value, text):
    line = to_json(given := {text: [value]})
    assert line.decode("ascii").isprintable()
    assert repr(from_json(line)) == repr(json.loads(line)) == repr(given)
