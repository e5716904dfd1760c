"""What the agents over a regression oracle share."""

from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.bonus import Bonus
from torchcb.agents.fences import Fences
from torchcb.core import Context, Decision, Spec
from torchcb.oracles import Oracle, adapter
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
        rewards: The range and the standard deviation of the rewards so far, as they were clipped.
    """

    can_grow = True

    def __init__(
        self, oracle: Oracle, floor: float = 0.0, spec: Spec | None = None, seed: int = 0
    ) -> None:
        if not isinstance(oracle, Oracle):
            raise ValueError(
                f"oracle: expected a torchcb.Oracle, got {oracle!r:.60}; call a class with the "
                "spec, and wrap a network in torchcb.oracles.Neural"
            )
        super().__init__(spec or oracle.spec, seed, floor)
        self.oracle, self.fences = oracle, Fences()
        self.rewards = RewardScale(half_life=oracle.half_life)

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
        return self.draw(context, self._checked_probs(context, probs), **extras)

    def update(self, decision: Decision, reward: Tensor) -> bool | None:
        adapter.update_oracle(self.oracle, decision.context, decision.action, reward, self.spec)
        self.rewards.add(reward, decision.context.round)
        return None

    def figures(self, context: Context) -> dict[str, Tensor]:
        extras = self.weigh(context)[1]
        figures = {"prediction": (predictions := extras["predictions"])}
        if self.oracle.offers("width"):
            figures["width"] = self.width(context)
        figures["bonus"] = extras.get("scores", predictions) - predictions
        figures |= super().figures(context)
        if self.oracle.offers("contributions"):
            figures["of_rows"], figures["of_actions"] = adapter.ask(
                self.oracle, "contributions", context
            )
        return figures

    def predictions(self, context: Context, oracle: Oracle | None = None) -> Tensor:
        """The (B, K) means of its oracle, or of another: float64, finite, and 0 where masked."""
        return adapter.predict(self.oracle if oracle is None else oracle, context, self.spec)

    def width(self, context: Context) -> Tensor:
        """The oracle's (B, K) widths, in float64, finite, and 0 where masked."""
        return adapter.width(self.oracle, context, self.spec)


class OptimisticAgent(RegressionAgent):
    """Explores by scores: the predictions plus `optimism` times the exploration bonus.

    A decision's extras hold those `scores` (B, K) too.
    """

    optimism = 1.0

    def __init__(
        self, oracle: Oracle, floor: float = 0.0, spec: Spec | None = None, seed: int = 0
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.bonus = Bonus(self.spec, exact=not adapter.can_fail(oracle))

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        extras = self.score(context)
        return self.explore(extras["scores"], context), extras

    def score(self, context: Context) -> dict[str, Tensor]:
        """The (B, K) "predictions" and "scores"."""
        oracle = self.oracle
        if self.optimism and oracle.width_weight and oracle.offers("width"):
            predictions, widths = adapter.estimate(oracle, context, self.spec)
            of_widths = self.bonus.from_widths(predictions, widths, context.mask, self.rewards)
            scores = predictions.add(of_widths, alpha=self.optimism * oracle.width_weight)
        else:
            scores = predictions = self.predictions(context)
        return {"predictions": predictions, "scores": self.with_count_bonus(scores, context)}

    def with_count_bonus(self, scores: Tensor, context: Context) -> Tensor:
        """(B, K) scores plus the part of the bonus that needs no width."""
        if not self.optimism:
            return scores
        bonus = self.bonus.from_counts(context, scores.shape[1])
        return scores.maximum(self.bonus.lowest).add(bonus, alpha=self.optimism)

    def update(self, decision: Decision, reward: Tensor) -> None:
        super().update(decision, reward)
        self.bonus.count_weight = self.oracle.count_weight()
        self.bonus.add(decision, reward, self.rewards)
