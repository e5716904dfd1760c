"""EXP4: exponential weights over a finite class of policies."""

import math

import torch
from torch import Tensor

from torchcb.agents.base import Agent
from torchcb.agents.classifiers import Enumeration
from torchcb.agents.fences import Fences
from torchcb.agents.policies import PolicyClass, as_policy_class
from torchcb.core import Context, Decision, Spec
from torchcb.core.checks import check_number
from torchcb.core.memory import tile_rows
from torchcb.oracles.base import require_scorable
from torchcb.oracles.scales import RewardScale


class EXP4(Agent):
    """Follows each policy in proportion to exp(-eta times its importance-weighted loss).

    A loss is the highest reward so far less the reward, over their range, and eta is
    eta_scale sqrt(log N / (K t)). A round takes time in proportion to N.

    Args:
        spec: The problem's shape.
        policies: A `PolicyClass`, or a number of random linear policies.
        eta_scale: The constant in front of eta. At 1, with `spec.reward_range`, the expected regret
            to the best policy is at most 2 sqrt(K T log N).
        floor: The least probability that an allowed action gets.
        seed: Fixes the draws of actions, and the random policies.

    Attributes:
        policy_class: The policies, which `PolicyRegret` measures against.
    """

    offered: int  # K t: the allowed actions of all the rounds learned

    def __init__(
        self,
        spec: Spec,
        policies: PolicyClass | int = 256,
        eta_scale: float = 1.0,
        floor: float = 0.0,
        seed: int = 0,
    ) -> None:
        require_scorable("EXP4", spec)
        super().__init__(spec, seed, floor)
        self.eta_scale = check_number("eta_scale", eta_scale, above=True)
        self.tally = Enumeration(as_policy_class(policies, spec, seed))
        self.tally.rewards = RewardScale(spec.reward_range)
        vars(self).update(policies=policies, policy_class=self.tally.policies)  # held by the tally
        self.register_number("offered", 0)
        self.fences = None if spec.reward_range else Fences()  # its bound is for a known range

    def policy(self, context: Context) -> Tensor:
        gains = self.tally.gains(self.tally.rewards.high)
        # Under a mask each round has its own eta, and so its own N weights.
        tiles = [context] if context.mask is None else context.split(tile_rows(len(gains)))
        return torch.cat([self._follow(tile, gains) for tile in tiles])

    def _follow(self, context: Context, gains: Tensor) -> Tensor:
        policies, mask = self.tally.policies, context.mask
        actions = int(self.count_actions(context)) if mask is None else mask.sum(1, keepdim=True)
        offered = gains.new_full((1,), self.offered) + actions
        eta = self.eta_scale * (math.log(policies.count) / offered).sqrt()
        # Where all the policies agree, rounding may take the sum of their weights past 1.
        return policies.mix(context, (eta * gains).softmax(-1)).clamp_max(1)

    def update(self, decision: Decision, reward: Tensor) -> None:
        self.tally.update(decision, reward)
        mask = decision.context.mask
        self.offered += decision.probs.numel() if mask is None else int(mask.sum())
