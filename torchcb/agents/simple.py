"""The agents that are one formula: uniform, greedy, Boltzmann, UCB and Thompson sampling."""

import torch
from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.exploration import boltzmann, chance_of_best, greedy, uniform
from torchcb.agents.regression import RegressionAgent
from torchcb.agents.untried import TriesUntried
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_number
from torchcb.core.memory import slices
from torchcb.core.records import take
from torchcb.oracles import Oracle, Ridge
from torchcb.oracles.base import require_scorable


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


class Boltzmann(TriesUntried):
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


class WidthAgent(TriesUntried):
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

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        return greedy(torch.zeros_like(predictions), context.mask)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if isinstance(self.oracle, Ridge):  # its estimate has a typical row's width, not this row's
            return self.predictions(context), self.width(context)
        return super().estimate(context)


class UCB(WidthAgent):
    """Plays the largest prediction + scale width. Over `NeuralLinear`, it is neural-linear UCB.

    Args:
        oracle: Predicts the mean rewards, and has a width.
        scale: The multiple of the width.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def doubt(self, predictions: Tensor, widths: Tensor, context: Context) -> Tensor:
        return greedy(predictions.add(widths, alpha=self.scale), context.mask)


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

    def doubt(self, predictions: Tensor, widths: Tensor, context: Context) -> Tensor:
        widths, mask = self.scale * widths, context.mask
        tiles = slices(len(predictions), 256 * predictions.shape[1])  # the copies of its grid
        return torch.cat([chance_of_best(predictions[t], widths[t], take(mask, t)) for t in tiles])
