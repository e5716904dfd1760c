"""A user's network is trained, acts in eval mode, and keeps its frozen layers."""

import copy

import pytest
import torch

from torchcb.agents import PolicyClass
from torchcb.oracles import Neural, NeuralLinear

from .roster import (
    CLASSES,
    OVER_AN_ORACLE,
    REDUCTIONS,
    Network,
    because,
    build,
    every_agent,
    problem,
)


@every_agent(
    CLASSES,
    EXP4="its policies are fixed",
    **because("it takes no network", "LinTS", "LinUCB", "Uniform", *REDUCTIONS),
)
def test_a_network_trains_acts_without_dropout_and_keeps_its_frozen_layer(name, play, context):
    env = problem(name)
    network = Network(env.spec, dropout=0.5)
    network.first.requires_grad_(False)
    before = copy.deepcopy(network)
    if name not in OVER_AN_ORACLE:
        agent = build(name, policies=network)
    elif name in ("Thompson", "UCB"):
        agent = build(name, oracle=lambda spec: NeuralLinear(spec, network))
    else:
        agent = build(name, oracle=lambda spec: Neural(network, spec, replays=4))
    play(agent, env, 100, batch_size=50)
    assert not torch.equal(network.last.weight, before.last.weight)
    assert torch.equal(network.first.weight, before.first.weight)

    with_dropout = agent.train().probs(context)
    for layer in agent.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    assert torch.equal(agent.probs(context), with_dropout)


class Networks(PolicyClass):
    """Two fixed policies, for and against a network's scores."""

    def __init__(self, spec, dropout):
        super().__init__(2)
        self.network = Network(spec, dropout)

    def forward(self, context):
        scores = self.network(None, context.action_features)
        return torch.stack([scores, -scores], 1).softmax(2)


@pytest.mark.parametrize("name", ["EXP4", "PolicyEpsilonGreedy", "PolicyExploreFirst"])
def test_a_class_of_policies_acts_without_dropout(name, play, context):
    env = problem(name)
    agents = [build(name, policies=Networks(env.spec, dropout)) for dropout in (0, 0.5)]
    for agent in agents:
        play(agent, env, 100, batch_size=50)
    torch.testing.assert_close(*(agent.state_dict() for agent in agents), rtol=0, atol=0)
    assert torch.equal(*(agent.probs(context) for agent in agents))
