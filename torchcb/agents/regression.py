"""What the agents over a regression oracle share."""

from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.core import Context, Decision, Part, Spec
from torchcb.oracles import Oracle
from torchcb.oracles.calls import checked, predict, teach
from torchcb.oracles.scales import RewardScale


class RegressionAgent(Agent):
    """Turns an oracle's predictions into probabilities. Subclasses write `explore`.

    A decision's extras hold the oracle's `predictions` (B, K).

    Args:
        oracle: Predicts the mean rewards.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.

    Attributes:
        rewards: The range and the standard deviation of the rewards so far.
    """

    oracle, rewards = Part(), Part()

    def __init__(
        self, oracle: Oracle, floor: float = 0.0, spec: Spec | None = None, seed: int = 0
    ) -> None:
        if not isinstance(oracle, Oracle):
            raise ValueError(
                f"oracle: expected a torchcb.Oracle, got {oracle!r:.60}; call a class with the "
                "spec, and wrap a network in torchcb.oracles.Neural"
            )
        super().__init__(spec or oracle.spec, seed, floor)
        self.oracle = oracle
        self.rewards = RewardScale(half_life=oracle.half_life)
        # A user's subclass runs in a fork of the global generator, and its output is checked.
        self.needs_fork = not (self._built_in and oracle.self_contained)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        """(B, K) probabilities from (B, K) predicted mean rewards. Changes no state."""
        raise NotImplementedError(f"{type(self).__name__} must define explore")

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """The probabilities and the decision's extras. Override it to attach more of those."""
        predictions = self.predictions(context)
        return self.explore(predictions, context), {"predictions": predictions}

    def policy(self, context: Context) -> Tensor:
        return self.weigh(context)[0]

    def decide(self, context: Context) -> Decision:
        probs, extras = self.weigh(context)
        if not self._built_in:
            probs = self._checked_probs(context, probs)
        return self.draw(context, probs, **extras)

    def update(self, decision: Decision, reward: Tensor) -> bool | None:
        teach(self.oracle, decision.context, decision.action, reward)
        self.rewards.add(reward, decision.context.round)
        return None

    def predictions(self, context: Context, oracle: Oracle | None = None) -> Tensor:
        """The (B, K) means of its oracle, or of another: float64, finite, and 0 where masked."""
        oracle = self.oracle if oracle is None else oracle
        return self._checked("predictions", predict(oracle, context), context)

    def width(self, context: Context) -> Tensor:
        """The oracle's (B, K) widths, in float64, finite, and 0 where masked."""
        return self._checked("width", predict(self.oracle, context, "width"), context)

    def _checked(self, what: str, values: Tensor, context: Context) -> Tensor:
        return checked(self.oracle, what, values, context, self.count_actions(context))
