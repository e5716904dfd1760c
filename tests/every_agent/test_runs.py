"""Runs and sweeps keep their promises, whichever agent plays."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import torchcb
from torchcb.cli import main
from torchcb.envs import Product, Sphere
from torchcb.training import mean_interval

from .roster import AGENTS, CLASSES, REDUCTIONS, Network, because, build, every_agent, problem


@every_agent()
def test_a_dull_run_logs_to_its_end_and_leaves_a_checkpoint(name, tmp_path, events):
    """With one action nothing varies, and there is nothing to spread a histogram over."""
    env = type(problem(name))(features=3, actions=1, noise=0)
    agent = AGENTS[name](env.spec)
    torchcb.train(agent, env, 20, tmp_path, batch_size=10, device="cpu")
    assert events(tmp_path)["regret/cumulative"][-1] == (20, 0)
    module = Network(env.spec) if name == "SquareCB-Neural" else None
    loaded = torchcb.load(tmp_path / "checkpoint.pt", module)
    assert loaded.learned == 20
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


@every_agent(CLASSES, **because("the reductions' callback has this test", *REDUCTIONS))
def test_runs_from_the_command(name, tmp_path):
    options = ["--env", "Sphere", "--rounds", "20", "--batch-size", "10", "--out", str(tmp_path)]
    assert main(["train", "--agent", name, *options, "--device", "cpu"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["rounds"] == 20
    assert (result["policy_regret"] is not None) == (name == "EXP4")


def member(name, seed, shift=0):
    return build(name, seed=seed + shift)


@pytest.mark.parametrize("env", [Sphere, Product])
def test_a_sweep_shows_each_agents_band_and_never_its_old_settings(env, tmp_path, events):
    names = [name for name in CLASSES if type(problem(name)) is env]
    options = {"out": tmp_path, "rounds": 10, "batch_size": 10, "workers": 1, "device": "cpu"}
    sweep = partial(torchcb.sweep, problems={"p": partial(env, 3, 6)}, progress=False, **options)
    old = sweep({name: partial(member, name) for name in names}, seeds=2)
    for name, band in zip(names, np.transpose(mean_interval(old.final()[0], 1)[:3]), strict=True):
        shown = events(tmp_path / "tensorboard" / "p" / name)
        ends = [shown[f"p/regret_{part}"][-1][1] for part in ("mean", "low", "high")]
        assert ends == pytest.approx(band, rel=1e-5)
        assert ends[1] < ends[0] < ends[2]
    sweep({name: partial(member, name, shift=5) for name in names}, seeds=1)
    assert len(list(tmp_path.glob("runs/*.npz"))) == 3 * len(names)
