"""A share of the rounds for the actions that an oracle knows next to nothing about.

A rule that explores in units of the rewards' deviation never tries an action that arrives once
the rewards have settled: its prediction starts too far below the best.
"""

from torch import Tensor

from torchcb.agents.regression import RegressionAgent
from torchcb.core import Context
from torchcb.oracles.calls import estimate

#: An untried action's width is above this fraction of the rewards' span. For ridge regression the
#: fraction is the root of the leverage, which one play brings below 0.71.
WIDE = 0.75
#: It is also this many times the width of what is played. Early on, all widths are large.
WIDER = 8.0
#: The least probability that a round's untried actions get between them.
SHARE = 0.05


def with_untried(probs: Tensor, widths: Tensor, mask: Tensor | None, wide: float = WIDE) -> Tensor:
    """(B, K) probabilities, mixed with uniform play on the untried until those have `SHARE`.

    The (B, K) widths are fractions of the rewards' span, and count as at most 1.
    """
    if widths.amax() <= wide:
        return probs
    widths = widths.clamp_max(1)
    untried = widths > (probs * widths).sum(1, keepdim=True).mul_(WIDER).clamp_min_(wide)
    if mask is not None:
        untried &= mask
    count, mass = untried.sum(1, keepdim=True), (probs * untried).sum(1, keepdim=True)
    moved = ((SHARE - mass) / (1 - mass)).where((count > 0) & (mass < SHARE), 0)
    return (1 - moved) * probs + untried * (moved / count.clamp_min(1))


class TriesUntried(RegressionAgent):
    """Gives the untried actions their share, if its oracle has a width to tell them by."""

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        if not (self.rewards.span and self.oracle.offers("width")):
            return super().weigh(context)
        predictions, widths = self.estimate(context)
        probs = self.doubt(predictions, widths, context)
        wide = self.oracle.untried_width or WIDE
        probs = with_untried(probs, widths / self.rewards.span, context.mask, wide)
        return probs, {"predictions": predictions}

    def doubt(self, predictions: Tensor, widths: Tensor, context: Context) -> Tensor:
        """`explore`, for a rule that reads the (B, K) widths too."""
        return self.explore(predictions, context)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        """The oracle's checked means and widths, from one call."""
        means, widths = estimate(self.oracle, context)
        return self._checked("predictions", means, context), self._checked("width", widths, context)
