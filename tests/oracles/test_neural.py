import copy

import pytest
import torch
from torch import nn

from torchcb import Context, Spec, SquareCB
from torchcb.core import seeded
from torchcb.envs import Linear, Nonlinear, Table
from torchcb.oracles import MLP, Neural, Ridge
from torchcb.oracles.pairs import pair, parts
from torchcb.oracles.replay import Replay
from torchcb.testing import check_oracle


@pytest.fixture(autouse=True)
def seeded_weights():
    with seeded(0, "weights"):
        yield


def noisy(spec):
    layers = nn.Linear(spec.size, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(16, spec.actions))


class Pairs(nn.Module):
    def __init__(self, mix=False):
        super().__init__()
        self.score, self.mix = nn.Linear(2, 1), mix

    def forward(self, x, action_features):
        scores = self.score(action_features).squeeze(2)
        return scores.softmax(1) if self.mix else scores


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "log"},
        {"optimizer": "adamw"},
        {"optimizer": "rmsprop"},
        {"optimizer": "sgd", "lr": 0.1, "rescale": False},
        {"optimizer": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9)},
    ],
)
def test_a_module_with_dropout_and_batch_norm_conforms(options):
    check_oracle(lambda spec: Neural(noisy(spec), replays=16, capacity=50, **options))


@pytest.mark.parametrize("spec", [Spec((2, 3), 4), Spec(3, None, 2), Spec(0, 5, 2)], ids=str)
def test_the_mlp_conforms(spec):
    check_oracle(lambda spec: MLP(spec, replays=8), spec)


def test_a_module_over_action_features_conforms():
    check_oracle(lambda spec: Neural(Pairs(), lr=0.02, replays=8), Spec(3, None, 2))


def test_a_module_that_mixes_actions_is_refused(unchanged, stream):
    oracle, context = Neural(Pairs(mix=True)), Context(None, torch.randn(4, 3, 2, generator=stream))
    with unchanged(oracle), pytest.raises(ValueError, match="its own features alone"):
        oracle.update(context, torch.zeros(4, dtype=torch.int64), torch.ones(4))


def test_it_learns_from_images(stream, play, device):
    labels = torch.randint(2, (400,), generator=stream)
    images = torch.randn(400, 1, 6, 6, generator=stream, dtype=torch.float64)
    images[labels == 1, :, :3] += 2
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    agent = SquareCB(Neural(module.to(memory_format=torch.channels_last))).to(device)
    assert play(agent, Table(images, labels), 400)[-100:].mean() < 0.1


def test_it_learns_from_tokens_with_sparse_gradients(stream, play, device):
    tokens = torch.randint(9, (500, 2), generator=stream)
    module = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Flatten(), nn.Linear(16, 3))
    agent = SquareCB(Neural(module, lr=0.01)).to(device)
    assert play(agent, Table(tokens, tokens[:, 0] % 3), 500)[-100:].mean() < 0.1


def test_whole_numbers_for_a_module_of_floats_are_named():
    with pytest.raises(ValueError, match="give measurements as floats"):
        SquareCB(Neural(nn.Linear(2, 3))).act([[1, 2]])


def test_a_strided_parameter_trains_like_a_dense_one(play):
    env, dense = Linear(4, 3), nn.Linear(4, 3)
    strided = copy.deepcopy(dense)
    strided.weight = nn.Parameter(dense.weight.detach().T.contiguous().T)
    for module in (dense, strided):
        play(SquareCB(Neural(module), gamma=0), env, 30)
    torch.testing.assert_close(strided.weight, dense.weight)


def test_the_module_is_used_as_given_and_acts_in_eval_mode(stream):
    module, context = noisy(Spec(4, 3)), Context(torch.randn(5, 4, generator=stream))
    expected = copy.deepcopy(module).eval()(context.x).detach()
    torch.testing.assert_close(Neural(module)(context).float(), expected.sigmoid())
    torch.testing.assert_close(Neural(module, loss="square")(context).float(), expected)
    assert module.training


def test_frozen_layers_are_left_alone_and_the_rest_train(play, unchanged):
    env = Linear(4, 3)
    module = noisy(env.spec)
    module[:2].requires_grad_(False)
    head = module[-1].weight.clone()
    with unchanged(module[:2]):
        play(SquareCB(Neural(module)), env, 20)
    assert not torch.equal(module[-1].weight, head)


def test_a_modules_own_train_method_is_obeyed(play, unchanged):
    class FixedStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    env = Linear(4, 3)
    module = FixedStatistics(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3))
    with unchanged(module[1]):
        play(SquareCB(Neural(module)), env, 5)


def test_the_work_follows_the_rows_not_the_calls(play):
    env, steps = Linear(4, 3), []
    for batch_size in (1, 7, 120):
        oracle = Neural(nn.Linear(4, 3), replays=10, minibatch=40)
        play(SquareCB(oracle), env, 120, batch_size=batch_size)
        owed = (oracle.credit + 10 * oracle.waiting) // 40
        steps.append(oracle.state_dict()["trainer.dense.0.step"].item() + owed)
    assert steps == [30, 30, 30]


def test_a_module_that_turns_strided_later_trains_like_a_dense_one(stream):
    dense = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    x, strided = torch.randn(8, 2, 3, 3, generator=stream), copy.deepcopy(dense)
    for module, layout in ((dense, torch.contiguous_format), (strided, torch.channels_last)):
        oracle = Neural(module)
        for _ in range(2):
            oracle.update(Context(x), torch.arange(8) % 2, x[:, 0, 0, 0])
            module.to(memory_format=layout)
    torch.testing.assert_close(strided[0].weight, dense[0].weight)


def test_sparse_adam_gets_sparse_gradients():
    oracle = Neural(nn.EmbeddingBag(2, 2, sparse=True), optimizer=torch.optim.SparseAdam, lr=0.1)
    context = Context(torch.arange(40).view(40, 1) % 2)
    oracle.update(context, torch.zeros(40).long(), context.x[:, 0])
    assert oracle(context)[:2, 0].tolist() == pytest.approx([0, 1], abs=0.25)


@pytest.mark.parametrize("spec", [Spec(3, 200), Spec(3, 4, 2), Spec(0, 4, 2)], ids=str)
@pytest.mark.parametrize("hidden", [(), (16, 8)])
def test_the_mlps_shortcuts_agree_with_its_layers(spec, hidden, stream):
    x, features = torch.randn(20, 3, generator=stream), torch.randn(20, 4, 2, generator=stream)
    context = Context(x if spec.size else None, features if spec.action_features else None)
    oracle, action = MLP(spec, hidden, lr=0.01, frequencies=2), torch.arange(20) % 4
    oracle.update(context, action, x[:, 0])
    inputs = oracle.module.standardize(pair(*parts(context))).float()
    expected = oracle.module.layers(inputs).flatten(1).double().sigmoid()
    expected = expected * oracle.rewards.span + oracle.rewards.low
    torch.testing.assert_close(oracle(context), expected, atol=1e-5, rtol=0)
    played = oracle.played(context, action)
    torch.testing.assert_close(played, expected[range(20), action], atol=1e-5, rtol=0)


def test_the_replay_keeps_the_latest_rows():
    replay, seen = Replay(10, "row"), 0
    for size in (1, 3, 4, 5, 25, 2):
        replay.add(torch.arange(seen, seen := seen + size))
        assert sorted(replay[:][0].tolist()) == list(range(max(0, seen - 10), seen))
    assert len(replay.row) == 10


def test_the_mlp_ignores_the_units_of_columns(play):
    env = Linear(3, 3)
    rounds = env.draw(0, 400)
    raw = rounds.context.x.double() * torch.tensor([1e6, 1e-6, 1]) + torch.tensor([0, 0, 1.7e9])
    tables = [Table(x, rewards=rounds.means, standardize=False) for x in (rounds.context.x, raw)]
    plain, scaled = (
        play(SquareCB(MLP(table.spec)), table, 400, batch_size=10).sum() for table in tables
    )
    assert scaled.item() == pytest.approx(plain.item(), rel=0.1)


def test_the_mlp_beats_ridge_where_means_are_not_linear(play):
    env = Nonlinear(3, 3, noise=0.1)
    mlp, ridge = (
        play(SquareCB(oracle(env.spec)), env, 1500, batch_size=25)[-500:] for oracle in (MLP, Ridge)
    )
    assert mlp.sum() < 0.5 * ridge.sum()


def test_a_decision_keeps_its_predictions_where_the_module_returns_its_weights():
    class Means(nn.Module):
        def __init__(self):
            super().__init__()
            self.means = nn.Parameter(torch.zeros(3, dtype=torch.float64))

        def forward(self, x):
            return self.means.expand(len(x), -1)

    agent = SquareCB(Neural(module := Means(), loss="square"))
    agent.learn(decision := agent.act(torch.ones(4, 2)), torch.arange(4.0))
    assert module.means.any()
    assert not decision.extras["predictions"].any()
