import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from torchcb import BatchedReduction, LinUCB, train
from torchcb.cli import main
from torchcb.envs import Sphere, TwoSets
from torchcb.training import SweepResults

OWN = """
import torch
from torchcb.reduction import Learner, Plan

class Stubborn(Learner):
    def __init__(self, sign: float = 1.0):
        super().__init__()
        self.sign, self.direction = sign, sign * (1 + torch.rand(1, 1))

    def start(self, features, horizon, seed):
        pass

    def plan(self, arms, batch):
        return Plan(self.direction)

    def observe(self, pulled, reward, tags):
        pass
"""


@pytest.fixture
def own_learner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("stubborn.py").write_text(OWN)
    yield "--env TwoSets --agent.learner stubborn.Stubborn --rounds 40 --device cpu --out run"
    sys.modules.pop("stubborn", None)


def regret_of(folder):
    return json.loads(Path(folder, "result.json").read_text())["regret"]


def test_it_logs_the_learner_s_state(tmp_path, events, device):
    env = Sphere(2)
    agent = BatchedReduction(replace(env.spec, horizon=5000), "elimination", net_size=100)
    result = train(agent, env, 5000, tmp_path, device=device)
    logged = {
        tag.removeprefix("reduction/"): [value for _, value in points]
        for tag, points in events(tmp_path).items()
        if tag.startswith("reduction/")
    }
    assert {name: values[-1] for name, values in logged.items()} == pytest.approx(
        agent.diagnostics()
    )
    assert logged["active_arms"][0] == 100 > logged["active_arms"][-1]
    assert logged["misspecification"][0] == 2 > logged["misspecification"][-1]
    assert 3 <= logged["max_leverage"][0] <= 3.3
    assert logged["width"][-1] > 0
    assert logged["switches"][-1] == result.updates <= 7
    assert logged["unused_rewards"][-1] == 0


def test_it_skips_other_agents(tmp_path, events):
    train(LinUCB(Sphere().spec), Sphere(), 20, tmp_path)
    tags = events(tmp_path)
    assert "regret/cumulative" in tags
    assert not [tag for tag in tags if tag.startswith("reduction/")]


@pytest.mark.parametrize(
    "options",
    [
        "--env Sphere --env.features 2 --env.actions 4 --agent Reduction",
        "--env TwoSets --agent Reduction --agent.learner cobe --agent.net sphere",
        "--env TwoSets --agent Reduction --agent.net [[1],[-1]]",
        "--env TwoSets --agent Reduction --agent.learner COBE --agent.net sphere "
        "--agent.learner.base PhasedElimination --agent.learner.base.width_scale 0.9",
        "--env TwoSets --agent BatchedReduction --agent.learner elimination "
        "--agent.learner_options.misspecification 0.01 --agent.radius 0.1",
        "--env TwoSets --agent KnownReduction --agent.support [[[1],[-1]],[[1],[1]]]",
        "--env TwoSets --agent KnownReduction --agent.support sets.npy",
        "--env Product --env.features 2 --agent ProductReduction",
        "--env Sphere --agent LinTS",
    ],
)
def test_the_command_runs_each_agent(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("sets.npy", TwoSets().support.numpy())
    main(["train", *options.split(), "--rounds", "20000", "--batch-size", "200", "--out", "run"])
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["rounds"] == 20_000
    assert result["regret"] < 0.12 * 20_000


def test_the_command_builds_a_user_s_learner_with_its_options(own_learner):
    options = ["train", "--agent", "Reduction", *own_learner.split(), "--agent.learner.sign", "-1"]
    assert main(options) == 0
    assert main(["train", "--out", "run", "--resume", "--rounds", "60"]) == 0
    assert regret_of("run") == 0


def test_a_sweep_varies_a_user_s_learner_and_knows_it_again(own_learner):
    options = f"sweep --agents Reduction {own_learner} --agent.learner.sign 1 -1 --seeds 1"
    assert main([*options.split(), "--workers", "1"]) == 0
    assert SweepResults("run").agents == ["Reduction sign=1", "Reduction sign=-1"]
    files = sorted(Path("run").rglob("*"))
    assert main([*options.split(), "--workers", "1"]) == 0
    assert len(sorted(Path("run").rglob("*"))) == len(files)


def test_a_run_that_is_not_paced_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "train --env Sphere --agent Reduction --agent.learner_options.paced false"
    for folder, rounds in ("short", 100), ("long", 200):
        assert main(f"{options} --batch-size 20 --rounds {rounds} --out {folder}".split()) == 0
    assert main(["train", "--out", "short", "--resume", "--rounds", "200"]) == 0
    assert regret_of("short") == pytest.approx(regret_of("long"))
