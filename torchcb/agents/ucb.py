"""Upper confidence bounds, from any oracle's width."""

from torch import Tensor

from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_number
from torchcb.functional import greedy
from torchcb.oracles import Oracle, adapter


class WidthAgent(OptimisticAgent):
    """Explores by a multiple of its oracle's width. Subclasses write `explore_widths`.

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

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        predictions, widths = adapter.estimate(self.oracle, context, self.spec)
        scores = self.with_count_bonus(predictions, context)
        probs = self.explore_widths(scores, self.scale * widths, context)
        probs = probs.where(self.rewards.span > 0, greedy(0 * scores, context.mask))
        return probs, {"predictions": predictions, "scores": scores}

    def explore_widths(self, scores: Tensor, widths: Tensor, context: Context) -> Tensor:
        """(B, K) probabilities, from (B, K) scores and scaled widths."""
        raise NotImplementedError


class UCB(WidthAgent):
    """Plays the largest prediction + scale width. Over `NeuralLinear`, it is neural-linear UCB.

    Args:
        oracle: Predicts the mean rewards, and has a width.
        scale: The multiple of the width.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def explore_widths(self, scores: Tensor, widths: Tensor, context: Context) -> Tensor:
        return greedy(scores + widths, context.mask)
