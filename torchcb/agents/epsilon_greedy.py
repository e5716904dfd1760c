"""Epsilon-greedy, over a regression oracle and over a class of policies.

It explores uniformly, whatever it has learned, and so its regret grows as T^(2/3).
"""

from typing import Literal

from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.policy_agent import Policies, PolicyAgent
from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_choice, check_number
from torchcb.functional import greedy, with_epsilon
from torchcb.functional.weighting import count_allowed
from torchcb.oracles import Oracle

Epsilon = float | Literal["decaying"]


def decaying_epsilon(actions: Tensor, round: int) -> Tensor:
    """min(1, (K / t)^(1/3))."""
    return (actions / round).pow(1 / 3).clamp_max(1)


class EpsilonMixin(Agent):
    """The rule of epsilon-greedy, whichever oracle names the best action."""

    def set_epsilon(self, epsilon: Epsilon) -> None:
        if isinstance(epsilon, str):
            check_choice("epsilon", epsilon, ["decaying"])
        else:
            epsilon = check_number("epsilon", epsilon, high=1, above=True)
        self.epsilon = epsilon

    def mixed(self, best: Tensor, context: Context) -> Tensor:
        if not isinstance(self.epsilon, str):
            return with_epsilon(best, self.epsilon, context.mask)
        actions = best.new_zeros(1) + count_allowed(best, context.mask)
        return with_epsilon(best, decaying_epsilon(actions, self.learned + 1), context.mask)


class EpsilonGreedy(EpsilonMixin, RegressionAgent):
    """Plays uniformly with probability epsilon, and otherwise the best prediction.

    Args:
        oracle: Predicts the mean rewards.
        epsilon: A constant, or "decaying" for (K / t)^(1/3) after t - 1 rewards.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        epsilon: Epsilon = "decaying",
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.set_epsilon(epsilon)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return self.mixed(greedy(predictions, context.mask), context)


class PolicyEpsilonGreedy(EpsilonMixin, PolicyAgent):
    """Plays uniformly with probability epsilon, and otherwise the best policy so far.

    Args:
        spec: The problem's shape.
        policies: A `PolicyClass`, or a number of random linear policies, to search by enumeration.
            Or a module that gives (B, K) logits, to train by gradient; by default, a linear one.
        epsilon: A constant, or "decaying" for (K / t)^(1/3) after t - 1 rewards.
        lr: A module's learning rate.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.
    """

    def __init__(
        self,
        spec: Spec,
        policies: Policies = None,
        epsilon: Epsilon = "decaying",
        lr: float = 0.01,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(spec, policies, lr, floor, seed)
        self.set_epsilon(epsilon)

    def policy(self, context: Context) -> Tensor:
        return self.mixed(self.classifier(context), context)
