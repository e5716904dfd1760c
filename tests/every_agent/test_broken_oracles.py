"""A user's oracle that goes wrong is named, and the agent's last good state is kept."""

import copy
import math

import pytest
import torch

import torchcb
from torchcb.core import pick
from torchcb.oracles import Mixture, Ridge

from .roster import OVER_AN_ORACLE, build, every_agent

READ_WIDTHS = ("Boltzmann", "FastCB", "SpannerIGW", "SquareCB", "Thompson", "UCB")


def fail(_):
    raise ZeroDivisionError("my own mistake")


#: What goes wrong with a method's (B, K) result, and what the user is told.
FAULTS = {
    "raises": (fail, ZeroDivisionError, "my own mistake"),
    "nan": (lambda values: values * math.nan, ValueError, "^Fragile's .*finite.* nan in row 0"),
    "infinite": (lambda values: values / 0, ValueError, "^Fragile's .*finite"),
    "one column": (lambda values: values[:, :1], ValueError, r"^Fragile's .*shape \(20, 6\)"),
    "one row": (lambda values: values[0], ValueError, r"^Fragile's .*shape \(20, 6\)"),
    "transposed": (lambda values: values.T, ValueError, r"^Fragile's .*shape \(20, 6\)"),
    "nothing": (lambda values: None, ValueError, "^Fragile's .*expected a tensor, got None"),
    "an array": (lambda values: values.numpy(), ValueError, "^Fragile's .*expected a tensor"),
}


class Fragile(torchcb.Oracle):
    """A linear model whose methods can be made to go wrong, in any copy of it too."""

    def __init__(self, spec, faults):
        super().__init__(spec)
        self.spoil = lambda method, values: faults.get(method, torch.clone)(values)
        self.register_buffer("weights", torch.zeros(3))

    def forward(self, context):
        return self.spoil("forward", context.action_features @ self.weights)

    def width(self, context):
        return self.spoil("width", context.action_features.norm(dim=2))

    def update(self, context, action, reward):
        step = reward @ pick(context.action_features, action) / len(reward)
        self.weights += self.spoil("update", step)


@pytest.fixture
def faults():
    return {}


@pytest.fixture
def make(name, faults):
    options = {"optimism": 1.0} if name == "SquareCB" else {}
    return lambda: build(name, oracle=lambda spec: Fragile(spec, faults), **options)


@pytest.fixture
def agent(make, context):
    (agent := make()).learn(agent.act(context), torch.arange(20.0))
    return agent


def check_it_goes_on(agent, twin, context, path):
    """Saved and loaded, it plays and learns as does the twin that met no fault."""
    torchcb.save(agent, path)
    loaded = torchcb.load(path, copy.deepcopy(agent.oracle))
    for one in (loaded, twin):
        one.learn(one.act(context), torch.arange(20.0))
    torch.testing.assert_close(loaded.state_dict(), twin.state_dict(), rtol=0, atol=0)


@every_agent(OVER_AN_ORACLE)
def test_a_bad_prediction_or_width_is_named(name, agent, faults, context, tmp_path):
    twin = copy.deepcopy(agent)
    for method in ["forward", "width"] if name in READ_WIDTHS else ["forward"]:
        for faults[method], error, message in FAULTS.values():
            for call in (agent.act, agent.probs):
                with pytest.raises(error, match=message):
                    call(context)
        faults.clear()
    check_it_goes_on(agent, twin, context, tmp_path / "agent.pt")


@pytest.mark.parametrize("name", READ_WIDTHS)
def test_a_negative_width_is_refused(name, agent, faults, context, unchanged):
    faults["width"] = torch.neg
    with unchanged(agent), pytest.raises(ValueError, match=r"^Fragile's width: .*row 0"):
        agent.act(context)


@every_agent(OVER_AN_ORACLE)
def test_an_update_that_raises_changes_nothing(name, agent, faults, context, tmp_path):
    decision, twin = agent.act(context), copy.deepcopy(agent)
    for faults["update"], error in ((fail, ZeroDivisionError), (torch.diag, RuntimeError)):
        with pytest.raises(error):
            agent.learn(decision, torch.full((20,), 50.0))
    faults.clear()
    check_it_goes_on(agent, twin, context, tmp_path / "agent.pt")


@every_agent(OVER_AN_ORACLE)
def test_an_update_to_nan_is_never_played_and_can_be_undone(name, agent, faults, context, tmp_path):
    twin = copy.deepcopy(agent)
    faults["update"] = FAULTS["nan"][0]
    agent.learn(agent.act(context), torch.arange(20.0))
    with pytest.raises(ValueError, match=FAULTS["nan"][2]):
        agent.act(context)
    faults.clear()
    agent.load_state_dict(twin.state_dict())
    check_it_goes_on(agent, twin, context, tmp_path / "agent.pt")


@pytest.mark.parametrize("name", ["SquareCB"])
def test_a_mixture_names_its_broken_member_and_learns_nothing(name, faults, context, unchanged):
    agent = build(name, oracle=lambda spec: Mixture(spec, [Ridge(spec), Fragile(spec, faults)]))
    agent.learn(agent.act(context), reward := torch.arange(20.0))
    decision = agent.act(context)
    with unchanged(agent):
        for faults["forward"], error, message in FAULTS.values():
            for call in (lambda: agent.act(context), lambda: agent.learn(decision, reward)):
                with pytest.raises(error, match=message):
                    call()
        faults.clear()
        faults["update"] = fail
        with pytest.raises(ZeroDivisionError):
            agent.learn(decision, reward)
