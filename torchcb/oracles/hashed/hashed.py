"""A sparse Bayesian linear model over tokens and their context-by-action pairs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Spec, pick
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import joined
from torchcb.core.tokens import FIELDS
from torchcb.functional.gaussian_weights import evidence_variance, kalman_step, moderated_sigmoid
from torchcb.oracles.base import BuiltInOracle, require_scorable
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.hashed.features import NumberScales, Pairs, pairs, sides
from torchcb.oracles.hashed.table import WeightTable

#: The most pairs of tokens in one round, and about how many are scored at once.
MAX_PAIRS, TILE = 2**22, 2**17
#: At most this many rows are learned in one step, with at most this many rows times weights.
STEP_ROWS, STEP_ENTRIES = 64, 2**20
#: The priors are learned again when the rows have grown by this factor, in so many iterations.
GROWTH, ITERATIONS = 1.2, 4
#: What a pair's variance counts for in the width. It comes back less often than its action does.
PAIRS_SHARE = 0.05
#: The intercept's prior variance, and at first that of a round's other terms together.
INTERCEPT, FIRST = 10.0, 3.0
#: How many weights a group's guess counts as, and how many groups the first prior counts as.
GUESS, ANCHOR = 1.0, 6.0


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

    width_weight, count_weight, suggested_gamma_scale = 1.0, 0.2, 300.0

    spec: Spec
    count: int
    due: float
    logistic: int
    origin: float  # a reward is origin + unit * target
    unit: float  # 0 until two rewards differ
    recent: Tensor  # means of the square error, the sum z, the prediction p, z^2 and z p
    first_guess: float
    priors: Tensor

    def __init__(self, spec: Spec, bits: int = 22, half_life: float | None = None) -> None:
        require_scorable("Hashed", spec, tokens=True)
        super().__init__(spec)
        self.bits, self.half_life = check_count("bits", bits, minimum=8), check_half_life(half_life)
        check_number("bits", bits, high=30)
        self.table, self.scales = WeightTable(self.bits, self.half_life), NumberScales()
        self.register_buffer("recent", torch.tensor([0.25, 0, 0.5, 0, 0], dtype=torch.float64))
        self.register_buffer("priors", torch.ones(FIELDS))
        numbers = {
            "count": 0,
            "due": 0.0,
            "logistic": 1,
            "origin": 0.0,
            "unit": 0.0,
            "first_guess": 1.0,
        }
        for name, value in numbers.items():
            self.register_number(name, value)

    def forward(self, context: Context) -> Tensor:
        return self.estimate(context)[0]

    def width(self, context: Context) -> Tensor:
        """The posterior deviation of the mean reward, with pairs counted at a twentieth."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        parts = self._scaled(*sides(context, self.spec))
        actions = parts[2].shape[1]
        tiles = [self._moments(pairs(*tile), len(tile[0]) * actions) for tile in _tiles(parts)]
        sums, variances, own = joined(tiles, 1).double()
        means, slopes = self._link(sums, variances)
        widths = slopes * (self._noise * own.lerp(variances, PAIRS_SHARE)).sqrt() * abs(self.unit)
        return (self.origin + self.unit * means).view(-1, actions), widths.view(-1, actions)

    def contributions(self, context: Context) -> tuple[Tensor, Tensor]:
        """What each token adds to each action's log-odds or reward: (B, K, n) and (B, K, m).

        A pair's term counts for both of its tokens.
        """
        tokens, values, of_actions, action_values = self._scaled(*sides(context, self.spec))
        found = pairs(tokens, values, of_actions, action_values)
        scale = math.copysign(1, self.unit) if self.logistic else self.unit
        terms = (self._posterior(found.keys, found.groups)[0] * found.values).double() * scale
        present = torch.cat([of_actions[..., :1], action_values], 2) != 0
        every = terms.new_zeros(*present.shape, terms.shape[1]).index_put((present,), terms)
        return every.sum(2)[..., 1:], every.sum(3)[..., 1:]

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        tokens, values, *offered = sides(context, self.spec)
        of_action, action_values = (pick(part, action).unsqueeze(1) for part in offered)
        size = _count_pairs(tokens, of_action)
        every = torch.cat([tokens, of_action[:, 0]], 1), torch.cat([values, action_values[:, 0]], 1)
        self.scales.add(*every, self.count)
        parts = self._scaled(tokens, values, of_action, action_values)
        if self._choose_link(reward, parts):
            self.table.latest = max(self.table.latest, float(context.round.max()))
            rows = max(1, min(STEP_ROWS, math.isqrt(STEP_ENTRIES // size)))
            target = (reward - self.origin) / self.unit
            for *tile, y, rounds in zip(
                *(p.split(rows) for p in (*parts, target, context.round)), strict=True
            ):
                self._step(pairs(*tile), y, rounds)
                if self.count >= self.due:
                    self._learn_priors()

    def can_fail(self) -> bool:
        return False

    def _scaled(self, *parts: Tensor) -> tuple[Tensor, ...]:
        return parts[0], self.scales(*parts[:2]), parts[2], self.scales(*parts[2:])

    def _posterior(self, keys: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each weight's mean and variance."""
        precision, shift = self.table.read(keys)
        variance = (
            precision + self.priors.reciprocal().index_select(0, groups.flatten()).view(keys.shape)
        ).reciprocal()
        return shift * variance, variance

    def _moments(self, found: Pairs, count: int) -> Tensor:
        """(3, count) each round and action's sum: its mean, its variance, and that of the action's
        own weights."""
        (mean, variance), values = self._posterior(found.keys, found.groups), found.values
        ones = values.new_ones(values.shape[1])
        variance = variance * values.square()
        rows = torch.stack([(mean * values) @ ones, variance @ ones, variance[:, 0]], 1)
        return rows.new_zeros(count, 3).index_put_((found.owner,), rows, accumulate=True).T

    def _link(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' means, and their slopes in the sums."""
        return moderated_sigmoid(mean, variance) if self.logistic else (mean, torch.ones_like(mean))

    def _step(self, found: Pairs, target: Tensor, rounds: Tensor) -> None:
        """One Newton step for all these rows together, so that they cannot overshoot."""
        present = found.values != 0
        keys, column = found.keys[present].unique(return_inverse=True)
        groups = torch.empty_like(keys).scatter_(0, column, found.groups[present].long())
        places = found.owner.unsqueeze(1).expand_as(present)[present], column
        features = target.new_zeros(len(target), len(keys))
        features.index_put_(places, found.values[present].double(), accumulate=True)
        mean, variance = (part.double() for part in self._posterior(keys, groups))
        total, spread = features @ mean, features.square() @ variance
        predicted, slope = self._link(total.clamp(-12, 12) if self.logistic else total, spread)
        residual, noise = (target - predicted) / slope, torch.ones_like(target)
        if self.logistic:  # the Gaussian row whose update has the same two moments
            noise = predicted * (1 - predicted) / slope.square() - spread
        if self.half_life:  # a late reward is older than the table
            noise = noise * ((self.table.latest - rounds) / self.half_life).clamp_max(64).exp2()
        mean, variance = kalman_step(mean, variance, features, residual, noise)
        precision = (1 / variance - self.priors.reciprocal()[groups]).clamp_min(0)
        self.table.write(keys, groups, precision, mean / variance)
        self.count += len(target)
        latest = torch.stack(
            [(target - predicted) ** 2, total, predicted, total**2, total * predicted]
        ).mean(1)
        memory = min(self.count / 2, 2 * (self.half_life or math.inf))
        self.recent = self.recent.lerp(latest, min(1, len(target) / (memory + 20)))

    def _choose_link(self, reward: Tensor, parts: tuple[Tensor, ...]) -> bool:
        """Returns whether two rewards have differed, and so there is anything to learn."""
        if not self.unit:
            if not self.due:
                self.origin, self.due = reward[0].item(), 1.0
            offsets = reward - self.origin
            if not (unit := offsets[offsets.abs().argmax()].item()):
                return False
            self.unit = unit
            size = (1 + parts[1].square().sum(1)) * (1 + parts[3].square().sum((1, 2)))
            self.first_guess = FIRST / size.mean().item()
            self.priors.fill_(self.first_guess)[0] = INTERCEPT
        if self.logistic and ((reward != self.origin) & (reward - self.origin != self.unit)).any():
            self._become_linear()
        return True

    def _become_linear(self) -> None:
        """Replace the sigmoid by the line that has lately fitted it best, so nothing is lost."""
        noise, total, mean, squares, products = self.recent.tolist()
        noise = max(noise, 1e-3)  # which is also the mean slope, should the sums hardly vary
        slope = max((products - total * mean + 0.01 * noise) / (squares - total**2 + 0.01), 1e-3)
        self.origin += self.unit * (mean - slope * total)
        self.table.rescale(noise / slope**2, noise / slope)
        self.priors *= slope**2 / noise
        self.first_guess, self.logistic = self.first_guess * slope**2 / noise, 0
        self.priors[0] = max(self.priors[0].item(), INTERCEPT)

    @property
    def _noise(self) -> float:
        """With the linear link, the residual variance. Priors are relative to it."""
        return 1.0 if self.logistic else max(self.recent[0].item(), 1e-12)

    def _learn_priors(self) -> None:
        groups, precision, shift = self.table.contents()
        used, group = groups.unique(return_inverse=True)
        priors = self.priors[used].double()
        for _ in range(ITERATIONS):
            variance = 1 / (precision + 1 / priors[group])
            terms = torch.stack(
                [(shift * variance).square() / self._noise, precision * variance], 1
            )
            sums = terms.new_zeros(len(used), 2).index_put_((group,), terms, accumulate=True)
            squares, determined = sums.T
            # The guess for any one group is what suits the groups as a whole.
            known = determined / (determined + GUESS) * (used > 0)
            guess = (
                (known @ priors.log() + ANCHOR * math.log(self.first_guess))
                / (known.sum() + ANCHOR)
            ).exp()
            priors = evidence_variance(squares, determined, guess, GUESS).clamp(1e-6, 1e3)
        intercept = self.priors[0].item()
        self.priors.fill_(guess)[used] = priors.float()
        self.priors[0] = intercept
        self.due = self.count + min(max((GROWTH - 1) * self.count, 50), self.half_life or math.inf)


def _count_pairs(tokens: Tensor, of_actions: Tensor) -> int:
    """The pairs of a round, with padding."""
    actions, width = of_actions.shape[1:]
    if (size := (tokens.shape[1] + 1) * actions * (width + 1)) > MAX_PAIRS:
        raise ValueError(
            f"rows: expected at most {MAX_PAIRS:,} pairs of tokens in a round, got "
            f"{tokens.shape[1]:,} tokens times {actions:,} actions of {width:,}"
        )
    return size


def _tiles(parts: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    rounds = max(1, TILE // _count_pairs(parts[0], parts[2]))
    return zip(*(part.split(rounds) for part in parts), strict=True)
