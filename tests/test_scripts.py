"""The scripts that users copy, each in a small form."""

import runpy
from pathlib import Path

import pytest
import torch

from torchcb.core import seeded

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        with seeded(0):  # they seed torch's global generator
            return runpy.run_path(str(SCRIPTS / name))["main"]()

    return run


def test_two_towers_learn_the_users_tastes(run):
    assert run("two_tower.py", "--users=10", "--items=40", "--rounds=800") > 0.35  # of 0.18


@pytest.mark.pretrained
def test_the_router_beats_always_asking_the_large_model(run):
    assert run("router.py", "--rounds=160") > 0.6


@pytest.mark.pretrained
def test_a_resnet_tells_digits_apart_and_stays_out_of_the_checkpoint(run, tmp_path):
    assert run("images.py", "--rounds=100", "--size=32") < 0.8  # uniform play has 0.9
    (path,) = tmp_path.glob("runs/*/checkpoint.pt")
    assert sum(part.nbytes for part in torch.load(path)["state"].values()) < 10 * 2**20
