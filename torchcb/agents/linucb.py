"""LinUCB: upper confidence bounds from ridge regression."""

import math
from typing import Literal

from torch import Tensor

from torchcb.agents.regression import OptimisticAgent
from torchcb.core import Context, Spec
from torchcb.core.checks import check_choice, check_number
from torchcb.functional import greedy
from torchcb.oracles import Ridge


def confidence_radius(
    log_determinant: Tensor, penalty: float, noise: float, norm: float, delta: float
) -> Tensor:
    """Beta = sqrt(penalty) norm + noise sqrt(2 log(1 / delta) + log det(V / penalty)).

    With probability 1 - delta, |estimate - theta|_V <= beta in every round (Abbasi-Yadkori, Pal
    and Szepesvari, 2011), for |theta| <= `norm` and `noise`-sub-Gaussian noise.
    """
    return penalty**0.5 * norm + noise * (2 * math.log(1 / delta) + log_determinant).sqrt()


class RidgeAgent(OptimisticAgent):
    """An agent that explores by the uncertainty of its own `Ridge` oracle."""

    oracle: Ridge

    def __init__(self, spec: Spec, penalty: float, centre: bool, floor: float, seed: int) -> None:
        super().__init__(Ridge(spec, penalty, centre=centre), floor, spec, seed)
        self.penalty = penalty

    @property
    def deviation(self) -> Tensor | float:
        """The rewards' standard deviation. Until they differ, their known range or else 1."""
        return self.oracle.rewards.deviation or self.oracle.rewards.span or 1.0


class LinUCB(RidgeAgent):
    """Plays the action with the largest <phi, estimate> + beta |phi|_(V^-1). Ties are shared.

    Args:
        spec: The problem's shape.
        radius: Beta, in standard deviations of the rewards; or "theorem", for the radius that
            holds with probability 1 - delta.
        penalty: The ridge penalty.
        noise: For "theorem", the noise's sub-Gaussian constant.
        norm: For "theorem", a bound on the norm of the true weights, with rewards measured from
            the middle of their range.
        delta: For "theorem", the probability that the radius may fail.
        floor: The least probability that an allowed action gets.
        seed: Fixes the draws of actions.
    """

    def __init__(
        self,
        spec: Spec,
        radius: float | Literal["theorem"] = 2.0,
        penalty: float = 1.0,
        noise: float = 1.0,
        norm: float = 1.0,
        delta: float = 0.05,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(spec, penalty, radius != "theorem", floor, seed)
        if isinstance(radius, str):
            check_choice("radius", radius, ["theorem"])
            self.optimism, self.fences = 0.0, None
        self.radius = radius if isinstance(radius, str) else check_number("radius", radius)
        self.noise, self.norm = check_number("noise", noise), check_number("norm", norm)
        self.delta = check_number("delta", delta, high=1, above=True)

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        predictions, widths = self.predictions(context), self.oracle.leverage(context).sqrt()
        scores = self.with_count_bonus(predictions, context)
        probs = greedy(scores + self._beta() * widths, context.mask)
        return probs, {"predictions": predictions, "scores": scores}

    def _beta(self) -> Tensor | float:
        if not isinstance(self.radius, str):
            return self.radius * self.deviation
        information = self.oracle.fit.log_determinant().sum()
        return confidence_radius(information, self.penalty, self.noise, self.norm, self.delta)
