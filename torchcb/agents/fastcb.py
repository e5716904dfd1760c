"""FastCB: inverse gap weighting that explores less where the stakes are small."""

from typing import Literal

from torch import Tensor

from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_choice, check_number
from torchcb.functional.weighting import count_allowed, first_order_weighting
from torchcb.oracles import Oracle


class FastCB(OptimisticAgent):
    """SquareCB with gamma divided by the best action's predicted loss, or by its reward.

    Rewards are mapped to [0, 1] from their range so far, and a loss is 1 - reward. Gamma is
    gamma_scale sqrt(K L), for the total loss, or reward, L so far.

    Args:
        oracle: Predicts the mean rewards. FastCB is meant for one that is trained on log loss.
        small: What is small under good play: the "loss", as in classification, or the "reward",
            as with rare clicks.
        gamma_scale: The constant in front of gamma.
        floor: The least probability that an allowed action gets.
        spec: The problem's shape. By default, the oracle's.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        oracle: Oracle,
        small: Literal["loss", "reward"] = "loss",
        gamma_scale: float = 10.0,
        floor: float = 0.0,
        spec: Spec | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(oracle, floor, spec, seed)
        check_choice("small", small, ["loss", "reward"])
        self.small = small
        self.gamma_scale = check_number("gamma_scale", gamma_scale, above=True)

    def explore(self, predictions: Tensor, context: Context) -> Tensor:
        seen, losses = self.rewards, self.small == "loss"
        if not seen.span:
            return first_order_weighting(predictions, 0, losses, context.mask)
        total = seen.count * abs(seen.mean - (seen.high if losses else seen.low)) / seen.span
        actions = predictions.new_zeros(1) + count_allowed(predictions, context.mask)
        gamma = self.gamma_scale * (total * actions.view(-1)).sqrt()
        scores = ((predictions - seen.low) / seen.span).clamp_(-1e100, 1e100)
        return first_order_weighting(scores, gamma, losses, context.mask)
