"""What `Neural` makes of a module with no options: its loss, its rate, its weights and its head."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional

import torchcb
from torchcb import Context, Spec, SquareCB
from torchcb.core import seeded
from torchcb.envs import Nonlinear, Table
from torchcb.oracles import MLP, Neural, Ridge
from torchcb.oracles.neural.losses import Link
from torchcb.oracles.neural.rates import looks_trained
from torchcb.testing import check_oracle

DIGITS = Table.digits()


@pytest.fixture(autouse=True)
def seeded_weights():
    with seeded(0, "weights"):
        yield


def layers(*middle, end=()):
    return nn.Sequential(nn.Linear(64, 32), *middle, nn.ReLU(), nn.Linear(32, 10), *end)


class Prototypes(nn.Module):
    """It has no linear layer at all."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(10, 64))

    def forward(self, x):
        return 8 - torch.cdist(x, self.centres)


@pytest.mark.parametrize(
    "build",
    [
        lambda: layers(nn.BatchNorm1d(32), nn.Dropout(0.2)),
        lambda: layers(end=[nn.Sigmoid()]),
        Prototypes,
    ],
    ids=["batch norm", "sigmoid", "no linear"],
)
def test_with_no_options_a_module_beats_ridge_on_the_digits(build, play):
    own, ridge = (
        play(SquareCB(oracle), DIGITS, 800, batch_size=16).sum()
        for oracle in (Neural(build()), Ridge(DIGITS.spec))
    )
    assert own < 0.85 * ridge


def test_real_rewards_of_any_unit_are_learned(play):
    env = Nonlinear(3, 3, noise=0.1)
    module = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 3))
    own, ridge = (
        play(SquareCB(oracle), env, 600, batch_size=20, reward=lambda r: 1e4 + 50 * r)[300:].sum()
        for oracle in (Neural(module), Ridge(env.spec))
    )
    assert own < 0.4 * ridge


@pytest.mark.parametrize(
    ("end", "loss", "link"),
    [
        ([], None, Link.LOGIT),
        ([nn.Sigmoid(), nn.Unflatten(1, (2, 5)), nn.Flatten()], None, Link.PROBABILITY),
        ([nn.Sigmoid()], "log", Link.PROBABILITY),
        ([nn.LogSoftmax(1)], None, Link.LOG_MEAN),
        ([nn.Tanh()], None, Link.MEAN),
        ([], "square", Link.MEAN),
        ([], functional.huber_loss, Link.MEAN),
        ([], lambda outputs, targets: functional.mse_loss(outputs, targets).sqrt(), Link.MEAN),
        ([nn.Sigmoid()], nn.BCELoss(), Link.MEAN),
        ([], nn.BCEWithLogitsLoss(reduction="none"), Link.LOGIT),
        ([], nn.PoissonNLLLoss(), Link.LOG_MEAN),
    ],
)
def test_each_ending_and_loss_learns_the_mean(end, loss, link):
    oracle = Neural(layers(end=end), loss=loss, lr=0.01, replays=16, minibatch=128, head=False)
    context, reward = Context(torch.ones(400, 64) / 8), (torch.arange(400) % 4 == 0).double()
    oracle.update(context, torch.zeros(400, dtype=torch.int64), reward)
    assert oracle.link == link
    assert oracle(context)[0, 0].item() == pytest.approx(0.25, abs=0.06)


def test_it_predicts_with_the_running_mean_of_its_weights(stream):
    module, x = nn.Linear(2, 2), torch.randn(6, 2, generator=stream)
    oracle = Neural(module, loss="square", replays=2, minibatch=2, averaging=0.5, head=False)
    mean = copy.deepcopy(module).requires_grad_(False)
    for row in range(6):  # one step each
        oracle.update(Context(x[row : row + 1]), torch.tensor([row % 2]), [row % 2])
        for kept, weights in zip(mean.parameters(), module.parameters(), strict=True):
            kept += (weights.detach() - kept) / (1 + 0.5 * (row + 1))
    torch.testing.assert_close(oracle(Context(x)).float(), mean(x))
    assert not torch.allclose(mean(x), module(x))


def test_the_width_is_small_where_an_action_was_tried_and_large_elsewhere(stream):
    oracle, x = Neural(nn.Linear(2, 2)), torch.randn(60, 2, generator=stream)
    oracle.update(Context(x), torch.zeros(60, dtype=torch.int64), (x[:, 0] > 0).double())
    tried, untried = oracle.width(Context(x)).mean(0)
    assert tried < 0.2
    assert untried == pytest.approx(1)
    assert oracle.width(Context(x + 20))[:, 0].mean() > 2 * tried
    assert not Neural(nn.Linear(2, 2), head=False).offers("width")


def test_the_features_of_two_towers_are_those_of_both(stream):
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.user = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))
            self.item = nn.Linear(2, 4)

        def forward(self, x, features):
            items = self.item(features.flatten(0, 1)).view(len(x), -1, 4)
            return (self.user(x).unsqueeze(1) * items).sum(2)

    x, features = torch.randn(6, 3, generator=stream), torch.randn(6, 7, 2, generator=stream)
    found = Neural(module := Towers()).features(Context(x, features))
    users = module.user[:2](x).unsqueeze(1).expand(-1, 7, -1)
    torch.testing.assert_close(found, torch.cat([features, users], 2))


def test_single_rows_are_learned_together_and_survive_saving(stream, tmp_path):
    x, action = torch.randn(204, 2, generator=stream), torch.arange(204) % 2
    reward, module = (x[:, 0] > 0).double(), nn.Linear(2, 2)
    singly, together = (SquareCB(Neural(copy.deepcopy(module), replays=8)) for _ in range(2))
    for agent in (singly, together):
        agent.oracle.update(Context(x[:200]), action[:200], reward[:200])
    for rows in torch.arange(200, 204).split(1):  # 2% of 200
        torchcb.save(singly, tmp_path / "agent.pt")
        singly = torchcb.load(tmp_path / "agent.pt", nn.Linear(2, 2))
        singly.oracle.update(Context(x[rows]), action[rows], reward[rows])
    before = together.oracle(Context(x))
    together.oracle.update(Context(x[200:204]), action[200:204], reward[200:204])
    torch.testing.assert_close(singly.oracle(Context(x)), together.oracle(Context(x)))
    assert not torch.allclose(together.oracle(Context(x)), before)


def test_a_late_action_is_found_whatever_the_rewards_offset():
    def actions(offset):
        with seeded(0):
            agent, means = SquareCB(Neural(nn.Linear(2, 4))), torch.tensor([0.5, 0.6, 0.7, 0.9])
            played = []
            for start, stop in pairwise([0, *range(1, 1002, 25)]):
                mask = torch.tensor([True, True, True, start >= 300])
                decision = agent.act(torch.randn(stop - start, 2), mask=mask)
                agent.learn(decision, offset + means[decision.action].bernoulli().double())
                played.append(decision.action)
        return torch.cat(played)

    assert torch.equal(played := actions(1000), actions(0))
    assert (played[700:] == 3).double().mean() > 0.7


def test_an_mlp_can_have_the_head():
    check_oracle(lambda spec: MLP(spec, (8,), replays=4, averaging=0.1, head=True), Spec(2, 4, 2))


def pretrained():
    module, rounds = layers(nn.BatchNorm1d(32)), DIGITS.draw(0, 900)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(
            module(rounds.context.x), rounds.rewards
        ).backward()
        optimizer.step()
    return module


def test_a_pretrained_module_is_not_wrecked(play, tmp_path):
    agent, held_out = SquareCB(Neural(module := pretrained())), DIGITS.draw(1200, 1797)

    def accuracy():
        chosen = module.eval()(held_out.context.x).argmax(1)
        return held_out.rewards[range(len(chosen)), chosen].mean()

    before = accuracy()
    mistakes = play(agent, DIGITS, 1200, start=900, batch_size=4).sum()
    assert accuracy() > before - 0.01 > 0.85
    assert mistakes < 60  # a new module makes over 120

    torchcb.save(agent, tmp_path / "agent.pt")
    loaded = torchcb.load(tmp_path / "agent.pt", layers(nn.BatchNorm1d(32))).oracle
    assert (loaded.pretrained, loaded.trainer.dense.param_groups[0]["lr"]) == (1, 1e-4)


def truncated(weights):
    nn.init.trunc_normal_(weights, std=0.1, a=-0.2, b=0.2)


@pytest.mark.parametrize(
    "init",
    [
        None,
        nn.init.kaiming_normal_,
        nn.init.orthogonal_,
        nn.init.uniform_,
        nn.init.zeros_,
        truncated,
    ],
)
def test_new_weights_do_not_look_trained(init):
    modules = [layers(), nn.Conv2d(3, 16, 3), nn.GRU(9, 9), nn.TransformerEncoderLayer(16, 2, 32)]
    for module in modules:
        for weights in module.parameters() if init else ():
            if weights.ndim > 1:
                init(weights)
        assert not looks_trained(module)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_module_may_change_its_input_in_place(frozen, stream):
    x, module, found = torch.randn(3, 12, 64, generator=stream), layers(), []
    module[0].requires_grad_(not frozen)
    for halve in (torch.Tensor.div, torch.Tensor.div_):
        own, given = copy.deepcopy(module), x.clone()
        own.register_forward_pre_hook(lambda _, inputs, halve=halve: halve(inputs[0], 2))
        agent = SquareCB(Neural(own))
        for rows, original in zip(given, x, strict=True):
            agent.learn(decision := agent.act(rows), (original[:, 0] > 0).double())
            assert torch.equal(decision.context.x, original)
            if agent.learned == 12:  # the actions so far are the same
                found.append(own[2].weight.clone())
        assert torch.equal(given, x)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("ending", "loss", "link"),
    [
        (lambda z: 1 + 4 * z.sigmoid(), None, Link.REWARD),
        (lambda z: 1 + 4 * z.sigmoid(), "square", Link.REWARD),
        (lambda z: torch.stack([3 - c.tanh() / 0.5 for c in z.T], 1), None, Link.REWARD),
        (lambda z: torch.arange(5, 15) * z.sigmoid(), None, Link.REWARD),
        (lambda z: (1 + z.tanh()) / 2, None, Link.MEAN),
        (lambda z: 1.2 * z.sigmoid() - 0.1, "square", Link.MEAN),
        (lambda z: 10 * z.tanh(), None, Link.LOGIT),
        (lambda z: z * z.sigmoid() - 1, None, Link.LOGIT),
    ],
)
def test_a_scaled_ending_learns_the_mean_rating(ending, loss, link):
    (module := layers()).register_forward_hook(lambda _, inputs, z: ending(z))
    oracle = Neural(module, loss=loss, lr=0.01, replays=16, minibatch=128, head=False)
    context, reward = Context(torch.ones(400, 64) / 8), 1.0 + 4 * (torch.arange(400) % 4 == 0)
    oracle.update(context, torch.zeros(400, dtype=torch.int64), reward)
    assert oracle.link == link
    assert oracle(context)[0, 0].item() == pytest.approx(2, abs=0.24)
