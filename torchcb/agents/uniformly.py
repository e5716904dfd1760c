"""Epsilon-greedy and explore-first, over a regression oracle and over a class of policies.

They explore uniformly, whatever they have learned, and so their regret grows as T^(2/3).
"""

import math
from typing import Literal

from torch import Tensor, nn

from torchcb.agents.base import Agent
from torchcb.agents.classifiers import Enumeration, classifier_for
from torchcb.agents.exploration import count_allowed, greedy, with_epsilon
from torchcb.agents.policies import PolicyClass
from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_choice, check_count, check_number
from torchcb.oracles import Oracle
from torchcb.oracles.base import require_scorable

Epsilon = float | Literal["decaying"]
Policies = PolicyClass | nn.Module | int | None


def decaying_epsilon(actions: Tensor, round: int) -> Tensor:
    """min(1, (K / t)^(1/3))."""
    return (actions / round).pow(1 / 3).clamp_max(1)


def exploration_budget(horizon: int, actions: int, complexity: float = 1.0) -> int:
    """N = T^(2/3) (K complexity)^(1/3), up to T. A finite class's complexity is its log size."""
    return min(horizon, math.ceil((horizon**2 * actions * complexity) ** (1 / 3)))


class PolicyAgent(Agent):
    """An agent over a classification oracle.

    Attributes:
        policy_class: A finite class's policies, which `PolicyRegret` measures against; or None.
    """

    policy_class: PolicyClass | None

    def __init__(self, spec: Spec, policies: Policies, lr: float, floor: float, seed: int) -> None:
        require_scorable(type(self).__name__, spec)
        super().__init__(spec, seed, floor)
        self.lr = check_number("lr", lr, above=True)
        self.classifier = classifier_for(policies, spec, self.lr, seed)
        finite = self.classifier.policies if isinstance(self.classifier, Enumeration) else None
        vars(self).update(policies=policies, policy_class=finite)  # held by the classifier

    def update(self, decision: Decision, reward: Tensor) -> bool | None:
        self.classifier.update(decision, reward)
        return None


class MixesUniformly(Agent):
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


class ExploresFirst(Agent):
    """The rule of explore-first, whichever oracle names the best action.

    Attributes:
        end: The first round that does not explore.
        unused: The number of rewards of later rounds, which it does not learn from.
    """

    unused: int

    def set_budget(self, budget: int | None, complexity: float = 1.0) -> None:
        self.budget, self.needs_horizon = budget, budget is None
        self.register_number("unused", 0)
        if budget is not None:
            self.end = check_count("budget", budget)
        elif self.spec and self.spec.horizon and self.spec.actions:
            self.end = exploration_budget(self.spec.horizon, self.spec.actions, complexity)
        else:
            raise ValueError(
                f"budget: expected a number, or a spec with a horizon and actions, got {self.spec}"
            )

    def mixed(self, best: Tensor, context: Context) -> Tensor:
        self.check_horizon(context)
        return with_epsilon(best, (context.round < self.end).double()[:, None], context.mask)

    def update(self, decision: Decision, reward: Tensor) -> bool:
        explored = decision.context.round < self.end
        if count := int(explored.sum()):
            super().update(decision[explored], reward[explored])
        self.unused += len(reward) - count
        return count > 0 and self.rounds >= self.end

    def next_boundary(self, round: int) -> int | None:
        return self.end if round < self.end else None


class EpsilonGreedy(MixesUniformly, RegressionAgent):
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


class ExploreFirst(ExploresFirst, RegressionAgent):
    """Plays uniformly for some rounds, and from then on the best prediction that they give.

    Args:
        oracle: Predicts the mean rewards. It learns from the exploring rounds alone, even late.
        budget: The number of those rounds. By default, T^(2/3) K^(1/3), which needs a horizon.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        budget: int | None = None,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.set_budget(budget)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return self.mixed(greedy(predictions, context.mask), context)


class PolicyEpsilonGreedy(MixesUniformly, PolicyAgent):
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


class PolicyExploreFirst(ExploresFirst, PolicyAgent):
    """Plays uniformly for some rounds, and from then on the policy that did best on them.

    Args:
        spec: The problem's shape.
        policies: A `PolicyClass`, or a number of random linear policies, to search by enumeration.
            Or a module that gives (B, K) logits, to train by gradient; by default, a linear one.
        budget: The number of those rounds. By default, T^(2/3) (K log N)^(1/3) for N policies,
            without log N for a module. That needs a horizon.
        lr: A module's learning rate.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.
    """

    def __init__(
        self,
        spec: Spec,
        policies: Policies = None,
        budget: int | None = None,
        lr: float = 0.01,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(spec, policies, lr, floor, seed)
        finite = self.policy_class
        self.set_budget(budget, 1.0 if finite is None else math.log(finite.count))

    def policy(self, context: Context) -> Tensor:
        return self.mixed(self.classifier(context), context)
