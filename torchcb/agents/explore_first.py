"""Explore-first, over a regression oracle and over a class of policies.

It explores uniformly, whatever it has learned, and so its regret grows as T^(2/3).
"""

import math

from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.policy_agent import Policies, PolicyAgent
from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_count
from torchcb.functional import greedy, with_epsilon
from torchcb.oracles import Oracle


def exploration_budget(horizon: int, actions: int, complexity: float = 1.0) -> int:
    """N = T^(2/3) (K complexity)^(1/3), up to T. A finite class's complexity is its log size."""
    return min(horizon, math.ceil((horizon**2 * actions * complexity) ** (1 / 3)))


class BudgetMixin(Agent):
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


class ExploreFirst(BudgetMixin, RegressionAgent):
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


class PolicyExploreFirst(BudgetMixin, PolicyAgent):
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
