import numpy as np
import pytest
import torch

from torchcb import Oracle, SquareCB, load, save
from torchcb.envs import Linear
from torchcb.oracles import MLP, Neural, Ridge

ENV = Linear(4, 3)


@pytest.mark.parametrize("oracle", [Ridge, MLP])
def test_loading_copies_and_continues_exactly_under_another_seed(oracle, play, unchanged, device):
    agent, other = (SquareCB(oracle(ENV.spec), seed=seed).to(device) for seed in (0, 1))
    play(agent, ENV, 60)
    other.load_state_dict(agent.state_dict())
    with unchanged(agent):
        theirs = play(other, ENV, 120, start=60)
    assert torch.equal(play(agent, ENV, 120, start=60), theirs)
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("key", ["rounds", "stream", "oracle.replay./x", "rewards.high"])
def test_loading_is_all_or_nothing(key, play, unchanged):
    agent, other = SquareCB(MLP(ENV.spec)), SquareCB(MLP(ENV.spec))
    play(agent, ENV, 30)
    play(other, ENV, 5)
    state = agent.state_dict()
    del state[key]
    with unchanged(other), pytest.raises(ValueError, match=key):
        other.load_state_dict(state)


def test_the_state_of_another_shape_is_refused(unchanged):
    agent = SquareCB(Ridge(ENV.spec))
    with unchanged(agent), pytest.raises(ValueError, match="size mismatch"):
        agent.load_state_dict(SquareCB(Ridge(Linear(5, 3).spec)).state_dict())


def test_least_squares_stays_in_float64(play, unchanged):
    agent = SquareCB(Ridge(ENV.spec))
    play(agent, ENV, 30)
    with unchanged(agent):
        agent.half()


def test_an_optimizer_follows_its_module(play, device):
    agent = SquareCB(MLP(ENV.spec))
    play(agent, ENV, 20)
    play(agent.to(device, torch.float64), ENV, 40, start=20)
    moment = agent.state_dict()["oracle.trainer.dense.0.exp_avg"]
    assert (moment.dtype, moment.device.type) == (torch.float64, device.type)


class Decaying(torch.optim.SGD):
    """Keeps its step count in its group, as schedule-free optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["lr"] = 0.1 / group["steps"]
        super().step()


def test_an_optimizer_continues_from_the_numbers_in_its_groups(play):
    agent, other = (SquareCB(Neural(torch.nn.Linear(4, 3), optimizer=Decaying)) for _ in range(2))
    play(agent, ENV, 20)
    other.load_state_dict(agent.state_dict())
    for each in (agent, other):
        play(each, ENV, 40, start=20)
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), rtol=0, atol=0)


class Unregistered(Oracle):
    def __init__(self, spec, step=0.1):
        super().__init__(spec)
        self.step, self.seen, self.best = step, 0, None
        self.sums, self.counts = torch.zeros(3), np.ones(3)
        self.bias = torch.zeros(3, requires_grad=True)
        self.descent = torch.optim.SGD([self.bias], lr=0.01)

    def forward(self, context):
        means = self.sums / torch.from_numpy(self.counts) + self.bias * self.seen
        return (self.step * means + (self.best or 0)).expand(len(context), -1)

    def update(self, context, action, reward):
        self.seen, self.best = self.seen + len(context), max(self.best or 0, reward.numpy().max())
        self.sums.index_add_(0, action, reward)
        np.add.at(self.counts, action.numpy(), 1)
        self.descent.zero_grad()
        (self.bias[action] - reward).square().mean().backward()
        self.descent.step()


def test_a_users_plain_attributes_are_saved(play, tmp_path):
    play(agent := SquareCB(Unregistered(ENV.spec)), ENV, 30)
    save(agent, tmp_path / "agent.pt")
    other = load(tmp_path / "agent.pt", module=Unregistered(ENV.spec))
    for each in (agent, other):
        play(each, ENV, 60, start=30)
    x = torch.ones(1, 4)
    assert (other.oracle.seen, other.oracle.counts.sum()) == (60, 63)
    assert torch.equal(other.probs(x), agent.probs(x))


def test_a_users_settings_stay_and_a_failed_load_changes_no_attribute(play, unchanged):
    play(agent := SquareCB(Unregistered(ENV.spec)), ENV, 30)
    other, state = SquareCB(Unregistered(ENV.spec, step=0.2)), agent.state_dict()
    with unchanged(other), pytest.raises(ValueError, match="extra"):
        other.load_state_dict(state | {"extra": torch.ones(1)})
    assert other.oracle.seen == 0
    other.load_state_dict(state)
    assert (other.oracle.seen, other.oracle.step) == (30, 0.2)
