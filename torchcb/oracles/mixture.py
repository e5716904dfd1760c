"""Several oracles as one, mixed online by how well they have predicted."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, pick
from torchcb.core.checks import check_number
from torchcb.oracles.adapter import ask, can_fail, estimate, predict, undone_on_error, update_oracle
from torchcb.oracles.base import BuiltInOracle, Oracle
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.kernel.kernel import Kernel
from torchcb.oracles.scales import RewardScale
from torchcb.oracles.stacking import Stacking

MAX_ORACLES = 8
#: A resting oracle learns, and is judged on, one run of this many rows in so many.
PROBE_ROWS, PROBE_EVERY = 64, 32


class Mixture(BuiltInOracle):
    """A weighted mean of oracles. Each learns from every row, and `Stacking` weighs them.

    Args:
        spec: The problem's shape.
        oracles: From 1 to 8 oracles.
        head_start: Favours the first one until this much log likelihood speaks against it.
        half_life: About how many rows it takes the mix to forget half of what it has seen.
        resting: Stop asking an oracle that has clearly lost, unless it is the first. It then learns
            from one row in 32, on which it can win its place back.
    """

    spec: Spec
    lost: Sequence[float] = ()  # the indices of those that rest
    rows: int

    def __init__(
        self,
        spec: Spec,
        oracles: Sequence[Oracle],
        head_start: float = 0.0,
        half_life: float | None = None,
        resting: bool = False,
    ) -> None:
        super().__init__(spec)
        self.half_life = check_half_life(half_life)
        given = tuple(oracles) if isinstance(oracles, Sequence) else ()
        distinct = {id(oracle) for oracle in given if isinstance(oracle, Oracle)}
        if not 0 < len(given) == len(distinct) <= MAX_ORACLES:
            raise ValueError(
                f"oracles: expected 1 to {MAX_ORACLES} different oracles, got {oracles!r:.60}"
            )
        self.head_start = check_number("head_start", head_start)
        self.oracles, self.members = given, nn.ModuleList(given)
        self.stacking = Stacking(len(given), head_start, 4 * (half_life or math.inf))
        self.rewards = RewardScale(spec.reward_range, half_life)
        self._with_width = [index for index, oracle in enumerate(given) if oracle.offers("width")]
        self.resting, self._dense_spec = resting, replace(spec, tokens=False)
        if resting:
            self.register_number("lost", [])
            self.register_number("rows", 0)

    def forward(self, context: Context) -> Tensor:
        means = self._each(context, lambda oracle, own: predict(oracle, own, self.spec))
        return self._stacked(means) @ self.stacking.weights

    def width(self, context: Context) -> Tensor:
        """The weighted mean of the widths of those that have one, each at most the span."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        if not self._with_width:
            raise NotImplementedError("Mixture has no width, since none of its oracles has")

        def both(oracle: Oracle, own: Context) -> Tensor:
            if oracle.offers("width"):
                return torch.stack(estimate(oracle, own, self.spec), 2)
            return predict(oracle, own, self.spec).unsqueeze(2).expand(-1, -1, 2)

        answers = self._each(context, both)
        weights = self.stacking.weights[self._with_width] + 1e-9
        widths = torch.stack([answers[index][..., 1] for index in self._with_width], 2)
        means = self._stacked([answer[..., 0] for answer in answers]) @ self.stacking.weights
        return means, widths.minimum(self.rewards.span) @ (weights / weights.sum())

    def offers(self, method: str) -> bool:
        if method == "contributions":
            return self._linear() is not None
        return bool(self._with_width) if method == "width" else super().offers(method)

    def contributions(self, context: Context) -> tuple[Tensor, Tensor]:
        """Those of its first linear oracle, whatever weight that has."""
        return ask(self._linear() or Oracle(), "contributions", context)

    def _linear(self) -> Oracle | None:
        fitting = (oracle for oracle in self.oracles if oracle.spec == self.spec)
        return next((oracle for oracle in fitting if oracle.offers("contributions")), None)

    def can_fail(self) -> bool:
        return any(map(can_fail, self.oracles))

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        """Every member learns, or none does: those that can fail go first, and can be put back."""
        judged = self._judged_rows(reward)
        means: dict[int, Tensor] = {}
        with ExitStack() as attempt:
            for index, oracle in sorted(enumerate(self.oracles), key=lambda o: self._is_safe(o[1])):
                if not self._is_safe(oracle):
                    attempt.enter_context(undone_on_error(oracle))
                if judged is None or index not in self.lost:
                    means[index] = self._teach(oracle, context, action, reward, judged)
                elif len(judged):
                    rows = context[judged], action[judged], reward[judged]
                    means[index] = self._teach(oracle, *rows, None)
        # Until two rewards differ, errors only show where each oracle happened to start.
        if self.rewards.span and (judged is None or len(judged)):
            own, paid = (context, reward) if judged is None else (context[judged], reward[judged])
            stacked = self._stacked(self._each(own, lambda o, _: means[self.oracles.index(o)], ()))
            self.stacking.add(stacked - paid.unsqueeze(1))
            if self.resting:
                lost = self.stacking.losers([i for i in sorted(means) if i and len(means[i])])
                self.stacking.rest(lost)
                self.lost = list(map(float, lost))
        self.rewards.add(reward, context.round)
        if self.resting:
            self.rows += len(reward)

    def _judged_rows(self, reward: Tensor) -> Tensor | None:
        """The rows that all the oracles are compared on. None for all of them."""
        if not self.lost:
            return None
        numbers = torch.arange(self.rows, self.rows + len(reward), device=reward.device)
        return (numbers // PROBE_ROWS % PROBE_EVERY == 0).nonzero().flatten()

    def _each(
        self,
        context: Context,
        question: Callable[[Oracle, Context], Tensor],
        lost: Sequence[float] | None = None,
    ) -> list[Tensor]:
        """Each oracle's (B, ...) answer. The first stands in where one rests or does not apply."""
        answers = [first := question(self.oracles[0], _as_seen_by(self.oracles[0], context))]
        for index, oracle in enumerate(self.oracles[1:], 1):
            rests = index in (self.lost if lost is None else lost)
            if rests or ((rows := oracle.applies(context)) is not None and not rows.any()):
                answers.append(first)
                continue
            answer = question(oracle, _as_seen_by(oracle, context))
            answers.append(
                answer
                if rows is None
                else answer.where(rows.view(-1, *[1] * (first.ndim - 1)), first)
            )
        return answers

    def _is_safe(self, oracle: Oracle) -> bool:
        return oracle.spec in (self.spec, self._dense_spec) and not can_fail(oracle)

    def _teach(
        self, oracle: Oracle, context: Context, action: Tensor, reward: Tensor, rows: Tensor | None
    ) -> Tensor:
        """Update a member. Returns what it predicted before for these rows, by default all."""
        if (applies := oracle.applies(context)) is not None and not applies.any():
            return reward[:0]
        context, safe = _as_seen_by(oracle, context), self._is_safe(oracle)
        if safe and isinstance(oracle, Kernel):  # it needs them anyway
            means = oracle.absorb(context, action, reward)
            return means if rows is None else means[rows]
        asked, played = (context, action) if rows is None else (context[rows], action[rows])
        if not len(played):
            means = reward[:0]
        elif safe:
            means = oracle.played(asked, played)
        else:
            with torch.no_grad():
                means = pick(predict(oracle, asked, self.spec), played)
        update_oracle(oracle, context, action, reward, oracle.spec if safe else self.spec)
        return means

    def _stacked(self, means: list[Tensor]) -> Tensor:
        """(..., M), at most a span outside the rewards' range, so that no outlier swamps a mix."""
        middle, reach = self.rewards.middle, 1.5 * self.rewards.span
        stacked = torch.stack([mean.double() for mean in means], -1)
        return stacked.clamp(middle - reach, middle + reach)


def _as_seen_by(oracle: Oracle, context: Context) -> Context:
    """Without the tokens, for an oracle whose spec has none."""
    if context.tokens is None or oracle.spec is None or oracle.spec.tokens:
        return context
    return Context(context.x, context.action_features, context.mask, context.round)
