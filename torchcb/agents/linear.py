"""LinUCB and linear Thompson sampling: ridge regression on the played actions' own features."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.agents.base import Agent
from torchcb.agents.exploration import greedy, greedy_
from torchcb.agents.untried import with_untried
from torchcb.core import Context, Decision, Spec, generator
from torchcb.core.checks import check_choice, check_count, check_number
from torchcb.core.memory import check_memory, tile_rows
from torchcb.oracles import Ridge


def confidence_radius(
    log_determinant: Tensor, penalty: float, noise: float, norm: float, delta: float
) -> Tensor:
    """Beta = sqrt(penalty) norm + noise sqrt(2 log(1 / delta) + log det(V / penalty)).

    With probability 1 - delta, |estimate - theta|_V <= beta in every round (Abbasi-Yadkori, Pal
    and Szepesvari, 2011), for |theta| <= `norm` and `noise`-sub-Gaussian noise.
    """
    return penalty**0.5 * norm + noise * (2 * math.log(1 / delta) + log_determinant).sqrt()


class RidgeAgent(Agent):
    """An agent that explores by the uncertainty of its own `Ridge` oracle."""

    needs_fork = False

    def __init__(self, spec: Spec, penalty: float, floor: float, seed: int) -> None:
        super().__init__(spec, seed, floor)
        self.penalty, self.oracle = penalty, Ridge(spec, penalty)

    def update(self, decision: Decision, reward: Tensor) -> None:
        self.oracle.update(decision.context, decision.action, reward)

    @property
    def deviation(self) -> float:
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
        super().__init__(spec, penalty, floor, seed)
        if isinstance(radius, str):
            check_choice("radius", radius, ["theorem"])
        self.radius = radius if isinstance(radius, str) else check_number("radius", radius)
        self.noise, self.norm = check_number("noise", noise), check_number("norm", norm)
        self.delta = check_number("delta", delta, high=1, above=True)

    def policy(self, context: Context) -> Tensor:
        means, widths = self.oracle(context), self.oracle.leverage(context).sqrt()
        if isinstance(self.radius, str):
            information = self.oracle.fit.log_determinant().sum()
            beta = confidence_radius(information, self.penalty, self.noise, self.norm, self.delta)
            return greedy(means + beta * widths, context.mask)
        probs = greedy(means.add(widths, alpha=self.radius * self.deviation), context.mask)
        return with_untried(probs, widths, context.mask)


class LinTS(RidgeAgent):
    """Linear Thompson sampling. Each update draws some weights, and each round follows one draw.

    Args:
        spec: The problem's shape.
        scale: The draws' spread, in standard deviations of the rewards times V^(-1/2).
        draws: The number of draws. Each has an equal say in the probabilities.
        penalty: The ridge penalty.
        floor: The least probability that an allowed action gets.
        seed: Fixes every draw.
    """

    def __init__(
        self,
        spec: Spec,
        scale: float = 0.7,
        draws: int = 32,
        penalty: float = 1.0,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(spec, penalty, floor, seed)
        self.scale = check_number("scale", scale, above=True)
        self.draws = check_count("draws", draws)
        weights = self.oracle.fit.models * self.oracle.fit.features
        check_memory("draws", f"{draws:,} draws of {weights:,} weights", 16 * draws * weights)

    def policy(self, context: Context) -> Tensor:
        fit, stream = self.oracle.fit, generator(self.seed, "draws", self.updates)
        shape = fit.models, fit.features, self.draws
        # Normal draws are several times faster in float32.
        normal = torch.randn(shape, generator=stream, dtype=torch.float32, device="cpu")
        offsets = fit.spread(normal.to(self.device, torch.float64))
        if context.action_features is None:
            offsets = offsets.permute(1, 2, 0).contiguous()
        else:
            offsets = offsets.reshape(self.oracle.spec.size + 1, -1, self.draws).mT.contiguous()
        actions = int(self.count_actions(context))
        check_memory(
            "draws", f"{self.draws:,} draws of {actions:,} scores", 16 * self.draws * actions
        )
        tiles = context.split(tile_rows(4 * self.draws * (offsets.shape[2] + actions)))
        return torch.cat([self._vote(tile, offsets) for tile in tiles])

    def _vote(self, context: Context, offsets: Tensor) -> Tensor:
        """(B, K) the share of the S draws that favour each action.

        The draws' `offsets` are (d + 1, S, K), or (d + 1, S, d' + 1) with action features.
        """
        x = offsets.new_empty(len(context), 0) if context.x is None else context.x.flatten(1)
        moves = torch.tensordot(pad(x.double(), (0, 1), value=1.0), offsets, 1)
        if context.action_features is not None:
            moves = moves @ pad(context.action_features.double(), (0, 1), value=1.0).mT
        widths = moves.square().mean(1).sqrt_()
        scores = moves.mul_(self.scale * self.deviation).add_(self.oracle(context).unsqueeze(1))
        probs = greedy_(scores, context.mask).mean(1)
        return with_untried(probs, widths, context.mask)
