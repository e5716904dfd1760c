import copy

import torch

from torchcb import Spec, Uniform
from torchcb.agents.sketch import LATEST, SAMPLE, RowSketch, as_batch, hash_rows
from torchcb.core import Decision, Requests
from torchcb.data import Schema


def test_hashes_are_those_that_saved_files_hold():
    context = torch.tensor([[1.0, -0.1], [0.0, 3.0]]), torch.ones(2, 2, 1)
    found = hash_rows(*context, torch.tensor([0, 1]), torch.tensor([1.0, 0.25]))
    assert found.tolist() == [3615685045800523483, 4457244063065533580]


def test_a_row_is_the_same_in_any_type_and_with_padding(stream):
    x, features = torch.randn(5, 3, generator=stream), torch.randn(5, 2, 4, generator=stream)
    x[0], rest = -0.0, (torch.zeros(5, dtype=torch.int64), torch.ones(5))
    padded = x.double() + 0, torch.cat([features, torch.zeros(5, 1, 4)], 1)
    assert torch.equal(hash_rows(x, features, *rest), hash_rows(*padded, *rest))


def test_rows_of_round_numbers_differ():
    grid = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1, 2])] * 7)
    keys = hash_rows(grid[:, 2:], None, grid[:, 0].long() + 1, grid[:, 1])
    assert len(keys.unique()) == len(grid)
    assert len((keys % 2**32).unique()) == 4**5


def test_the_record_is_bounded_and_does_not_depend_on_batches(stream, device):
    whole, pieces = (Uniform(Spec(2, 2)).to(device) for _ in range(2))
    decision = whole.act(torch.randn(100_000, 2, generator=stream))
    whole.learn(decision, reward := torch.ones(100_000))
    for rows in [*torch.arange(300).split(1), *torch.arange(300, 100_000).split(7001)]:
        pieces.learn(decision[rows], reward[rows])
    state = copy.deepcopy(pieces).row_sketch.state_dict()
    torch.testing.assert_close(state, whole.row_sketch.state_dict(), rtol=0, atol=0)
    hashes = hash_rows(decision.context.x, None, decision.action, reward.to(device))
    assert torch.equal(state["sample"], hashes[::8])
    assert torch.equal(state["latest"], hashes[-LATEST:])
    assert len(state["sample"]) <= SAMPLE


def test_loading_forgets_the_rows_that_came_since():
    agent = Uniform(Spec(1, 2))
    before = copy.deepcopy(agent.state_dict())
    agent.learn(agent.act([[1.0]]), [1])
    agent.load_state_dict(before)
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


def test_empty_batches_take_no_memory():
    agent = Uniform(Spec(1, 2))
    agent.learn(agent.act([[1.0]])[:0], [])
    assert not agent.row_sketch._recent


def hashed(rows, actions, action):
    context = Schema(open=True).context(Requests.of(rows, actions))
    return hash_rows(*as_batch(context, torch.tensor(action), torch.ones(len(rows)))).tolist()


def test_tokens_hash_alike_in_any_order_and_with_padding():
    row, a, b = {"user": "u1", "age": 0.5}, {"id": "a", "tags": ["x"]}, {"id": "b", "size": 2}
    [alone] = hashed([row], [a, b], [1])
    wide, c = {"tags": list("pqrs")}, {"id": "c", "tags": list("xyz")}
    assert hashed([dict(reversed(row.items())), wide], [[b, a], [a, b, c]], [0, 0])[0] == alone
    others = [row | {"age": 0.25}, row | {"user": "u2"}, row, row]
    assert len({alone, *hashed(others, [[a, b], [a, b], [a, b], [c, b]], [1, 1, 0, 1])}) == 5


def test_rows_with_tokens_are_recorded_alike_one_by_one():
    rows, sketch = [{"tags": list("abcd"[:count])} for count in (1, 4, 0, 2)], RowSketch()
    for row in rows:
        context, one = Schema(open=True).context(Requests.of(row, ["a", "b"])), torch.ones(1)
        sketch.add(Decision(context, one.long(), one, one), one)
    sketch.flush()
    assert sketch.sample.tolist() == sketch.latest.tolist() == hashed(rows, ["a", "b"], [1] * 4)
