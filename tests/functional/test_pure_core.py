"""SquareCB over Ridge is tensor work alone: one graph, a seed axis, and two reads of the host."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.func import functional_call, stack_module_state
from torch.overrides import TorchFunctionMode

from torchcb import Context, Reduction, Spec, SquareCB
from torchcb.core import pick
from torchcb.envs import Linear, Sphere
from torchcb.functional import mean_best
from torchcb.oracles import Ridge
from torchcb.reduction import expected_best_action

ENV = Linear(4, 3)


def warmed(play, seed=0):
    agent = SquareCB(Ridge(ENV.spec), seed=seed)
    play(agent, ENV, 300, batch_size=100)
    return agent


@pytest.mark.parametrize("size", [1, 8])
def test_act_and_learn_each_trace_as_one_graph(size, play):
    compiled, eager, graphs = warmed(play), warmed(play), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    act, learn = (
        torch.compile(method, fullgraph=True, backend=backend)
        for method in (compiled.act, compiled.learn)
    )
    rounds = ENV.draw(300, 300 + size)
    decision, expected = act(rounds.context.x), eager.act(rounds.context.x)
    learn(decision, reward := pick(rounds.rewards, decision.action))
    eager.learn(expected, reward)
    assert len(graphs) == 2
    assert torch.equal(decision.probs, expected.probs)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="x: expected finite numbers"):
        act(rounds.context.x * torch.nan)


class Round(torch.nn.Module):
    """What `act` and `learn` do once their inputs are checked."""

    def __init__(self, agent):
        super().__init__()
        self.agent = agent

    def forward(self, x, rewards):
        decision = self.agent.decide(Context(x))
        self.agent._update_within_fences(decision, pick(rewards, decision.action))
        self.agent.learned += len(x)
        return decision.action, decision.probs


@pytest.mark.filterwarnings("ignore:.*(performance drop|searchsorted)")
@pytest.mark.parametrize("size", [1, 2])
def test_under_vmap_over_seeds_they_match_a_plain_loop(size):
    agents = [SquareCB(Ridge(ENV.spec), seed=seed) for seed in range(3)]
    lockstep = Round(copy.deepcopy(agents[0]))
    _, state = stack_module_state([Round(agent) for agent in agents])

    @torch.vmap
    def step(state, x, rewards):
        return functional_call(lockstep, state, (x, rewards)), state

    for start in range(0, 120 * size, size):
        rounds = [Linear(4, 3, seed=seed).draw(start, start + size) for seed in range(3)]
        x = torch.stack([each.context.x for each in rounds])
        rewards = torch.stack([each.rewards for each in rounds]).double()
        (actions, probs), state = step(state, x, rewards)
        for seed, agent in enumerate(agents):
            decision = agent.act(x[seed])
            agent.learn(decision, pick(rewards[seed], decision.action))
            assert torch.equal(actions[seed], decision.action)
            torch.testing.assert_close(probs[seed], decision.probs)
    assert not torch.equal(probs[0], probs[1])


class HostReads(TorchFunctionMode):
    NAMES = "item tolist numpy cpu nonzero unique equal __bool__ __int__ __float__ __index__"

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, _, arguments=(), options=None):
        self.found += [function.__name__] * (function.__name__ in self.NAMES.split())
        return function(*arguments, **options or {})


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("spec", [Spec(4, 3), Spec(0, 3, 4)], ids=["indexed", "featured"])
def test_a_step_reads_two_values_back_to_the_host(spec, size, stream):
    agent = SquareCB(Ridge(spec), floor=0.01)
    mask = torch.tensor([True, False, True])
    with HostReads() as reads:
        for _ in range(150):
            x, features = (
                torch.randn(size, 4, generator=stream),
                torch.randn(3, 4, generator=stream),
            )
            decision = agent.act(
                *((None, features.expand(size, 3, 4)) if spec.action_features else (x, None)), mask
            )
            agent.learn(decision, torch.rand(size, generator=stream))
    assert reads.found == ["tolist"] * 300


@pytest.mark.parametrize("horizon", [None, 1000])
def test_a_round_of_the_default_reduction_reads_two_values_back(horizon):
    env = Sphere()
    agent, rounds = Reduction(replace(env.spec, horizon=horizon)), env.draw(0, 150)
    with HostReads() as reads:
        for features, rewards in zip(rounds.context.action_features, rounds.rewards, strict=True):
            decision = agent.act(action_features=features)
            agent.learn(decision, rewards[decision.action])
    assert reads.found == ["tolist"] * 300


def test_mean_best_is_g(stream):
    thetas, sets = torch.randn(3, 4, generator=stream), torch.randn(50, 6, 4, generator=stream)
    sets, weights = sets.round().double(), torch.rand(50, generator=stream).double()
    mask = (torch.rand(50, 6, generator=stream) < 0.5) | (torch.arange(6) == 5)
    expected = expected_best_action(thetas.round(), sets, mask, weights)
    torch.testing.assert_close(mean_best(thetas.round(), sets, mask, weights), expected)
