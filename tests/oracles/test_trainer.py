"""The options that `Neural`, `MLP` and `NeuralLinear` share, and sparse embeddings."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchcb
from torchcb import Context, Spec, SquareCB
from torchcb.core import seeded
from torchcb.envs import Linear
from torchcb.oracles import MLP, Neural, NeuralLinear

SPEC = Spec(4, 3)
SHARED = {"loss", "optimizer", "lr", "replays", "minibatch", "capacity", "averaging", "seed"}
SHARED |= {"scheduler", "clip_norm", "groups"}


def network():
    with seeded(0):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def table(rows, sparse=True):
    with seeded(0):
        return nn.Sequential(nn.Embedding(rows, 4, sparse=sparse), nn.Flatten(), nn.Linear(4, 3))


def teach(oracle, x):
    oracle.update(Context(x), torch.arange(len(x)) % 3, torch.arange(len(x)) % 2)


@pytest.mark.parametrize("cls", [Neural, MLP, NeuralLinear])
def test_they_share_their_options(cls):
    assert inspect.signature(cls).parameters.keys() >= SHARED


@pytest.mark.parametrize(
    ("build", "scheduler"),
    [
        (lambda **o: Neural(network(), **o), lambda o: lr_scheduler.LambdaLR(o, lambda t: 0.9**t)),
        (partial(MLP, SPEC, (8,)), partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=99)),
        (partial(NeuralLinear, SPEC), partial(lr_scheduler.ReduceLROnPlateau, patience=2)),
    ],
)
def test_a_scheduler_goes_on_from_where_it_was_saved(build, scheduler, play, tmp_path):
    agent, env = SquareCB(build(scheduler=scheduler, replays=64)), Linear(4, 3)
    play(agent, env, 20, batch_size=5)
    torchcb.save(agent, tmp_path / "agent.pt")
    module = network() if type(agent.oracle) is Neural else None
    loaded = torchcb.load(tmp_path / "agent.pt", module, scheduler=scheduler)
    for each in (agent, loaded):
        play(each, env, 40, 20, batch_size=5)
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)
    assert getattr(loaded.oracle, "network", loaded.oracle).trainer.schedulers[0].last_epoch == 40


def test_a_scheduler_that_would_not_be_saved_is_refused():
    def optimizer(parameters, lr):
        return lr_scheduler.StepLR(optim.SGD(parameters, lr), 5).optimizer

    with pytest.raises(ValueError, match="pass that as scheduler="):
        Neural(network(), optimizer=optimizer)


@pytest.mark.parametrize(("build", "x"), [(network, torch.eye(4)), (partial(table, 9), [[1], [2]])])
def test_clipping_bounds_a_step(build, x):
    module, before = build(), nn.utils.parameters_to_vector(build().parameters())
    options = {"optimizer": "sgd", "lr": 1, "replays": 64 // len(x), "clip_norm": 1e-3}
    teach(Neural(module, **options), torch.as_tensor(x))
    moved = nn.utils.parameters_to_vector(module.parameters()) - before
    assert moved.norm().item() == pytest.approx(1e-3, rel=0.01)


def test_a_group_goes_by_the_longest_name_that_fits():
    module, before = network(), network().state_dict()
    teach(Neural(module, groups={"0": {"lr": 0}, "0.bias": {"lr": 0.1}}, replays=16), torch.eye(4))
    moved = {name: (w - before[name]).abs().max().item() for name, w in module.state_dict().items()}
    expected = {"0.weight": 0, "0.bias": 0.1, "2.weight": 0.003, "2.bias": 0.003}
    assert moved == pytest.approx(expected, rel=0.01)  # Adam's first step is the rate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"encoder": {"lr": 1}}}, "names of layers or weights, got 'encoder'"),
        ({"groups": {"0": {"rate": 1}}}, "got 'rate'"),
        ({"groups": {"0": 0.1}}, "groups: expected such as"),
        ({"scheduler": "cosine"}, "scheduler: expected a function"),
        ({"scheduler": lambda optimizer: None}, "expected an LRScheduler"),
        ({"clip_norm": 0}, "clip_norm: expected"),
        ({"loss": "huber"}, "loss: expected one of"),
        ({"loss": nn.functional.cross_entropy}, "each row by itself.* got cross_entropy"),
        ({"loss": nn.CrossEntropyLoss()}, "got CrossEntropyLoss"),
        ({"loss": lambda o, t: -torch.cosine_similarity(o, t, 0)}, "compares rows"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Neural(network(), **options)


class Largest(TorchDispatchMode):
    """Finds the most numbers in a dense tensor that an operation makes, or changes as a whole."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        partly = any(t.is_sparse for t in tensors) or function.is_view
        if not (partly or any(word in str(function) for word in ("index", "embedding"))):
            self.size = max([self.size, *(tensor.numel() for tensor in tensors)])
        return result


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_no_operation_goes_over_a_whole_large_table(optimizer, sparse, stream):
    oracle = Neural(module := table(50_000, sparse), optimizer=optimizer, clip_norm=1)
    before, ids = module[0].weight.clone(), torch.randperm(50_000, generator=stream)[:30, None]
    teach(oracle, ids[:6])
    with Largest() as largest:
        for batch in ids[6:].split(6):
            teach(oracle, batch)
    assert largest.size < 5000
    moved = (module[0].weight != before).any(1).nonzero()
    assert len(moved) > 20
    assert torch.isin(moved, ids).all()
    assert module[0].sparse == sparse


def test_a_failed_update_gives_back_the_rows_and_the_schedule(unchanged):
    calls = []

    def loss(outputs, targets):
        calls.append(len(outputs))
        return (outputs - targets).square() / (calls.count(64) != 6)

    oracle = Neural(table(9), loss=loss, scheduler=partial(lr_scheduler.StepLR, step_size=1))
    teach(oracle, torch.arange(4).view(4, 1))
    with unchanged(oracle), pytest.raises(ValueError, match="diverged"):
        teach(oracle, torch.arange(9).view(9, 1))


def test_an_optimizer_that_spreads_a_gradient_gets_a_dense_one():
    oracles = [
        Neural(table(9, sparse), optimizer=partial(optim.SGD, momentum=0.9))
        for sparse in (True, False)
    ]
    for oracle in oracles:
        teach(oracle, torch.arange(9).view(9, 1))
    torch.testing.assert_close(*(copy.copy(oracle.module.state_dict()) for oracle in oracles))


def test_a_failed_load_takes_back_the_head_that_it_made(unchanged, stream):
    teach(taught := Neural(network()), torch.randn(12, 4, generator=stream))
    with unchanged(new := Neural(network())), pytest.raises(ValueError, match=r"Unexpected.*stray"):
        new.load_state_dict(taught.state_dict() | {"stray": torch.zeros(())})


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw"},
        {"groups": {"0": {"weight_decay": 0.1}}},
        {"optimizer": "sgd", "groups": {"0": {"weight_decay": 0.1}}},
    ],
)
def test_a_large_table_decays_as_a_small_one_does(options, sparse):
    small, large = table(9, sparse=False), table(20_000, sparse)
    large.load_state_dict(small.state_dict() | {"0.weight": large[0].weight})
    large[0].weight.data[:9] = before = small[0].weight.detach().clone()
    for module in (small, large):
        teach(Neural(module, lr=0.1, **options), torch.arange(6).view(6, 1))
    torch.testing.assert_close(large[0].weight[:9], small[0].weight)
    assert large[0].weight[8].norm() < before[8].norm()


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw", "groups": {"0": {"weight_decay": 0}}},
        {"optimizer": "sgd", "groups": {"2": {"weight_decay": 0.1}}},
    ],
)
def test_decay_elsewhere_leaves_a_table_sparse(options):
    trainer = Neural(table(9), **options).trainer
    assert len(trainer.tables()) == 1
    assert (trainer.sparse is None) == (options["optimizer"] == "sgd")


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_schedule_counted_from_the_rounds_lasts_the_run(batch_size, play):
    cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=(steps := 35 * 24 // 64))
    oracle = Neural(network(), replays=24, scheduler=cycle)
    play(SquareCB(oracle), Linear(4, 3), 35, batch_size=batch_size)
    assert oracle.trainer.schedulers[0].last_epoch == steps
