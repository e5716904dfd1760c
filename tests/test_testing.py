"""The conformance checks must fail on the faults that they claim to find."""

from types import SimpleNamespace

import pytest
import torch

from torchcb import Agent, Context, Oracle, Spec
from torchcb.envs import Environment, Rounds
from torchcb.testing import check_agent, check_env, check_oracle


class Means(Oracle):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("means", torch.zeros(spec.actions))

    def forward(self, context):
        return self.means.expand(len(context), -1)

    def update(self, context, action, reward):
        self.means.index_add_(0, action, 0.02 * (reward - self.means[action]))


class Deaf(Means):
    def update(self, context, action, reward):
        pass


class Restless(Means):
    def forward(self, context):
        self.means += 1e-3
        return super().forward(context)


class Forgetful(Means):
    def __init__(self, spec):
        Oracle.__init__(self, spec)
        self.kept = SimpleNamespace(means=torch.zeros(spec.actions))

    @property
    def means(self):
        return self.kept.means


class Leaky(Means):
    def forward(self, context):
        return super().forward(context) + 0.1 * context.x.mean()


@pytest.mark.parametrize(
    ("oracle", "rule"),
    [
        (Deaf, "lower the error"),
        (Restless, "change no state"),
        (Forgetful, "all state must be in state_dict"),
        (Leaky, "rest of its batch"),
    ],
)
def test_check_oracle_finds(oracle, rule):
    check_oracle(Means)
    with pytest.raises(AssertionError, match=rule):
        check_oracle(oracle)


class Random(Agent):
    def policy(self, context):
        weights = torch.rand(context.mask.shape) * context.mask
        return weights / weights.sum(1, keepdim=True)

    def update(self, decision, reward):
        pass


class IgnoresMasks(Random):
    def policy(self, context):
        return torch.full(context.mask.shape, 1 / 3)


class AlwaysSure(Random):
    def decide(self, context):
        decision = super().decide(context)
        decision.propensity = torch.ones_like(decision.propensity)
        return decision


def test_check_agent_finds_false_probabilities():
    check_agent(Random)
    with pytest.raises(ValueError, match="0 for a masked action"):
        check_agent(IgnoresMasks)
    with pytest.raises(AssertionError, match="propensity"):
        check_agent(AlwaysSure)


class Batched(Environment):
    spec = Spec(1, 2)

    def draw(self, start, stop):
        x = torch.rand(stop - start, 1, generator=torch.Generator().manual_seed(start))
        return Rounds(Context(x), x.expand(-1, 2))


def test_check_env_finds_rounds_that_depend_on_batching():
    with pytest.raises(AssertionError, match="their numbers and the seed alone"):
        check_env(Batched)
