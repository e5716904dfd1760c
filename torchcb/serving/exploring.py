"""Uniform play that a ledger mixes into its agent's, so that its log can judge other policies.

Unlike an agent's `floor` it is a share, so it suits any K, and it outlasts a change of agent.
"""

from dataclasses import replace

from torch import Tensor

from torchcb.agents import Agent, SquareCB
from torchcb.agents.continuous import played_within
from torchcb.core import Decision, generator, pick
from torchcb.core.randomness import uniform_draws
from torchcb.functional import sample, with_epsilon


def explored(decision: Decision, share: float, agent: Agent) -> Decision:
    """The same rounds, with actions that are drawn anew from (1 - share) p + share / K."""
    if not share:
        return decision
    stream = generator(agent.seed, "explore", int(decision.context.round[0]))

    def draws(count: int) -> Tensor:
        return uniform_draws(len(decision) * count, stream, agent.device).view(-1, count)

    if decision.slots and isinstance(agent, SquareCB):
        slates = agent.fill(decision.context, decision.extras, draws(decision.slots), share)
        return replace(slates, catalogue=decision.catalogue)
    probs = with_epsilon(decision.probs, share, decision.context.mask)
    if agent.spec and agent.spec.interval:
        cell, point, density = played_within(probs, draws(2), agent.spec.interval)
        return Decision(decision.context, point, density, probs, decision.extras | {"cell": cell})
    action = sample(probs, draws(1)[:, 0])
    return replace(decision, action=action, propensity=pick(probs, action), probs=probs)
