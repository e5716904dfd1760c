"""Files of format 1 stay readable. Never write those in format_1/ again: migrate instead.

run.pt is the checkpoint of `a_run` after 100 rounds. agent.pt is what `torchcb.save` wrote of
SquareCB(default(spec, hidden=(8, 8)), gamma_scale=1) after 40 rounds of Linear(2, 2).
"""

import shutil
from pathlib import Path

import pytest

import torchcb
from torchcb.envs import Linear, Table
from torchcb.oracles import Ridge

FILES = Path(__file__).with_name("format_1")


def a_run(out, rounds):
    sizes, colours = [float(k * 7 % 11) for k in range(200)], (["red", "green", "blue"] * 67)[:200]
    labels = [
        "big" if size > 5 else "red" if colour == "red" else "small"
        for size, colour in zip(sizes, colours, strict=True)
    ]
    env = Table({"size": sizes, "colour": colours}, labels)
    agent = torchcb.SquareCB(Ridge(env.spec, penalty=2), gamma_scale=1, floor=0.01, seed=3)
    return agent, torchcb.train(agent, env, rounds, out, delay=3, device="cpu", resume=True)


def test_a_checkpoint_gives_its_recorded_predictions():
    agent = torchcb.load(FILES / "run.pt")
    x = agent.schema.encode({"size": [2.0, 9.0], "colour": ["red", "blue"]})
    recorded = [0.15199236, 0.86217293, 0.38331408, 1.03162574, -0.24214074, 0.41293247]
    assert agent.act(x).extras["predictions"].flatten().tolist() == pytest.approx(recorded)
    assert agent.schema.actions == ["big", "red", "small"]


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(FILES / "run.pt", tmp_path / "checkpoint.pt")
    agent, result = a_run(tmp_path, 100)
    assert (result.regret, result.reward, result.updates, agent.learned) == (21, 79, 97, 97)
    assert result.oracle_loss == pytest.approx(0.11220788)
    agent, result = a_run(tmp_path, 200)
    assert (result.regret + result.reward, agent.learned) == (200, 197)
    assert result.regret - 21 < 21


def test_a_saved_default_oracle_gives_its_recorded_predictions_and_learns_on(play):
    agent = torchcb.load(FILES / "agent.pt")
    predictions = agent.oracle(agent.as_context([[1.0, -1.0], [0.2, 0.5]])).flatten().tolist()
    assert predictions == pytest.approx([1.145981, -0.007747, 0.289304, -0.744817], abs=1e-5)
    assert agent.bonus.counts.played.sum() == 40
    uniform = play(torchcb.Uniform(agent.spec), Linear(2, 2), 100, start=40).sum()
    assert play(agent, Linear(2, 2), 100, start=40).sum() < uniform / 2
    assert agent.learned == 100
