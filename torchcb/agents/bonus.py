"""The exploration bonus, which turns play counts and an oracle's width into optimism."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.agents.action_counts import SLOTS, ActionCounts, action_keys
from torchcb.core import Context, Decision, Float64, Spec, pick
from torchcb.core.tensor_dict import identities
from torchcb.functional.bonus import count_bonus, headroom, surprise_bonus
from torchcb.functional.weighting import masked
from torchcb.oracles.scales import MAX_WAITING, RewardScale


class Bonus(Float64):
    """What an agent adds to its oracle's predictions, so that no good action stays unknown.

    The counts are renewed along with the rewards' scale. Plays wait until then, and the rounds of
    that moment stand for what was on offer in between.

    Args:
        spec: The problem's shape, if it is known.
        exact: The oracle is fitted in closed form. With a model for each action it then underrates
            none for long, and surprises are not counted.
    """

    #: The count term's noise, in the rewards' deviations.
    noise = 1.3
    #: Its reach, in their span; what is added for an untried action; and what the actions share
    #: while the rewards show no ceiling.
    reach, untried, unbounded = 0.5, 1.0, 12.0
    #: The weights of the count term, which the oracle sets, and of the surprise term.
    count_weight, surprise = 1.0, 1.0
    #: Headroom ends this share of the span above the highest reward, and at so many deviations.
    margin, most_headroom = 0.05, 3.0

    waiting: int
    queue: Tensor  # the `_plays` that wait
    of_counts: Tensor  # each slot's bonus
    lowest: Tensor  # a span below the lowest reward. No prediction counts as lower.

    def __init__(self, spec: Spec | None, exact: bool) -> None:
        super().__init__()
        self.bounded, self.exact = bool(spec and spec.reward_range), exact
        actions = (spec and not spec.action_features and spec.actions) or 0
        self.counts, self.indexed = ActionCounts(actions), bool(actions)
        self.register_number("waiting", 0)
        self.register_resizable("queue", torch.zeros(0, dtype=torch.float64))
        self.register_resizable("of_counts", torch.zeros(actions, dtype=torch.float64))
        self.register_buffer("lowest", torch.tensor(-torch.inf, dtype=torch.float64))

    def from_counts(self, context: Context, actions: int) -> Tensor:
        """The part that needs no width: (K,), (1, K) or (B, K)."""
        bonus, features = self.of_counts, self._identities(context)
        if features is not None and self.counts.keys.shape[0]:
            return bonus.take(self.counts.slots(action_keys(_unshared(features))))
        return bonus if bonus.shape[0] == actions else pad(bonus, (0, actions - bonus.shape[0]))

    def from_widths(
        self, predictions: Tensor, widths: Tensor, mask: Tensor | None, rewards: RewardScale
    ) -> Tensor:
        """(B, K) each width as a share of the rewards' span, times the round's headroom."""
        best, span = masked(predictions, mask).amax(-1, keepdim=True), rewards.span
        high, most = rewards.high + self.margin * span, self.most_headroom * rewards.deviation
        return (widths / span).nan_to_num(0, 0).clamp_max(1) * headroom(best, high, most)

    def add(self, decision: Decision, reward: Tensor, rewards: RewardScale) -> None:
        """Count (B,) rewards, which `rewards` has just taken."""
        plays, queue = self._plays(decision, reward, rewards), self.queue
        if queue.shape[1:] != plays.shape[1:]:
            self.queue = queue = plays.new_zeros(MAX_WAITING, plays.shape[1])
            self.waiting = 0
        actions = decision.probs.shape[1]
        if self._identities(decision.context) is None:  # K may be smaller by the time they count
            self.counts.make_room(actions)
        start, self.waiting = self.waiting, self.waiting + plays.shape[0]
        if rewards.waiting and self.waiting <= MAX_WAITING:
            queue[start : self.waiting] = plays
            return
        self.waiting = 0
        self._count(decision.context, actions, torch.cat([queue[:start], plays]))
        self._renew(actions, rewards)

    def _identities(self, context: Context) -> Tensor | None:
        """(B, K, d') what actions are told apart by: names, or else features. None for indices."""
        if context.action_tokens is None or self.indexed:
            return identities(context.action_features)
        return (context.action_tokens[..., :1] >> 16).double()

    def _plays(self, decision: Decision, reward: Tensor, rewards: RewardScale) -> Tensor:
        """(B, n) each action's index, reward - prediction if that counts, and any features."""
        features, action = self._identities(decision.context), decision.action
        if self.exact and features is None:
            return action.unsqueeze(1)
        predictions = decision.extras.get("predictions")  # a log has none
        expected = reward if predictions is None else pick(predictions, action)
        # An oracle's first predictions may be any distance from the rewards.
        surprise = reward - expected.clamp(rewards.low - rewards.span, rewards.high + rewards.span)
        plays = torch.stack([action, surprise], 1)
        return plays if features is None else torch.cat([plays, pick(features, action)], 1)

    def _count(self, context: Context, actions: int, plays: Tensor) -> None:
        counts, context = self.counts, _sampled(context, actions)
        offers = _offers(context, actions) * (len(plays) / len(context))
        if (features := self._identities(context)) is None:
            counts.offer_indexed(offers.sum(0))
            slots = plays[:, 0].long()
        else:
            keys = action_keys(_unshared(features))
            offers *= actions / counts.count_live().clamp_min(actions)
            counts.offer_keyed(keys.flatten(), offers.sum_to_size(keys.shape).flatten())
            slots = counts.slots(action_keys(plays[:, 2:]))
        counts.play(slots, plays[:, 1] if plays.shape[1] > 1 else None)

    def _renew(self, actions: int, rewards: RewardScale) -> None:
        counts, deviation = self.counts, rewards.deviation
        reach = self.reach + self.untried * (counts.played == 0).double()
        if not self.bounded:  # a highest reward that recurs is taken for a ceiling
            reach = reach + self.unbounded / actions * (rewards.highs < 2).double()
        noise, reach = self.noise * deviation, reach * rewards.span
        bonus = self.count_weight * count_bonus(counts.offered, counts.played, noise, reach)
        if self.queue.shape[1] > 1:
            bonus += self.surprise * surprise_bonus(counts.surprise, counts.played, deviation)
        if len(counts.keys):
            bonus[SLOTS] = 0
        self.of_counts = bonus
        self.lowest = torch.where(rewards.span > 0, rewards.low - rewards.span, -torch.inf)


def _sampled(context: Context, actions: int) -> Context:
    """Evenly spaced rounds, with about as many offers between them as there are slots."""
    stride = len(context) * actions // SLOTS | 1
    return context if stride == 1 else context[::stride]


def _offers(context: Context, actions: int) -> Tensor:
    """(B, K) 1 / K^2 for each allowed action."""
    if (mask := context.mask) is None:
        share = torch.full((), actions**-2, dtype=torch.float64, device=context.device)
        return share.expand(len(context), actions)
    return mask / mask.sum(1, keepdim=True, dtype=torch.float64) ** 2


def _unshared(features: Tensor) -> Tensor:
    """(B, K, d') action features, or (1, K, d') if all the rounds share them."""
    return features if features.stride(0) else features[:1]
