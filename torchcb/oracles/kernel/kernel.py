"""Kernel regression with a learned metric."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory, in_tiles, joined, slices
from torchcb.core.records import group_rows
from torchcb.functional.gaussian_process import slopes
from torchcb.oracles.base import BuiltInOracle, count_models, require_scorable
from torchcb.oracles.kernel.batched_gp import BatchedGP
from torchcb.oracles.kernel.gaussian_process import GaussianProcess
from torchcb.oracles.kernel.ranks import Ranks, learn_metrics, outer_mean, stretch, stretch_each
from torchcb.oracles.pairs import pair, parts
from torchcb.oracles.replay import Replay
from torchcb.oracles.scales import RewardScale

#: The ranks, the metrics and the prior mean are refitted when the rows have grown by this factor.
GROWTH = 1.3
SAMPLE = 400
MAX_CAPACITY = 4096
#: Slopes from fewer rows than this would mislead the metric.
MIN_ROWS = 20


def kernel_bytes(spec: Spec, capacity: int) -> int:
    """About the most that `Kernel` holds: each process's factor, rows, points and metric."""
    columns = spec.size + spec.action_features
    each = capacity * (capacity + 2 * columns) + SAMPLE * columns
    return 8 * each * count_models(spec)


class Kernel(BuiltInOracle):
    """A Gaussian process for each action, over the columns' ranks, with a learned metric.

    With action features, one process over x and an action's features serves every action.
    No column's unit matters, and nor does the reward's.

    Args:
        spec: The problem's shape.
        noise: The noise's variance, as a fraction of the prior variance.
        capacity: The most rows in one process. Beyond it, close rows merge.
    """

    spec: Spec
    unsaved = ("_stacks",)
    due: float
    prior: float

    def __init__(self, spec: Spec, noise: float = 0.02, capacity: int = 400) -> None:
        require_scorable("Kernel", spec)
        super().__init__(spec)
        self.noise = check_number("noise", noise)
        self.capacity = check_count("capacity", capacity)
        check_number("capacity", capacity, high=MAX_CAPACITY)
        if not (columns := spec.size + spec.action_features):
            raise ValueError("spec: Kernel needs features or action_features; Ridge needs neither")
        models = count_models(spec)
        request = f"{models} kernel models of {columns} columns and capacity {capacity}"
        advice = "lower the capacity, or use the oracle MLP or Ridge"
        check_memory("spec", request, kernel_bytes(spec, capacity), advice)
        self.ranks, self.sample = Ranks(columns), Replay(SAMPLE, "rows")
        self.rewards = RewardScale(spec.reward_range)
        self.register_number("due", 0.0)
        self.register_number("prior", sum(spec.reward_range or (0, 0)) / 2)
        self.models = [_Model(columns, noise, capacity) for _ in range(models)]
        self.processes = nn.ModuleList(self.models)
        self._stacks: tuple[BatchedGP, Tensor] | None = None

    def forward(self, context: Context) -> Tensor:
        return self._each(context, variance=False)[0]

    def width(self, context: Context) -> Tensor:
        """The posterior deviation, for a prior deviation of the rewards' span."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        means, variances = self._each(context, variance=True)
        return means, variances.sqrt().mul_(self.rewards.span)

    def played(self, context: Context, action: Tensor) -> Tensor:
        ranks = self.ranks(_columns(context, action))
        means = ranks.new_empty(len(context))
        for index, own in self._owned(action).items():
            model = self.models[index]
            for rows in slices(len(own), self.capacity):
                points = stretch(ranks[own[rows]], model.metric)
                means[own[rows]] = model.posterior(points, self.prior, variance=False)[0]
        return means

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> Tensor:
        """`update` for rows that are already checked. Returns what `played` gave before it."""
        columns = _columns(context, action)
        rows, ranks = torch.cat([columns, reward.unsqueeze(1)], 1), self.ranks(columns)
        means = torch.empty_like(reward)
        self.rewards.add(reward)
        for index, own in self._owned(action).items():
            model = self.models[index]
            points = stretch(ranks.index_select(0, own), model.metric)
            before = model.add(
                rows.index_select(0, own), points, self._embedding(model), self.prior
            )
            means.index_copy_(0, own, before)
            if self._stacks:
                self._stacks[0].touch([index])
        if context.action_features is not None:
            # The played actions alone would be a biased sample of those on offer.
            columns = _columns(context, _any_allowed(context))
        self.sample.add(columns)
        if self.rewards.count >= self.due:
            self.due = self.rewards.count * GROWTH
            self._refit()
        return means

    def can_fail(self) -> bool:
        return False

    def after_growth(self) -> None:
        if self.rewards.count:  # the new actions need a metric
            self._refit()

    def widened(self, spec: Spec) -> "Kernel":
        """One with these rows, for more actions and more columns, which were 0 so far."""
        wider = Kernel(spec, self.noise, self.capacity).to(self._device)
        wider.rewards, wider.due, wider.prior = self.rewards, self.due, self.prior
        if not self.rewards.count:
            return wider
        more, known = spec.size - self.spec.size, self.spec.size + self.spec.action_features
        places = torch.arange(known + 1, device=self._device)
        places[self.spec.size :] += more
        places[-1] = columns = spec.size + spec.action_features

        def spread(rows: Tensor, width: int) -> Tensor:
            return rows.new_zeros(len(rows), width).index_copy(1, places[: rows.shape[1]], rows)

        wider.sample.add(spread(self.sample[:][0], columns))
        wider.ranks.fit(*wider.sample[:])
        for old, new in zip(self.models, wider.models, strict=False):
            if not len(old.counts):
                continue
            new.rows, new.counts = spread(old.rows, columns + 1), old.counts
            new.metric = spread(
                old.metric.diag() if old.metric.ndim == 1 else old.metric.T, columns
            ).T
            new.refit(wider._embedding(new))
        wider._refit()
        return wider

    def forget(self, actions: list[int]) -> None:
        """Drop these actions' rows."""
        for model in map(self.models.__getitem__, actions):
            model.rows, model.counts, self._stacks = model.rows[:0], model.counts[:0], None
            model.refit(self._embedding(model))

    def _refit(self) -> None:
        tried = [index for index, model in enumerate(self.models) if len(model.counts)]
        models = [self.models[index] for index in tried]
        # The prior mean of greatest likelihood: sum of 1' K^-1 y, over sum of 1' K^-1 1.
        total, weight = torch.cat([model.solution for model in models]).sum(0).tolist()
        self.rewards.renew()
        self.prior = min(max(total / weight, float(self.rewards.low)), float(self.rewards.high))
        (sample,) = self.sample[:]
        # The untried actions have no slopes. They share the metric of one more, which has none.
        energy = torch.stack([outer_mean(torch.zeros_like(sample[:1]))] * (len(models) + 1))
        if self.rewards.span > 1e-300 and self.rewards.count > MIN_ROWS:
            ranks = self.ranks(sample)
            for own, model in zip(energy, models, strict=False):
                own.copy_(outer_mean(model.rank_slopes(ranks, self.prior).div_(self.rewards.span)))
        self.ranks.fit(sample)
        *metrics, untried = learn_metrics(energy, self.ranks(sample))
        learned = dict(zip(tried, metrics, strict=True))
        for index, model in enumerate(self.models):
            model.metric = learned.get(index, untried)
        for model in models:
            model.refit(self._embedding(model))
        self._stacks = None

    def _embedding(self, model: "_Model") -> Callable[[Tensor], Tensor]:
        return lambda columns: stretch(self.ranks(columns), model.metric)

    def _owned(self, action: Tensor) -> dict[int, Tensor]:
        """Each model that one of the (B,) actions belongs to, with the numbers of its rows."""
        rows = torch.arange(action.shape[0], device=action.device)
        return group_rows(rows, None if self.spec.action_features else action)

    def _each(self, context: Context, variance: bool) -> Tensor:
        """The means, and the variances if asked for: (1 or 2, B, K), in tiles of bounded size."""
        batched, metrics = self._stacked()
        width, tiles = max(batched.widest, metrics.shape[:2].numel()), []
        for ranks in map(self._ranked, in_tiles(context, metrics.shape[1])):
            for rows in slices(len(ranks), width):
                tiles.append(batched.ask(stretch_each(ranks[rows], metrics), self.prior, variance))
        answers = joined(tiles, 2).mT
        if context.action_features is None:
            return answers
        return answers.view(len(answers), *context.action_features.shape[:2])

    def _ranked(self, context: Context) -> Tensor:
        """The ranks of x (B, d), or of x beside each action's features (B K, d + d')."""
        x, features = parts(context)
        if features is None:
            return self.ranks(x)
        of_actions = self.ranks(features.flatten(0, 1), slice(x.shape[1], None))
        return pair(self.ranks(x, slice(x.shape[1])), of_actions.view_as(features)).flatten(0, 1)

    def _stacked(self) -> tuple[BatchedGP, Tensor]:
        """The processes and their metrics, as copies that can be asked together."""
        with torch.inference_mode(False):  # they are later changed in place
            if self._stacks is None:
                self._stacks = BatchedGP(self.models), torch.stack([m.metric for m in self.models])
            self._stacks[0].refresh()
        return self._stacks

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._stacks = None
        super()._load_from_state_dict(*arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._stacks = None
        return super()._apply(fn, recurse)


class _Model(GaussianProcess):
    """A process, and the metric that takes ranks to its points."""

    metric: Tensor

    def __init__(self, columns: int, noise: float, capacity: int) -> None:
        super().__init__(columns, noise, capacity)
        self.register_resizable("metric", torch.ones(columns, dtype=torch.float64))

    def rank_slopes(self, ranks: Tensor, prior: float) -> Tensor:
        points = stretch(ranks, self.metric)
        return stretch(slopes(points, self.points, self.solution, prior), self.metric.t())


def _columns(context: Context, action: Tensor) -> Tensor:
    """x (B, d), or x beside the features of these actions (B, d + d')."""
    return pair(*parts(context, action)).flatten(1)


def _any_allowed(context: Context) -> Tensor:
    """(B,) allowed actions, taken in turn from round to round, where actions have features."""
    assert context.action_features is not None
    actions = context.action_features.shape[1]
    turns = (torch.arange(actions, device=context.device) + context.round.unsqueeze(1)) % actions
    return (turns if context.mask is None else turns.where(context.mask, -1)).argmax(1)
