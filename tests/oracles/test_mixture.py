import pytest
import torch

import torchcb
from torchcb import Context, Oracle, Spec, SquareCB
from torchcb.envs import Linear
from torchcb.oracles import MLP, Kernel, Mixture, Ridge
from torchcb.oracles.mixture import Stacking
from torchcb.testing import check_oracle

SPEC = Spec(4, 3)


class Noisy(Oracle):
    """A user's oracle that draws from the global generator and has dropout."""

    def __init__(self):
        super().__init__()
        self.dropout, self.level = torch.nn.Dropout(), torch.nn.Buffer(torch.zeros(3))

    def forward(self, context):
        return self.dropout(self.level.expand(len(context), -1))

    def update(self, context, action, reward):
        self.level.copy_(reward.mean() + 0.01 * torch.randn(3))


def test_conforms_with_a_users_oracle_among_its_own():
    check_oracle(lambda spec: Mixture(spec, [Ridge(spec), Noisy()]))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(("sizes", "best"), [([1, 1], 1 / 2), ([1, 2**0.5], 2 / 3), ([1, 50], 1)])
def test_independent_errors_are_weighted_by_precision(sizes, best, unit, stream, device):
    stacking = Stacking(2).to(device)
    errors = unit * torch.randn(4000, 2, generator=stream).double() * torch.tensor(sizes)
    for batch in errors.split(100):
        stacking.add(batch.to(device))
    assert stacking.weights.tolist() == pytest.approx([best, 1 - best], abs=0.03)


def test_a_late_learner_takes_over():
    stacking = Stacking(2)
    for late in [3.0] * 100 + [0.5] * 900:
        stacking.add(torch.tensor([[1, late]]).double())
    assert stacking.weights[1] > 0.99


def test_oracles_are_judged_before_they_see_the_reward(play):
    # Judged afterwards, the kernel, which all but interpolates, would win.
    env = Linear(4, 3)
    mixture = Mixture(env.spec, [Ridge(env.spec), Kernel(env.spec)])
    play(SquareCB(mixture), env, 1000, batch_size=25)
    assert mixture.stacking.weights[0] > 0.8


def test_it_has_a_width_only_if_one_of_its_oracles_has():
    assert Mixture(SPEC, [MLP(SPEC), Ridge(SPEC)]).offers("width")
    with pytest.raises(ValueError, match="UCB needs one with a width"):
        torchcb.UCB(Mixture(SPEC, [MLP(SPEC)]))


def test_it_is_saved_with_its_oracles(tmp_path, play):
    agent = SquareCB(Mixture(SPEC, [Ridge(SPEC, penalty=3), Kernel(SPEC)]))
    play(agent, Linear(4, 3), 100, batch_size=20)
    torchcb.save(agent, tmp_path / "agent.pt")
    context = Context(torch.eye(4))
    assert torch.equal(torchcb.load(tmp_path / "agent.pt").oracle(context), agent.oracle(context))


@pytest.mark.parametrize("oracles", [[], [Ridge], Ridge(SPEC), [Ridge(SPEC)] * 2])
def test_anything_but_distinct_oracles_is_refused(oracles):
    with pytest.raises(ValueError, match="oracles: expected 1 to 8"):
        Mixture(SPEC, oracles)


@pytest.mark.parametrize(
    "fault",
    [lambda v: v * torch.nan, lambda v: v + torch.inf, lambda v: v[:, :1], torch.Tensor.tolist],
)
def test_a_members_bad_answer_is_named_and_changes_nothing(fault, play, unchanged):
    agent = SquareCB(Mixture(SPEC, [Ridge(SPEC), own := Noisy()]))
    play(agent, Linear(4, 3), 10, batch_size=5)
    decision = agent.act(torch.eye(4))
    own.register_forward_hook(lambda *call: fault(call[-1]))
    for call in (lambda: agent.act(torch.eye(4)), lambda: agent.learn(decision, torch.ones(4))):
        with unchanged(agent), pytest.raises(ValueError, match="Noisy's predictions: expected"):
            call()


def test_a_kernel_of_another_spec_refuses_the_rows_whole(unchanged):
    mixture = Mixture(Spec(2, 3), [Kernel(Spec(2, 2))])
    with (
        unchanged(mixture),
        pytest.raises(ValueError, match=r"Kernel's predictions: expected shape \(3, 3\)"),
    ):
        mixture.update(Context(torch.eye(3, 2)), torch.arange(3), torch.arange(3.0))


class Counting(Oracle):
    def __init__(self, picky=False):
        super().__init__()
        self.picky, self.rows = picky, []

    def forward(self, context):
        return torch.zeros(len(context), 3)

    def update(self, context, action, reward):
        self.rows += context.round.tolist()
        if self.picky and (reward < 0).any():
            raise ValueError("no refunds")


def test_every_member_learns_each_good_row_once_though_one_refuses_a_batch():
    network = torchcb.oracles.Neural(torch.nn.Linear(4, 3), SPEC, replays=1)
    members = [Ridge(SPEC), Counting(), network, Counting(picky=True)]
    ledger = torchcb.Ledger(SquareCB(Mixture(SPEC, members)), window=1)
    ledger.reward(ledger.act(torch.ones(64, 4), now=0)[0], [-1] + [1] * 63, now=0)
    ledger.advance(2)
    assert members[1].rows == members[3].rows == [*range(1, 64)]
    assert members[0].rewards.count == network.replay.count == 63
