"""Kernel regression with a learned metric."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, pick
from torchcb.core.checks import check_count, check_number
from torchcb.core.memory import check_memory
from torchcb.oracles.base import Oracle, require_scorable
from torchcb.oracles.calls import in_tiles
from torchcb.oracles.features import Ranks, learn_metrics, stretch
from torchcb.oracles.gaussian_process import GaussianProcess
from torchcb.oracles.least_squares import TILE
from torchcb.oracles.replay import Replay
from torchcb.oracles.scales import RewardScale, check_scalable

#: The ranks, the metrics and the prior mean are refitted when the rows have grown by this factor.
GROWTH = 1.3
SAMPLE = 400
MAX_CAPACITY = 4096
#: Slopes from fewer rows than this would mislead the metric.
MIN_ROWS = 20


class Kernel(Oracle):
    """A Gaussian process for each action, over the columns' ranks, with a learned metric.

    With action features, one process over x and an action's features serves every action.
    No column's unit matters, and nor does the reward's.

    Args:
        spec: The problem's shape.
        noise: The noise's variance, as a fraction of the prior variance.
        capacity: The most rows in one process. Beyond it, close rows merge.
    """

    spec: Spec
    self_contained = True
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
        models = 1 if spec.action_features else spec.actions or 1
        # A full process holds its factor, rows and points, and a refit adds the sample's slopes.
        size = 8 * models * (capacity * (capacity + 2 * columns) + SAMPLE * columns)
        request = f"{models} kernel models of {columns} columns and capacity {capacity}"
        check_memory("spec", request, size, "lower the capacity, or use the oracle MLP or Ridge")
        self.ranks, self.sample = Ranks(columns), Replay(SAMPLE, "rows")
        self.rewards = RewardScale(spec.reward_range)
        self.register_number("due", 0.0)
        self.register_number("prior", self.rewards.middle)
        self.models = [_Model(columns, noise, capacity) for _ in range(models)]
        self.processes = nn.ModuleList(self.models)

    def forward(self, context: Context) -> Tensor:
        return self._each(context, GaussianProcess.mean).view(len(context), -1)

    def width(self, context: Context) -> Tensor:
        """The posterior deviation, for a prior deviation of the rewards' span."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        means, variances = self._each(context, GaussianProcess.posterior).view(2, len(context), -1)
        return means, variances.sqrt() * self.rewards.span

    def played(self, context: Context, action: Tensor) -> Tensor:
        ranks = self.ranks(_columns(context, action))
        means = ranks.new_empty(len(context))
        for model, own in self._owners(action):
            for tile in own.split(TILE // self.capacity):
                means[tile] = model.mean(stretch(ranks[tile], model.metric), self.prior)
        return means

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        check_scalable(context)
        if not len(context):
            return
        columns = _columns(context, action)
        rows, ranks = torch.cat([columns, reward.unsqueeze(1)], 1), self.ranks(columns)
        self.rewards.add(reward)
        for model, own in self._owners(action):
            model.add(rows[own], stretch(ranks[own], model.metric), self._embedding(model))
        # The played actions alone would be a biased sample of those on offer.
        self.sample.add(_columns(context, _any_allowed(context)))
        if self.rewards.count >= self.due:
            self.due = self.rewards.count * GROWTH
            self._refit()

    def _refit(self) -> None:
        # The prior mean of greatest likelihood: sum of 1' K^-1 y, over sum of 1' K^-1 1.
        total, weight = torch.cat([model.solution for model in self.models]).sum(0).tolist()
        self.prior = min(max(total / weight, self.rewards.low), self.rewards.high)
        (sample,) = self.sample[:]
        ranks = self.ranks(sample)
        slopes = torch.stack([model.rank_slopes(ranks, self.prior) for model in self.models])
        trusted = self.rewards.span > 1e-300 and self.rewards.count > MIN_ROWS
        self.ranks.fit(sample)
        metrics = learn_metrics(slopes * (trusted and 1 / self.rewards.span), self.ranks(sample))
        for model, metric in zip(self.models, metrics, strict=True):
            model.metric = metric.contiguous()
            model.refit(self._embedding(model))

    def _embedding(self, model: "_Model") -> Callable[[Tensor], Tensor]:
        return lambda columns: stretch(self.ranks(columns), model.metric)

    def _owners(self, action: Tensor) -> Iterator[tuple["_Model", Tensor]]:
        """Each model that one of the (B,) actions belongs to, with the numbers of its rows."""
        owner = torch.zeros_like(action) if self.spec.action_features else action
        ordered, order = owner.sort(stable=True)
        touched, counts = torch.unique_consecutive(ordered, return_counts=True)
        for index, own in zip(touched.tolist(), order.split(counts.tolist()), strict=True):
            yield self.models[index], own

    def _each(self, context: Context, ask: Callable[["_Model", Tensor, float], Tensor]) -> Tensor:
        """(..., rows, models) answers, in tiles that bound the memory."""
        tiles = []
        for columns in map(_columns, in_tiles(context)):
            for ranks in map(self.ranks, columns.split(TILE // self.capacity)):
                answers = [ask(m, stretch(ranks, m.metric), self.prior) for m in self.models]
                tiles.append(torch.stack(answers, -1))
        return torch.cat(tiles, -2)


class _Model(GaussianProcess):
    """A process, and the metric that takes ranks to its points."""

    metric: Tensor

    def __init__(self, columns: int, noise: float, capacity: int) -> None:
        super().__init__(columns, noise, capacity)
        self.register_resizable("metric", torch.ones(columns, dtype=torch.float64))

    def rank_slopes(self, ranks: Tensor, prior: float) -> Tensor:
        slopes = self.slopes(stretch(ranks, self.metric), prior)
        return stretch(slopes, self.metric.t())


def _columns(context: Context, action: Tensor | None = None) -> Tensor:
    """x (B, d); or x beside the features of one action (B, d + d'), or of each (B K, d + d')."""
    x = context.round.new_empty(len(context), 0) if context.x is None else context.x.flatten(1)
    if (features := context.action_features) is None:
        return x.double()
    if action is not None:
        features = pick(features, action).unsqueeze(1)
    x = x.double().unsqueeze(1).expand(-1, features.shape[1], -1)
    return torch.cat([x, features.double()], 2).flatten(0, 1)


def _any_allowed(context: Context) -> Tensor | None:
    """(B,) allowed actions, taken in turn from round to round, where actions have features."""
    if context.action_features is None:
        return None
    actions = context.action_features.shape[1]
    turns = (torch.arange(actions, device=context.device) + context.round.unsqueeze(1)) % actions
    return (turns if context.mask is None else turns.where(context.mask, -1)).argmax(1)
