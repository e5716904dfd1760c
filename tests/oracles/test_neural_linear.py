import pytest
import torch
from torch import nn

import torchcb
from torchcb import Context, Spec
from torchcb.envs import Nonlinear
from torchcb.oracles import NeuralLinear, Ridge
from torchcb.testing import check_oracle


@pytest.mark.parametrize("spec", [Spec(4, 3), Spec(2, 5, action_features=3)])
def test_neural_linear_conforms(spec):
    check_oracle(lambda spec: NeuralLinear(spec, hidden=(16,), capacity=300), spec)


def test_neural_linear_is_ridge_on_the_current_last_layer(stream, tmp_path):
    def network():
        with torchcb.core.seeded(0):
            return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))

    x, reward = torch.randn(303, 2, generator=stream), torch.randn(303, generator=stream)
    action, oracle = torch.arange(303) % 3, NeuralLinear(Spec(2, 3), module := network())
    for rows in torch.arange(303).split(10):
        oracle.update(Context(x[rows]), action[rows], reward[rows])
    assert 270 < 303 - oracle.network.waiting < 303
    assert not torch.equal(module[0].weight, network()[0].weight)
    ridge, hidden = Ridge(Spec(5, 3), 1), Context(module[:2](x).detach())
    ridge.update(hidden, action, reward)
    oracle.head.rewards.renew()
    torch.testing.assert_close(oracle(Context(x)), ridge(hidden), atol=1e-5, rtol=0)
    torch.testing.assert_close(oracle.width(Context(x)), ridge.width(hidden), atol=1e-5, rtol=0)

    torchcb.save(agent := torchcb.UCB(oracle), tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt", network())
    assert torch.equal(loaded.oracle(Context(x)), agent.oracle(Context(x)))


def test_neural_linear_learns_what_a_line_cannot(play):
    env = Nonlinear(features=2, actions=3, noise=0.1)
    neural, linear = (
        play(torchcb.UCB(oracle(env.spec)), env, 1500, batch_size=50)[-500:].sum()
        for oracle in (NeuralLinear, Ridge)
    )
    assert neural < linear / 2


def test_a_module_that_scores_actions_together_is_refused(stream, unchanged):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Linear(2, 1)

        def forward(self, x, features):
            return self.last(features - features.mean(1, keepdim=True))[..., 0]

    with torchcb.core.seeded(0):
        oracle = NeuralLinear(Spec(0, 3, 2), Centred())
    context = Context(action_features=torch.randn(8, 3, 2, generator=stream))
    with unchanged(oracle), pytest.raises(ValueError, match="its own features alone"):
        oracle.update(context, torch.arange(8) % 3, torch.arange(8))


def test_a_module_with_too_few_outputs_is_refused(unchanged):
    with torchcb.core.seeded(0):
        oracle = NeuralLinear(Spec(2, 3), nn.Linear(2, 2))
    with unchanged(oracle), pytest.raises(ValueError, match="the module's output"):
        oracle.update(Context(torch.eye(2)), torch.arange(2), torch.arange(2))


def test_a_module_whose_last_defined_layer_does_not_run_last_is_refused():
    class HeadFirst(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    with torchcb.core.seeded(0):
        oracle = NeuralLinear(Spec(2, 3), HeadFirst(nn.Linear(5, 3), nn.Linear(2, 5)))
    with pytest.raises(ValueError, match="defines last to run last"):
        oracle(Context(torch.eye(2)))
