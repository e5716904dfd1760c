"""Every agent in each of its main forms. A form is named CLASS or CLASS-WHAT.

The tests in this folder run over the whole roster. One that leaves an agent out says why.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

import torchcb
from torchcb import Spec, oracles
from torchcb.core import generator, seeded
from torchcb.envs import Product, Sphere
from torchcb.reduction.features import count_features


class Network(nn.Module):
    """A user's own module, for any spec."""

    def __init__(self, spec, dropout=0.0):
        super().__init__()
        with seeded(0, "network"):
            self.first = nn.Linear(spec.size + spec.action_features, 16)
            self.norm, self.dropout = nn.LayerNorm(16), nn.Dropout(dropout)
            self.last = nn.Linear(16, 1 if spec.action_features else spec.actions)

    def forward(self, x, action_features=None):
        if action_features is not None:
            parts = [] if x is None else [x[:, None].expand(-1, action_features.shape[1], -1)]
            x = torch.cat([*parts, action_features], 2)
        hidden = self.norm(self.first(x.to(self.first.weight.dtype))).relu()
        return self.last(self.dropout(hidden)).flatten(1)


def neural(spec, **options):
    return oracles.Neural(Network(spec), spec, lr=0.02, replays=8, **options)


def mixture(spec, **options):
    members = [oracles.Ridge(spec, **options), oracles.ScaledRidge(spec, **options)]
    return oracles.Mixture(spec, members, **options)


#: Each built-in oracle, as small as it can be and still learn.
ORACLES = {
    "Blend": partial(oracles.Blend, capacity=50, hidden=(16,), replays=8),
    "Hashed": partial(oracles.Hashed, bits=12),
    "Kernel": partial(oracles.Kernel, capacity=50),
    "MLP": partial(oracles.MLP, hidden=(16,), lr=0.02, replays=8),
    "Mixture": mixture,
    "Neural": neural,
    "NeuralLinear": partial(oracles.NeuralLinear, hidden=(16, 8)),
    "Ridge": oracles.Ridge,
    "ScaledRidge": oracles.ScaledRidge,
}


def over(agent, oracle="Ridge", **fixed):
    """Builds the agent over that built-in oracle, or over what `oracle=` makes of the spec."""

    def build(spec, oracle=ORACLES[oracle], **options):
        return agent(oracle(spec), **{"spec": spec} | fixed | options)

    build.oracle = ORACLES[oracle]
    return build


def batched(spec, **options):
    return torchcb.BatchedReduction(replace(spec, horizon=spec.horizon or 5000), **options)


def known(spec, **options):
    shape = 100, 6, count_features("KnownReduction", spec)
    support = normalize(torch.randn(shape, generator=generator(0, "support")), dim=2)
    return torchcb.KnownReduction(spec, support, **options)


AGENTS = {
    "BatchedReduction": partial(batched, max_contexts=100),
    "Boltzmann": over(torchcb.Boltzmann),
    "EXP4": partial(torchcb.EXP4, policies=32),
    "EpsilonGreedy": over(torchcb.EpsilonGreedy),
    "EpsilonGreedy-constant": over(torchcb.EpsilonGreedy, epsilon=0.1),
    "ExploreFirst": over(torchcb.ExploreFirst, budget=100),
    "FALCON": over(torchcb.FALCON),
    "FastCB": over(torchcb.FastCB),
    "FastCB-reward": over(torchcb.FastCB, small="reward"),
    "Greedy": over(torchcb.Greedy),
    "KnownReduction": known,
    "LinTS": torchcb.LinTS,
    "LinUCB": torchcb.LinUCB,
    "PolicyEpsilonGreedy": torchcb.PolicyEpsilonGreedy,
    "PolicyEpsilonGreedy-finite": partial(torchcb.PolicyEpsilonGreedy, policies=32),
    "PolicyExploreFirst": partial(torchcb.PolicyExploreFirst, budget=100),
    "PolicyExploreFirst-finite": partial(torchcb.PolicyExploreFirst, policies=32, budget=100),
    "ProductReduction": torchcb.ProductReduction,
    "Reduction": partial(torchcb.Reduction, max_contexts=100),
    "SpannerIGW": over(torchcb.SpannerIGW),
    "SquareCB": over(torchcb.SquareCB),
    **{f"SquareCB-{name}": over(torchcb.SquareCB, name) for name in ORACLES if name != "Ridge"},
    "Thompson": over(torchcb.Thompson),
    "Thompson-NeuralLinear": over(torchcb.Thompson, "NeuralLinear"),
    "UCB": over(torchcb.UCB),
    "UCB-NeuralLinear": over(torchcb.UCB, "NeuralLinear"),
    "Uniform": torchcb.Uniform,
}
CLASSES = [name for name in AGENTS if "-" not in name]
OVER_AN_ORACLE = [name for name in CLASSES if hasattr(AGENTS[name], "oracle")]
REDUCTIONS = [name for name in CLASSES if name.endswith("Reduction")]
NO_ACTIONS = {"ProductReduction": "it picks from a product of sets, with no mask and no floor"}


def every_agent(among=AGENTS, **reasons):
    """Runs a test for each `name`, but for the classes or forms whose reason is given."""
    assert set(reasons) <= set(AGENTS)
    kept = [name for name in among if not {name, name.partition("-")[0]} & set(reasons)]
    return pytest.mark.parametrize("name", kept)


def because(reason, *names):
    return dict.fromkeys(names, reason)


def problem(name):
    """Six actions in three dimensions, or the product that is most like them."""
    return (Product if name == "ProductReduction" else Sphere)(features=3, actions=6, noise=0.2)


def build(name, **options):
    """A new agent for its `problem`. The number of actions may vary."""
    spec = problem(name).spec
    return AGENTS[name](spec if spec.coordinates else Spec(0, None, 3), **options)
