"""Frozen layers run once a row, and large ones stay out of files."""

import pytest
import torch
from torch import nn

import torchcb
from torchcb import Context, Spec, SquareCB
from torchcb.core import seeded
from torchcb.envs import Linear
from torchcb.oracles import Neural, NeuralLinear


class Counted(nn.Module):
    """It pools and scales between its frozen layers, and its last layer sees x too."""

    def __init__(self, width=16, seed=0):
        super().__init__()
        with seeded(seed):
            self.first, self.second = nn.Linear(4, width), nn.Linear(width, width)
            self.relu, self.pool = nn.ReLU(inplace=True), nn.AdaptiveAvgPool1d(8)
            self.last = nn.Linear(9, 3)
        self.first.requires_grad_(False), self.second.requires_grad_(False)
        self.rows = []
        self.second.register_forward_hook(lambda _, inputs, output: self.rows.append(len(output)))

    def forward(self, x):
        hidden = self.pool(self.relu(self.second(2 * self.relu(self.first(x)))))
        return self.last(torch.cat([hidden, x[:, :1]], 1))


class PerAction(nn.Module):
    """One frozen layer encodes the context and, in another call, each action."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.encoder, self.last = nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 1)

    def forward(self, x, features):
        items = self.encoder(features.flatten(0, 1)).view(len(x), -1, 5)
        return self.last(items.tanh() * self.encoder(x).unsqueeze(1))[..., 0]


@pytest.mark.parametrize("build", [Neural, lambda module: NeuralLinear(Spec(4, 3), module)])
@pytest.mark.parametrize("delay", [0, 30])
def test_a_frozen_encoder_runs_once_a_row(build, delay, tmp_path):
    agent = SquareCB(build(module := Counted()))
    torchcb.train(agent, Linear(4, 3), 150, tmp_path, batch_size=10, delay=delay, device="cpu")
    assert sum(module.rows) == 150 + 5  # and five rows to see how the module is built


def test_the_memory_has_what_the_layers_that_train_use_and_no_more(play):
    play(SquareCB(oracle := Neural(Counted())), Linear(4, 3), 20)
    kept = {name: part.shape[1:] for name, part in oracle.replay.recent(1).items() if part.numel()}
    assert kept == {"x": (4,), "frozen.pool#0.0": (8,)}


@pytest.mark.parametrize("build", [Counted, PerAction])
def test_it_learns_just_what_it_would_by_running_them(build, stream):
    oracles = [Neural(build(), head=False, cache_frozen=cache) for cache in (True, False)]
    for _ in range(4):
        context = Context(torch.randn(10, 4, generator=stream))
        if build is PerAction:
            context = Context(context.x[:, :3], torch.randn(10, 3, 3, generator=stream))
        for oracle in oracles:
            oracle.update(context, torch.arange(10) % 3, context.x[:, 0])
    assert oracles[0].runner.frozen
    torch.testing.assert_close(*(oracle(context) for oracle in oracles), atol=1e-5, rtol=0)


def test_a_frozen_layer_after_one_that_trains_is_run(play):
    with seeded(0):
        module = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3).requires_grad_(False))
    before = module[0].weight.clone()
    play(SquareCB(oracle := Neural(module)), Linear(4, 3), 10)
    assert oracle.runner.frozen is None
    assert not torch.equal(module[0].weight, before)


def test_large_frozen_weights_stay_out_of_the_file_and_others_are_refused(play, tmp_path):
    env, path = Linear(4, 3), tmp_path / "agent.pt"
    play(agent := SquareCB(Neural(Counted(1024))), env, 40, batch_size=10)
    torchcb.save(agent, path)
    assert path.stat().st_size < 2**18  # those weights take 4 MiB
    loaded = torchcb.load(path, Counted(1024))
    assert torch.equal(*(play(each, env, 80, 40, batch_size=10) for each in (agent, loaded)))
    with pytest.raises(ValueError, match=r"left out of the file, and second\.weight is not"):
        torchcb.load(path, Counted(1024, seed=1))


@pytest.mark.parametrize(("width", "cache"), [(16, True), (1024, False)])
def test_the_file_has_small_frozen_weights_and_any_if_asked(width, cache, play, tmp_path):
    play(agent := SquareCB(Neural(Counted(width), cache_frozen=cache)), Linear(4, 3), 4)
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt", Counted(width, seed=1))
    assert torch.equal(loaded.probs(torch.eye(4)), agent.probs(torch.eye(4)))


def test_unfreezing_is_refused_unless_the_inputs_were_kept(play, unchanged):
    env = Linear(4, 3)
    cached, plain = (SquareCB(Neural(Counted(), cache_frozen=cache)) for cache in (True, False))
    for agent in (cached, plain):
        play(agent, env, 10)
        agent.oracle.module.requires_grad_(True)
    with unchanged(cached.oracle), pytest.raises(ValueError, match="pass cache_frozen=False"):
        play(cached, env, 20, 10, batch_size=10)
    play(plain, env, 20, 10)
    assert not torch.equal(plain.oracle.module.first.weight, Counted().first.weight)


def test_rows_that_were_remembered_raw_are_encoded_once(play):
    env, raw = Linear(4, 3), SquareCB(Neural(Counted(), cache_frozen=False))
    play(raw, env, 30, batch_size=10)
    (agent := SquareCB(Neural(module := Counted()))).load_state_dict(raw.state_dict())
    play(agent, env, 100, 30, batch_size=10)
    assert (len(agent.oracle.replay), sum(module.rows)) == (100, 100 + 5)
