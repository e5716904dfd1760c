"""The agents that are one formula: uniform, greedy, Boltzmann, UCB and Thompson sampling."""

import torch
from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.exploration import boltzmann, chance_of_best, greedy, uniform
from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_number
from torchcb.core.records import take
from torchcb.oracles import Oracle
from torchcb.oracles.base import require_scorable
from torchcb.oracles.least_squares import TILE


class Uniform(Agent):
    """Plays every allowed action equally often, and never learns.

    Args:
        spec: The problem's shape.
        floor: The least probability that an allowed action gets.
        seed: Fixes the draws of actions.
    """

    needs_fork = False

    def __init__(self, spec: Spec, floor: float = 0.0, seed: int = 0) -> None:
        require_scorable("Uniform", spec)
        super().__init__(spec, seed, floor)

    def policy(self, context: Context) -> Tensor:
        return uniform(self.allowed(context))

    def update(self, decision: Decision, reward: Tensor) -> bool:
        return False


class Greedy(RegressionAgent):
    """Plays the best prediction. It never explores, so it can lock onto a wrong action for good."""

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return greedy(predictions, context.mask)


class Boltzmann(RegressionAgent):
    """Plays each action in proportion to exp(prediction / temperature).

    Args:
        oracle: Predicts the mean rewards.
        temperature: In standard deviations of the rewards. Until they differ, play is uniform.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        temperature: float = 0.1,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.temperature = check_number("temperature", temperature, above=True)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        unit = self.rewards.deviation
        return boltzmann(predictions, unit and 1 / (self.temperature * unit), context.mask)


class WidthAgent(RegressionAgent):
    """Explores by a multiple of its oracle's width. Subclasses write `doubt`.

    Until two rewards differ a width has no unit, and play is uniform.
    """

    def __init__(
        self,
        oracle: Oracle,
        scale: float = 0.25,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        self.scale = check_number("scale", scale, above=True)
        if not oracle.offers("width"):
            raise ValueError(
                f"oracle: {type(self).__name__} needs one with a width, such as Ridge or "
                f"NeuralLinear, got {type(oracle).__name__}"
            )

    def doubt(self, predictions: Tensor, widths: Tensor, mask: Tensor | None) -> Tensor:
        """(B, K) probabilities from (B, K) predictions and scaled widths."""
        raise NotImplementedError

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        if not self.rewards.span:
            return greedy(torch.zeros_like(predictions), context.mask)
        return self.doubt(predictions, self.scale * self.width(context), context.mask)


class UCB(WidthAgent):
    """Plays the largest prediction + scale width. Over `NeuralLinear`, it is neural-linear UCB.

    Args:
        oracle: Predicts the mean rewards, and has a width.
        scale: The multiple of the width.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def doubt(self, predictions: Tensor, widths: Tensor, mask: Tensor | None) -> Tensor:
        return greedy(predictions + widths, mask)


class Thompson(WidthAgent):
    """Plays each action with its chance of being best, were means normal around the predictions.

    The chances are integrated, not sampled, and take the actions to be independent. Over
    `NeuralLinear`, it is neural-linear Thompson sampling.

    Args:
        oracle: Predicts the mean rewards, and has a width.
        scale: A mean's standard deviation, as a multiple of the width.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        scale: float = 0.1,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, scale, floor, spec, seed)

    def doubt(self, predictions: Tensor, widths: Tensor, mask: Tensor | None) -> Tensor:
        size = max(1, TILE // (32 * predictions.shape[1]))
        tiles = (slice(start, start + size) for start in range(0, len(predictions), size))
        return torch.cat([chance_of_best(predictions[t], widths[t], take(mask, t)) for t in tiles])
