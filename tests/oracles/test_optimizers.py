"""Training that fails says why, and leaves the state as it was before that batch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchcb
from torchcb import Context, Spec, SquareCB
from torchcb.core import seeded
from torchcb.oracles import MLP, Blend, Mixture, Neural, NeuralLinear, Ridge

SPEC = Spec(4, 3)


class Breakable(nn.Sequential):
    def __init__(self):
        with seeded(0):
            super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        self.fault, self.sound_steps = None, 0

    def forward(self, x):
        outputs = super().forward(x)
        self.sound_steps -= self.training
        return self.fault(outputs) if self.fault and self.sound_steps < 0 else outputs


def teach(oracle, stream, rows=12):
    x = torch.randn(rows, 4, generator=stream)
    oracle.update(Context(x), torch.arange(rows) % 3, x[:, 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: MLP(SPEC, lr=30),
        lambda: MLP(SPEC, loss="square", optimizer="sgd", lr=10),
        lambda: MLP(SPEC, optimizer="sgd", lr=1e30),
        lambda: Neural(Breakable(), lr=1e4),
        lambda: Neural(Breakable(), loss="square", optimizer="sgd", lr=5),
        lambda: NeuralLinear(SPEC, lr=1e3),
        lambda: NeuralLinear(SPEC, Breakable(), lr=1e4),
        lambda: Blend(SPEC, lr=1e3),
    ],
)
def test_a_diverging_rate_is_named_and_the_last_good_state_loads(build, stream, tmp_path):
    agent, states = SquareCB(oracle := build()), []

    def keep_teaching():
        for _ in range(100):
            states[:] = [copy.deepcopy(agent.state_dict())]
            teach(oracle, stream, rows=2)

    with pytest.raises(ValueError, match="lr: training diverged at lr="):
        keep_teaching()
    torchcb.save(agent, tmp_path / "agent.pt")
    own = any(isinstance(layer, Breakable) for layer in agent.modules())
    loaded = torchcb.load(tmp_path / "agent.pt", Breakable() if own else None)
    torch.testing.assert_close(loaded.state_dict(), states[0], rtol=0, atol=0)
    assert loaded.probs(torch.eye(4)).isfinite().all()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda _: 1 / 0, ZeroDivisionError, "learned nothing from this batch"),
        (lambda outputs: outputs * torch.nan, ValueError, "nan; .* a module that makes NaN"),
        (lambda outputs: outputs[:, :2], ValueError, r"expected shape \(64, 3\), got \(64, 2\)"),
        (lambda outputs: (outputs,), ValueError, "expected a tensor, got a tuple"),
    ],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda module: Neural(module, capacity=20),
        lambda module: NeuralLinear(SPEC, module, capacity=20),
        lambda module: Mixture(SPEC, [Ridge(SPEC), Neural(module, half_life=5)]),
    ],
)
def test_a_module_that_fails_midway_loses_nothing(build, fault, error, message, stream, unchanged):
    oracle = build(module := Breakable())
    teach(oracle, stream)
    module.fault, module.sound_steps = fault, 3
    with unchanged(oracle), pytest.raises(error, match=message):
        teach(oracle, stream)
    module.fault = None
    teach(oracle, stream)
    assert oracle(Context(torch.eye(4))).isfinite().all()


def test_neural_linear_takes_its_network_back_if_the_refit_fails(stream, unchanged):
    oracle = NeuralLinear(SPEC, module := Breakable())
    teach(oracle, stream)
    module.fault = lambda outputs: 1 / 0 if len(outputs) == 24 else outputs  # all the rows at once
    with unchanged(oracle), pytest.raises(ZeroDivisionError):
        teach(oracle, stream)


def test_a_row_that_makes_nan_is_refused_though_no_step_is_due(stream, unchanged):
    oracle = Neural(module := Breakable(), replays=1)
    teach(oracle, stream)
    module.fault, module.sound_steps = torch.log, -1
    with unchanged(oracle), pytest.raises(ValueError, match="module: expected finite outputs"):
        teach(oracle, stream)


def test_huge_inputs_and_rewards_are_not_taken_for_divergence(stream):
    x, action = torch.randn(20, 4, generator=stream), torch.arange(20) % 3
    with seeded(0):
        wide = Neural(nn.Linear(4, 3), loss="square", head=False)
        raw = Neural(nn.Linear(4, 3), lr=1e4, rescale=False, head=False)
    wide.update(Context(1e6 * x), action, x[:, 0])
    raw.update(Context(x), action, 1e6 + x[:, 0])
    assert wide(Context(1e6 * x)).abs().median() > 1e4 < raw(Context(x)).abs().median()


def test_what_cannot_fit_in_memory_is_refused_with_its_size(stream):
    with pytest.raises(ValueError, match=r"hidden: .* weights would need [\d,.]+ GiB"):
        MLP(SPEC, (10**6, 10**6))
    with pytest.raises(ValueError, match=r"module: .* would need [\d,.]+ GiB"):
        Neural(nn.Linear(10**6, 10**6, device="meta"))
    with pytest.raises(ValueError, match=r"minibatch: .* would need [\d,.]+ GiB"):
        teach(MLP(SPEC, minibatch=10**12), stream)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ValueError, match=r"optimizer: .* got LBFGS"):
        Neural(Breakable(), optimizer=torch.optim.LBFGS)


def test_a_first_decision_does_not_import_torchs_compiler():
    code = """import sys, torchcb
torchcb.SquareCB(torchcb.oracles.default(torchcb.Spec(1, 2))).act([[0.5]])
assert "torch._dynamo" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
