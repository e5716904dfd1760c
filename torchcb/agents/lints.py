"""Linear Thompson sampling."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.agents.linucb import RidgeAgent
from torchcb.agents.policies import greedy_advice
from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory, slices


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
        super().__init__(spec, penalty, True, floor, seed)
        self.scale = check_number("scale", scale, above=True)
        self.draws = check_count("draws", draws)
        weights = self.oracle.fit.models * self.oracle.fit.features
        check_memory("draws", f"{draws:,} draws of {weights:,} weights", 16 * draws * weights)

    def weigh(self, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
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
        predictions = self.predictions(context)
        scores = self.with_count_bonus(predictions, context)
        tiles = slices(len(context), 4 * self.draws * (offsets.shape[2] + actions))
        probs = torch.cat([self._vote(context[rows], scores[rows], offsets) for rows in tiles])
        return probs, {"predictions": predictions, "scores": scores}

    def _vote(self, context: Context, scores: Tensor, offsets: Tensor) -> Tensor:
        """(B, K) the share of the S draws that favour each action.

        The draws' `offsets` are (d + 1, S, K), or (d + 1, S, d' + 1) with action features.
        """
        x, features = self.oracle.columns(context)
        moves = torch.tensordot(pad(x, (0, 1), value=1.0), offsets, 1)
        if features is not None:
            moves = moves @ pad(features, (0, 1), value=1.0).mT
        drawn = moves.mul_(self.scale * self.deviation).add_(scores.unsqueeze(1))
        return greedy_advice(drawn, context.mask).mean(1)
