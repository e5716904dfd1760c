"""What a user's class keeps in ordinary attributes is saved, or else saving is refused."""

import copy
import ctypes
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDRegressor
from sklearn.preprocessing import StandardScaler
from torch import nn

import torchcb
from torchcb import Context, Oracle, SquareCB, load, oracles, save
from torchcb.envs import Linear

ENV = Linear(4, 3)


class Holder(Oracle):
    """Replaces `before` with `after` when it first learns."""

    def __init__(self, before=None, after=None):
        super().__init__(ENV.spec)
        self.value, self.change = before, lambda: after

    def forward(self, context):
        return torch.zeros(len(context), 3, device=context.device)

    def update(self, context, action, reward):
        self.value = self.change()


def saved_and_loaded(oracle, new, play, folder, rounds=30):
    play(agent := SquareCB(oracle), ENV, rounds)
    save(agent, folder / "agent.pt")
    return agent, load(folder / "agent.pt", new)


@pytest.mark.parametrize(
    "value",
    [
        {1: [0.5, float("inf")], ("a", 2): {"é": None, "=1": (True, b"\x00")}, 2**70: set("a")},
        [np.arange(6).reshape(2, 3).T, np.float32(0.1), torch.ones(2, dtype=torch.float16)],
        deque([(torch.zeros(2), 1)], maxlen=5),
        [Counter(a=2), OrderedDict(b=1, a=2), frozenset([3]), defaultdict(list, a=[1])],
        [defaultdict(Counter, a=Counter(b=1)), defaultdict(deque), defaultdict(bool)],
        {"weights": torch.zeros(2, requires_grad=True)},
        Context(torch.ones(2, 4)),
        "a text",
        [],
        None,
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_comes_back_as_it_was(value, play, tmp_path):
    _, loaded = saved_and_loaded(Holder(0, value), Holder(0), play, tmp_path)
    assert repr(loaded.oracle.value) == repr(value)


class Everything(Oracle):
    def __init__(self):
        super().__init__(ENV.spec)
        self.counts = defaultdict(lambda: defaultdict(lambda: 1))
        self.weights = [torch.zeros(4, requires_grad=True) for _ in range(3)]
        self.descent = torch.optim.SGD(self.weights, lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.descent, 0.9)
        self.numpy, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.python, self.lock, self.method = random.Random(0), threading.Lock(), self.forward
        self.scaler = StandardScaler()
        self.scaler.fit(np.eye(4))

    def forward(self, context):
        means = context.x @ torch.stack(self.weights, 1)
        return means + getattr(self, "latest", torch.zeros(3, device=means.device))

    def update(self, context, action, reward):
        self.counts[len(context)][action[0].item()] += 1
        noise = self.numpy.random() + self.legacy.rand() + self.python.random()
        self.descent.zero_grad()
        (self(context).gather(1, action[:, None])[:, 0] - reward - noise).square().mean().backward()
        self.descent.step()
        self.scheduler.step()
        self.latest = torch.full((3,), self.counts[1][0] / 100, device=reward.device)


def test_weights_in_a_list_a_scheduler_and_generators_continue_exactly(play, tmp_path, device):
    agent, loaded = saved_and_loaded(Everything(), Everything(), play, tmp_path)
    for each in (agent, loaded):
        play(each.to(device), ENV, 120, start=30)
    assert loaded.oracle.counts == agent.oracle.counts
    assert loaded.oracle.weights[0].device.type == device.type
    assert torch.equal(*(each.probs(torch.ones(1, 4)) for each in (agent, loaded)))


def test_restored_tensors_follow_the_agents_device(play, device):
    play(agent := SquareCB(Holder(after={"rows": [torch.ones(2)]})), ENV, 1)
    (other := SquareCB(Holder()).to(device)).load_state_dict(agent.state_dict())
    assert other.oracle.value["rows"][0].device.type == device.type
    assert other.to("meta").oracle.value["rows"][0].is_meta


class Foreign(Holder):
    def __init__(self):
        super().__init__()
        self.models = {}

    def update(self, context, action, reward):
        model = self.models.setdefault(0, SGDRegressor(random_state=0))
        model.partial_fit(context.x.cpu().numpy(), reward.cpu().numpy())


def test_another_librarys_model_is_refused_and_the_old_file_stays(play, tmp_path):
    save(agent := SquareCB(Foreign()), path := tmp_path / "agent.pt")
    play(agent, ENV, 2)
    with pytest.raises(ValueError, match=r"Foreign.models: .*SGDRegressor.*get_extra_state"):
        save(agent, path)
    assert load(path, Foreign()).learned == 0


def test_a_run_is_refused_at_its_first_reward(tmp_path):
    with pytest.raises(ValueError, match=r"Foreign\.models"):
        torchcb.train(agent := SquareCB(Foreign()), ENV, 5000, tmp_path, delay=3)
    assert agent.learned == 1


class Opaque:
    def __init__(self):
        self.handle = ctypes.pointer(ctypes.c_int())


class InPlace(Holder):
    def update(self, context, action, reward):
        self.change()(self.value)


@pytest.mark.parametrize(
    "oracle",
    [
        lambda: InPlace(SGDRegressor(), lambda model: model.partial_fit([[1.0]], [1.0])),
        lambda: InPlace([nn.Linear(1, 1)], lambda layers: layers[0].bias.data.add_(1)),
        lambda: InPlace(Opaque(), id),
        lambda: Holder(after=np.random.default_rng(0)),
    ],
    ids=["changed in place", "unregistered layer", "cannot be seen into", "made late"],
)
def test_what_may_have_changed_is_refused(oracle, play, tmp_path):
    with pytest.raises(ValueError, match=r"\.value: .* cannot be saved"):
        saved_and_loaded(oracle(), None, play, tmp_path)


class WithExtraState(Foreign):
    def get_extra_state(self):
        return [model.coef_.tolist() for model in self.models.values()]

    def set_extra_state(self, state):
        self.restored = state


class WithCache(Foreign):
    unsaved = ("models",)


def test_both_remedies_work(play, tmp_path):
    agent, loaded = saved_and_loaded(WithExtraState(), WithExtraState(), play, tmp_path)
    assert loaded.oracle.restored == [agent.oracle.models[0].coef_.tolist()]
    _, loaded = saved_and_loaded(WithCache(), WithCache(), play, tmp_path)
    assert loaded.oracle.models == {}


def test_a_copy_has_not_changed(play, tmp_path):
    oracle = copy.deepcopy(InPlace(StandardScaler().fit(np.eye(2)), id))
    assert saved_and_loaded(oracle, InPlace(), play, tmp_path)[1].learned == 30


@pytest.mark.parametrize("base", ["Blend", "Kernel", "MLP", "NeuralLinear", "Ridge", "ScaledRidge"])
def test_a_subclass_of_a_built_in_oracle_continues_exactly(base, play, tmp_path):
    own = type("Own", (getattr(oracles, base),), {"__module__": __name__})
    agents = saved_and_loaded(own(ENV.spec), own(ENV.spec), play, tmp_path)
    assert torch.equal(*(play(agent, ENV, 60, start=30) for agent in agents))


class Scripted(Holder):
    def __init__(self, build, step):
        super().__init__()
        self.step = step
        build(self)

    def update(self, context, action, reward):
        self.step(self)


def share(own):
    own.value = own.other = []


def setting(make):
    return lambda own: setattr(own, "value", make())


@pytest.mark.parametrize(
    ("build", "step", "message"),
    [
        (id, setting(lambda: nn.Linear(1, 1)), "added after the constructor"),
        (setting(nn.ModuleList), lambda own: own.value.append(nn.Linear(1, 1)), "added after"),
        (setting(lambda: (1 / t for t in range(1, 99))), lambda own: next(own.value), "generator"),
        (share, lambda own: own.other.append(1), "two places"),
        (setting(list), lambda own: own.value.append(own.value), "within itself"),
        (id, setting(lambda: defaultdict(lambda: 1)), "factory"),
        (setting(dict), lambda own: own.value.update(a=defaultdict(lambda: 1)), "factory"),
    ],
)
def test_what_a_new_instance_would_not_get_back_is_refused(build, step, message, play, tmp_path):
    with pytest.raises(ValueError, match=rf"Scripted\.value\S*: .*{message}"):
        saved_and_loaded(Scripted(build, step), None, play, tmp_path)


def test_a_new_agent_does_not_hide_a_late_submodule(play, tmp_path):
    play(SquareCB(oracle := Scripted(id, setting(lambda: nn.Linear(1, 1)))), ENV, 1)
    with pytest.raises(ValueError, match="added after the constructor"):
        save(SquareCB(oracle), tmp_path / "agent.pt")


def test_a_shared_list_that_has_not_changed_stays_shared(play, tmp_path):
    _, loaded = saved_and_loaded(Scripted(share, id), Scripted(share, id), play, tmp_path)
    assert loaded.oracle.value is loaded.oracle.other


def test_a_lazy_module_is_a_remedy_for_a_late_one(play, tmp_path):
    parts = setting(lambda: nn.LazyLinear(1)), lambda own: own.value(torch.ones(3))
    agent, loaded = saved_and_loaded(Scripted(*parts), Scripted(*parts), play, tmp_path)
    assert torch.equal(loaded.oracle.value.weight, agent.oracle.value.weight)
