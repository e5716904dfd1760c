"""Uniform play that a ledger mixes into its agent's, so that its log can judge other policies.

Unlike an agent's `floor` it is a share, so it suits any K, and it outlasts a change of agent.
"""

from dataclasses import replace

from torchcb.core import Decision, generator, pick
from torchcb.core.randomness import uniform_draws
from torchcb.functional import sample, with_epsilon


def explored(decision: Decision, share: float, seed: int) -> Decision:
    """The same rounds, with actions that are drawn anew from (1 - share) p + share / K."""
    if not share:
        return decision
    probs = with_epsilon(decision.probs, share, decision.context.mask)
    stream = generator(seed, "explore", int(decision.context.round[0]))
    action = sample(probs, uniform_draws(len(decision), stream, probs.device))
    return replace(decision, action=action, propensity=pick(probs, action), probs=probs)
