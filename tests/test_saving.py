import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchcb
from torchcb import SquareCB, oracles
from torchcb.envs import Linear

ENV = Linear(4, 3)


class Average(torchcb.Oracle):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(3))

    def forward(self, context):
        return self.sums.expand(len(context), 3)

    def update(self, context, action, reward):
        self.sums.index_add_(0, action, reward)


@pytest.mark.parametrize(
    ("oracle", "own"),
    [
        (lambda: oracles.Ridge(ENV.spec, penalty=3, vaw=True), lambda: None),
        (lambda: oracles.MLP(ENV.spec, hidden=(8,), loss="square", capacity=20), lambda: None),
        (lambda: oracles.default(ENV.spec), lambda: None),
        (lambda: oracles.Neural(nn.Linear(4, 3), lr=0.1), lambda: nn.Linear(4, 3)),
        (lambda: oracles.MLP(ENV.spec).double(), lambda: None),
        (Average, Average),
    ],
)
def test_a_loaded_agent_continues_bit_for_bit(oracle, own, play, tmp_path):
    agent = SquareCB(oracle(), floor=0.01, seed=4)
    play(agent, ENV, 50)
    agent.gamma = 20.0
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt", own())
    assert torch.equal(play(agent, ENV, 100, start=50), play(loaded, ENV, 100, start=50))
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


def test_options_in_a_dict_are_saved(tmp_path):
    agent = torchcb.Reduction(ENV.spec, learner_options={"paced": False})
    torchcb.save(agent, tmp_path / "agent.pt")
    assert torchcb.load(tmp_path / "agent.pt").learner.paced is False


def test_your_own_parts_are_asked_for_by_name(tmp_path):
    torchcb.save(SquareCB(Average(), gamma=lambda t: t), path := tmp_path / "agent.pt")
    with pytest.raises(ValueError, match=r"your own Average.*module="):
        torchcb.load(path)
    with pytest.raises(ValueError, match="gamma="):
        torchcb.load(path, Average())
    with pytest.raises(ValueError, match=r"penalty: .* no place"):
        torchcb.load(path, Average(), gamma=abs, penalty=0.1)
    assert torchcb.load(path, Average(), gamma=abs).gamma is abs


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    torchcb.save(agent := SquareCB(oracles.Ridge(ENV.spec)), path := tmp_path / "agent.pt")

    def fill_the_disk(contents, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        torchcb.save(agent, path)
    assert torchcb.load(path).spec == ENV.spec
    assert list(tmp_path.iterdir()) == [path]


def test_files_that_cannot_be_trusted_are_refused(tmp_path):
    torchcb.save(SquareCB(oracles.Ridge(ENV.spec)), path := tmp_path / "agent.pt")
    good = torch.load(path, weights_only=True)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        torchcb.load(path)
    for contents, message in [
        (good | {"format": 99}, "format 99"),
        (good | {"recipe": {"class": "pathlib.Path", "settings": {}}}, "no class"),
        (good | {"recipe": Path()}, "did not write"),
        (good["state"], "did not write"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            torchcb.load(path)


def test_serving_imports_no_training_or_table_library(tmp_path):
    torchcb.save(SquareCB(oracles.default(ENV.spec)), path := tmp_path / "agent.pt")
    program = """
import sys, torchcb
agent = torchcb.load(sys.argv[1])
agent.learn(agent.act([[1, 2, 3, 4]]), [1])
print(*{"lightning", "duckdb", "pandas", "sklearn", "matplotlib"} & set(sys.modules), agent.learned)
"""
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "1\n"


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path, play):
    play(agent := torchcb.Uniform(ENV.spec), ENV, 9)
    torchcb.save(agent, path := tmp_path / "agent.pt")
    good, refused = path.read_bytes(), 0
    directory = good.index(b"PK\x01\x02")
    flips = [(at, 1 << at % 8) for at in range(0, len(good), 37)]
    flips += [(at, 0x10) for at in range(directory, len(good), 2)]
    for at, bit in flips:
        path.write_bytes(good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :])
        try:
            loaded = torchcb.load(path)
        except ValueError as error:
            refused += "damaged" in str(error)
        else:
            torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)
    assert refused > len(flips) / 2


def test_a_saved_agent_is_its_owners_alone(tmp_path):
    agent, path = SquareCB(oracles.default(ENV.spec)), tmp_path / "agent.pt"
    path.touch()
    path.chmod(0o644)
    torchcb.save(agent, path)
    torchcb.train(agent, ENV, 20, tmp_path / "run", checkpoint_every=0)
    for name in ("agent.pt", "run/checkpoint.pt", "run/previous.checkpoint"):
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_a_replica_takes_other_exploration_settings(play, tmp_path):
    play(agent := SquareCB(oracles.Ridge(ENV.spec)), ENV, 300)
    torchcb.save(agent, path := tmp_path / "agent.pt")
    x = ENV.draw(300, 400).context
    assert agent.probs(x).min() < 0.05 <= torchcb.load(path, floor=0.05).probs(x).min()
    assert torchcb.load(path, gamma=0).probs(x).flatten().tolist() == pytest.approx([1 / 3] * 300)
    with pytest.raises(ValueError, match="floor: expected a finite number"):
        torchcb.load(path, floor=2)
    with pytest.raises(ValueError, match=r"epsilon: .* no such exploration setting"):
        torchcb.load(path, epsilon=0.1)
