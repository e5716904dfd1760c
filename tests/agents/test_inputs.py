"""What `act` makes of frames, dicts, tuples and sparse tensors."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torchcb import Spec, SquareCB
from torchcb.envs import Table
from torchcb.oracles import Neural, Ridge


@pytest.fixture
def frame():
    uniform = np.random.default_rng(0).uniform
    return pd.DataFrame({"age": uniform(18, 80, 500), "income": uniform(2e4, 9e4, 500)})


@pytest.fixture
def agent(frame, play):
    env = Table(frame, labels=(frame.age > 49).to_numpy() * 1)
    play(agent := SquareCB(Ridge(env.spec)), env, 500)
    agent.schema = env.schema
    return agent


def test_frames_and_dicts_go_by_name(agent, frame):
    assert (agent.act(frame).action.numpy() == (frame.age > 49)).mean() > 0.9
    expected = agent.probs(agent.schema.encode(frame))
    other = frame.assign(note="unused")[["note", "income", "age"]]
    for rows in (frame, other, other.to_dict("list"), other.to_dict("records")):
        assert torch.equal(agent.probs(rows), expected)
    torch.testing.assert_close(agent.probs(other.to_dict("records")[0]), expected[:1])


def test_a_frame_that_lacks_a_column_is_refused(agent, frame, unchanged):
    with unchanged(agent), pytest.raises(ValueError, match="income"):
        agent.act(frame.rename(columns={"income": "height"}))


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("spec", [None, Spec(20, 3)])
def test_several_inputs_are_not_taken_for_rounds(kind, spec):
    agent = SquareCB(Neural(nn.Sequential(nn.Flatten(), nn.LazyLinear(3)), spec))
    with pytest.raises(ValueError, match=r"x: expected (one tensor or array|shape)"):
        agent.act(kind([torch.zeros(8, 20), torch.ones(8, 20)]))
    assert agent.rounds == 0


def test_a_sparse_tensor_is_refused_by_name():
    with pytest.raises(ValueError, match=r"x: expected a dense tensor, got a torch\.sparse_coo"):
        SquareCB(Ridge(Spec(4, 3))).act(torch.eye(4).to_sparse())
