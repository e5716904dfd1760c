"""An agent that was trained from a table, given names."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import torchcb
from torchcb import SquareCB, oracles
from torchcb.envs import Table

SMALL = partial(oracles.default, capacity=50, hidden=(16,), replays=4)
AGENTS = {
    "default": lambda spec: SquareCB(SMALL(spec)),
    "Ridge": lambda spec: SquareCB(oracles.Ridge(spec)),
    "LinUCB": torchcb.LinUCB,
}


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    columns = rng.uniform(-1, 1, count), rng.normal(size=count), rng.integers(50, size=count)
    return [{"a": a, "b": b, "user_id": f"u{u}"} for a, b, u in zip(*columns, strict=True)]


def trained(build, play, columns=("a", "b")):
    table = {name: [row[name] for row in rows(400)] for name in columns}
    env = Table(table, np.where(np.array(table["a"]) < 0, "left", "right"))
    play(agent := build(env.spec), env, 400, batch_size=20)
    agent.schema = env.schema
    return agent


@pytest.mark.parametrize("name", [*AGENTS, "tokens"])
def test_it_takes_a_new_name_and_forgets_nothing(name, play, unchanged, tmp_path):
    columns = ("a", "b", "user_id") if name == "tokens" else ("a", "b")
    agent, offer = (
        trained(AGENTS.get(name, AGENTS["default"]), play, columns),
        ["new", "right", "left"],
    )
    early, probe = agent.act(rows(5)), [{"a": a, "b": 0, "user_id": "u1"} for a in (-0.7, 0.7)]
    with unchanged(agent):
        assert agent.probs(probe, actions=offer).shape == (2, 3)
    agent.act(probe, actions=offer)
    assert agent.probs(probe, actions=["right", "left"]).argmax(1).tolist() == [1, 0]
    agent.learn(early, [0.0] * 5)
    for seed in range(15):
        decision = agent.act(rows(30, seed), actions=offer)
        agent.learn(decision, [name == "new" for name in decision.names])
    torchcb.save(agent, tmp_path / "agent.pt")
    twin = torchcb.load(tmp_path / "agent.pt")
    assert twin.schema.actions == ["left", "right", "new"]
    assert twin.probs(rows(30), actions=offer)[:, 0].mean() > 0.8


def test_each_rows_list_gives_the_order_of_its_probabilities(play):
    agent, row = trained(AGENTS["Ridge"], play), {"a": -0.1, "b": 0}
    left, right = agent.probs(row)[0].tolist()
    decision = agent.act([row] * 2, actions=[["right", {"id": "left"}], ["right"]])
    torch.testing.assert_close(decision.probs, torch.tensor([[right, left], [1, 0]]).double())
    assert decision.names[1] == "right"
    played = agent.oracle.fit.sums[:, -1, 2].clone()
    agent.learn(decision[1], [1])
    assert (agent.oracle.fit.sums[:, -1, 2] - played).tolist() == [0, 1]


def test_explain_names_the_column_that_matters(play):
    (explained,) = trained(AGENTS["Ridge"], play).explain({"a": 0.9, "b": 0.9})
    assert next(iter(explained["right"]["columns"])) == "a"
    assert explained["right"]["columns"]["a"] > 0 > explained["left"]["columns"]["a"]


def test_your_own_network_cannot_grow_and_says_so(play, unchanged):
    agent = trained(lambda spec: SquareCB(oracles.Neural(nn.Linear(2, 2), spec)), play)
    assert agent.act(rows(1), actions=["left"]).names == ["left"]
    with unchanged(agent), pytest.raises(ValueError, match="'new' is new, and this"):
        agent.act(rows(1), actions=["left", "new"])


@pytest.mark.parametrize("build", [torchcb.Reduction, torchcb.PolicyEpsilonGreedy, torchcb.EXP4])
def test_an_agent_whose_policies_would_change_refuses_a_new_name(build, play, unchanged):
    agent = trained(build, play)
    with unchanged(agent), pytest.raises(ValueError, match="'new' is new, and this"):
        agent.act(rows(1), actions=["left", "new"])
    agent.learn(agent.act(rows(2), actions=["right", "left"]), [0, 1])


@pytest.mark.parametrize(
    ("offer", "message"),
    [(["left", "right", "new"], "floor: expected at most 1/3"), ([{"size": 1}], "expected a name")],
)
def test_a_refused_request_adds_no_name(offer, message, play, unchanged):
    agent = trained(lambda spec: SquareCB(oracles.Ridge(spec), floor=0.4), play)
    with unchanged(agent), pytest.raises(ValueError, match=message):
        agent.act(rows(1), actions=offer)
    assert agent.schema.actions == ["left", "right"]


def test_an_agent_with_no_schema_knows_no_names():
    with pytest.raises(ValueError, match=r"use torchcb\.Bandit"):
        SquareCB(oracles.Ridge(torchcb.Spec(1, 2))).act({"a": 1}, actions=["x", "y"])
