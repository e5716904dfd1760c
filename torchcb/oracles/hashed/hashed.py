"""A sparse Bayesian linear model over tokens and their context-by-action pairs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Spec
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import joined
from torchcb.functional.gaussian_weights import kalman_step
from torchcb.oracles.base import BuiltInOracle, require_scorable
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.hashed.features import NumberScales, Pairs, design_matrix, pairs, sides
from torchcb.oracles.hashed.link import Link
from torchcb.oracles.hashed.priors import Priors
from torchcb.oracles.hashed.table import WeightTable

#: The most pairs of tokens in one round, and about how many are scored at once.
MAX_PAIRS, TILE = 2**22, 2**17
#: At most this many rows are learned in one step, with at most this many rows times weights.
STEP_ROWS, STEP_ENTRIES = 64, 2**20
#: With clicks, a step is split if it moves a row's log-odds by more than 1 plus so many deviations.
MAX_MOVE = 2.0
#: The priors are learned again when the rows have grown by this share, and by at least so many.
GROWTH, LEAST_GROWTH = 0.2, 50
#: What a pair's variance counts for in the width. It comes back less often than its action does.
PAIRS_SHARE = 0.05


class Hashed(BuiltInOracle, Float64):
    """A weight for each token, and for each pair of a context's token and an action's.

    Each weight has a Gaussian posterior, and each field or pair of fields a prior variance that is
    learned. The link is logistic while the rewards take two values, and linear from the third on.
    Without `spec.tokens`, it takes the columns of x and of the action features as numbers.

    Args:
        spec: The problem's shape.
        bits: It holds up to 2^bits weights, in 18 bytes each.
        half_life: A weight's evidence counts half as much after so many rounds.
    """

    width_weight, suggested_gamma_scale = 1.0, 300.0

    spec: Spec
    count: int
    due: float

    def __init__(self, spec: Spec, bits: int = 22, half_life: float | None = None) -> None:
        require_scorable("Hashed", spec, tokens=True)
        super().__init__(spec)
        self.bits, self.half_life = check_count("bits", bits, minimum=8), check_half_life(half_life)
        check_number("bits", bits, high=30)
        self.table, self.scales = WeightTable(self.bits, self.half_life), NumberScales()
        self.priors, self.link = Priors(), Link()
        self.register_number("count", 0)
        self.register_number("due", 0.0)

    def count_weight(self) -> float:
        """With clicks, the width of an action's own weight does most of the count term's work.

        With amounts it does not: an action that seldom pays much has more than the usual noise.
        """
        named = self.spec.tokens or not self.spec.action_features
        return 0.2 if named and self.link.logistic else 1.0

    def forward(self, context: Context) -> Tensor:
        return self.estimate(context)[0]

    def width(self, context: Context) -> Tensor:
        """The posterior deviation of the mean reward, with pairs counted at a twentieth."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        return self._estimate(*sides(context, self.spec))

    def played(self, context: Context, action: Tensor) -> Tensor:
        return self._estimate(*sides(context, self.spec, action))[0].squeeze(1)

    def contributions(self, context: Context) -> tuple[Tensor, Tensor]:
        """What each token adds to each action's log-odds or reward: (B, K, n) and (B, K, m).

        A pair's term counts for both of its tokens.
        """
        tokens, values, of_actions, action_values = self._scaled(*sides(context, self.spec))
        found = pairs(tokens, values, of_actions, action_values)
        scale = math.copysign(1, self.link.unit) if self.link.logistic else self.link.unit
        terms = (self._posterior(found.keys, found.groups)[0] * found.values).double() * scale
        present = torch.cat([of_actions[..., :1], action_values], 2) != 0
        every = terms.new_zeros(*present.shape, terms.shape[1]).index_put((present,), terms)
        return every.sum(2)[..., 1:], every.sum(3)[..., 1:]

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        tokens, values, of_action, action_values = sides(context, self.spec, action)
        size = _count_pairs(tokens, of_action)
        every = torch.cat([tokens, of_action[:, 0]], 1), torch.cat([values, action_values[:, 0]], 1)
        self.scales.add(*every, self.count)
        parts = self._scaled(tokens, values, of_action, action_values)
        if not self._fit_link(reward, parts):
            return
        self.table.latest = max(self.table.latest, float(context.round.max()))
        rows = *parts, (reward - self.link.origin) / self.link.unit, context.round
        for step in _split(rows, min(STEP_ROWS, math.isqrt(STEP_ENTRIES // size))):
            self._step(*step)
            if self.count >= self.due:
                self.priors.learn(*self.table.contents(), self.link.noise)
                wait = max(GROWTH * self.count, LEAST_GROWTH)
                self.due = self.count + min(wait, self.half_life or math.inf)

    def can_fail(self) -> bool:
        return False

    def _estimate(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._scaled(*parts)
        actions = parts[2].shape[1]
        tiles = _split(parts, TILE // _count_pairs(parts[0], parts[2]))
        moments = [self._moments(pairs(*tile), len(tile[0]) * actions) for tile in tiles]
        sums, variances, own = joined(moments, 1).double()
        link, (means, slopes) = self.link, self.link(sums, variances)
        widths = abs(link.unit) * slopes * (link.noise * own.lerp(variances, PAIRS_SHARE)).sqrt()
        return (link.origin + link.unit * means).view(-1, actions), widths.view(-1, actions)

    def _scaled(self, *parts: Tensor) -> tuple[Tensor, ...]:
        return parts[0], self.scales(*parts[:2]), parts[2], self.scales(*parts[2:])

    def _posterior(self, keys: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each weight's mean and variance."""
        precision, shift = self.table.read(keys)
        variance = (precision + self.priors(groups)).reciprocal()
        return shift * variance, variance

    def _moments(self, found: Pairs, count: int) -> Tensor:
        """(3, count) each round and action's sum: its mean, its variance, and that of the action's
        own weights."""
        (mean, variance), values = self._posterior(found.keys, found.groups), found.values
        ones = values.new_ones(values.shape[1])
        variance = variance * values.square()
        rows = torch.stack([(mean * values) @ ones, variance @ ones, variance[:, 0]], 1)
        return rows.new_zeros(count, 3).index_put_((found.owner,), rows, accumulate=True).T

    def _step(self, *rows: Tensor) -> None:
        """Learn from some rows' tokens, targets and rounds together, as one Kalman step."""
        *parts, target, rounds = rows
        keys, groups, features = design_matrix(pairs(*parts), len(target))
        mean, variance = (part.double() for part in self._posterior(keys, groups))
        sums, spread = features @ mean, features.square() @ variance
        predicted, residual, noise = self.link.linearised(sums, spread, target)
        if self.half_life:  # a late reward is older than the table
            noise = noise * ((self.table.latest - rounds) / self.half_life).clamp_max(64).exp2()
        mean, variance = kalman_step(mean, variance, features, residual, noise)
        moves = (features @ mean - sums).abs() - MAX_MOVE * spread.sqrt()
        if self.link.logistic and len(target) > 1 and moves.max() > 1:  # the tangent misled
            for half in _split(rows, (len(target) + 1) // 2):
                self._step(*half)
            return
        precision = (1 / variance - self.priors(groups)).clamp_min(0)
        self.table.write(keys, groups, precision, mean / variance)
        self.count += len(target)
        memory = 20 + min(self.count / 2, 2 * (self.half_life or math.inf))
        self.link.track(sums, predicted, target, memory)

    def _fit_link(self, reward: Tensor, parts: tuple[Tensor, ...]) -> bool:
        """Returns whether two rewards have differed, and so there is anything to learn."""
        link = self.link
        if not link.unit:
            link.find_unit(reward)
            size = (1 + parts[1].square().sum(1)) * (1 + parts[3].square().sum((1, 2)))
            self.priors.start(size.mean().item())
        if link.is_outgrown(reward):
            slope = link.straighten()
            self.table.rescale(link.noise / slope**2, link.noise / slope)
            self.priors.rescale(slope**2 / link.noise)
        return bool(link.unit)


def _count_pairs(tokens: Tensor, of_actions: Tensor) -> int:
    """The pairs of a round, with padding."""
    actions, width = of_actions.shape[1:]
    if (size := (tokens.shape[1] + 1) * actions * (width + 1)) > MAX_PAIRS:
        raise ValueError(
            f"rows: expected at most {MAX_PAIRS:,} pairs of tokens in a round, got "
            f"{tokens.shape[1]:,} tokens times {actions:,} actions of {width:,}"
        )
    return size


def _split(parts: tuple[Tensor, ...], rows: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(part.split(max(rows, 1)) for part in parts), strict=True)
