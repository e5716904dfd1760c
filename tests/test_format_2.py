"""Files of format 2 stay readable. Never write those in format_2/ again: migrate instead.

Each file in agents/ is what `torchcb.save` wrote after 60 rounds of its `problem`, and probs.json
has its probabilities for rounds 60 and 61, and predictions.json its oracle's means.
run.pt is the checkpoint of `a_run` after 100 rounds.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import torchcb
from torchcb import Ledger, Log
from torchcb.envs import Linear, Product, Sphere, Table

FILES = Path(__file__).with_name("format_2")
RECORDED = json.loads((FILES / "probs.json").read_text())
PREDICTIONS = json.loads((FILES / "predictions.json").read_text())
#: They explored by a bonus of format 2, and explore by today's with what they had learned.
OPTIMISTIC = {"Ridge", "Ridge-featured", "ScaledRidge", "Kernel", "Mixture", "NeuralLinear"}
OPTIMISTIC |= {"default", "default-forgetting", "default-featured"}


class Means(torchcb.Oracle):
    """A user's oracle, with a tensor, an array and a number in plain attributes."""

    def __init__(self, spec):
        super().__init__(spec)
        self.sums, self.counts, self.rows = torch.zeros(2), torch.ones(2).numpy(), 0

    def forward(self, context):
        return (self.sums / torch.from_numpy(self.counts)).expand(len(context), -1)

    def update(self, context, action, reward):
        self.sums = self.sums.index_add(0, action, reward)
        self.counts += action.bincount(minlength=2).numpy()
        self.rows += len(action)


def problem(name):
    if name == "ProductReduction":
        return Product(features=2, actions=3)
    return Sphere(2, 3) if "Reduction" in name or "featured" in name else Linear(2, 2)


def own_module(name):
    if name == "Neural":
        return nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
    return Means(Linear(2, 2).spec) if name == "Means" else None


def a_run(out, rounds, **options):
    sizes, colours = [float(k * 7 % 11) for k in range(200)], (["red", "green", "blue"] * 67)[:200]
    env = Table({"size": sizes, "colour": colours}, ["big" if s > 5 else "small" for s in sizes])
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(env.spec), floor=0.01, seed=3, **options)
    return agent, torchcb.train(agent, env, rounds, out, delay=3, device="cpu", resume=True)


@pytest.mark.parametrize("name", RECORDED)
def test_an_agent_gives_its_recorded_answers_and_learns_on(name, play):
    agent, env = torchcb.load(FILES / "agents" / f"{name}.pt", own_module(name)), problem(name)
    context = env.draw(60, 62).context
    if name not in OPTIMISTIC:
        assert agent.probs(context).flatten().tolist() == pytest.approx(RECORDED[name], abs=1e-4)
    if hasattr(agent, "oracle"):
        means = agent.oracle(context).flatten().tolist()
        assert means == pytest.approx(PREDICTIONS[name], abs=1e-5)
    updates = agent.updates
    play(agent, env, 200, start=60, batch_size=10)
    assert (agent.rounds, agent.learned) == (200, 200)
    assert agent.updates > updates


@pytest.mark.parametrize("name", ["default", "default-featured"])
def test_the_default_oracles_counts_pass_to_its_agent(name):
    counts = torchcb.load(path := FILES / "agents" / f"{name}.pt").bonus.counts
    offered, played, _ = torch.load(path)["state"]["oracle.tally.records"].sum(0)
    actions = problem(name).spec.actions
    assert counts.played.sum() == played == 60
    assert counts.offered.sum() == pytest.approx(offered.item() / actions**2, rel=0.02)


def test_a_run_does_not_resume_under_a_setting_that_is_no_default(tmp_path):
    shutil.copy(FILES / "run.pt", tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=r"agent.optimism is 2.0, but .* with 0.5"):
        a_run(tmp_path, 100, optimism=2)


def test_a_run_resumes(tmp_path):
    shutil.copy(FILES / "run.pt", tmp_path / "checkpoint.pt")
    agent, result = a_run(tmp_path, 100)
    assert (result.regret, result.reward, agent.learned) == (6, 94, 97)
    agent, result = a_run(tmp_path, 200)
    assert (result.regret + result.reward, agent.learned) == (200, 197)
    assert result.regret - 6 < 25  # uniform play would lose 50


def test_a_ledger_opens_whole(tmp_path):
    """In it, "a" and "b" are settled, "c" waits with a reward of 0.5, and "d" with none."""
    folder = shutil.copytree(FILES / "ledger", tmp_path / "ledger")
    Ledger.load(folder).close()
    with Ledger.load(folder) as ledger:
        assert ledger.counts == {"rewarded": 1, "defaulted": 1, "refused": 0, "ignored": 1}
        assert (len(ledger), ledger.agent.learned) == (2, 2)
        assert ledger.reward(["c", "d"], [9, 2], now=12) == [False, True]
        ledger.advance(16)
    log, agent = Log.from_file(folder / "log.jsonl"), ledger.agent
    assert (log.reward.tolist(), log.time.tolist()) == ([1, -1, 0.5, 2], [0, 0, 5, 6])
    assert (log.mask[3].tolist(), agent.learned) == ([True, False], 4)
    x = agent.schema.encode({"age": [20, 30, 40, 70], "city": ["Oslo", "Lima", "Lima", "Oslo"]})
    assert torch.equal(log.context.x, x.double())
