import json
from dataclasses import replace

import numpy as np
import pytest

from torchcb import BatchedReduction, LinUCB, train
from torchcb.cli import main
from torchcb.envs import Sphere, TwoSets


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
