"""Kernel regression on texts, which starts from what the actions' names say."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from torchcb.core import Context, Float64, Spec, pick
from torchcb.core.records import group_rows, is_shared
from torchcb.functional.similarity import closeness
from torchcb.oracles.base import BuiltInOracle
from torchcb.oracles.forgetting import check_half_life
from torchcb.oracles.kernel.text_process import TextProcess
from torchcb.oracles.scales import RewardScale
from torchcb.oracles.vocabulary import Vocabulary

#: The most actions that have a process, the most rows in one, and the most in all.
MAX_ACTIONS, MAX_ROWS, TOTAL_ROWS = 1024, 512, 2**15
#: How fast a hint falls, for each standard deviation that an action is farther than the nearest.
RATE = 1.5
#: A guess at the hints' coefficients, as shares of the rewards' span, and the rows it counts as.
TREND, TREND_ROWS = (0.0, -0.1, 0.2, 0.1, 0.4), 10.0
#: Names count while their coefficient is so many of the rewards' deviations or standard errors.
#: Even a small one would keep sending a kind of text to the same wrong action.
TRUSTED_DEVIATIONS, TRUSTED_ERRORS = 0.4, 6.0
#: The noise, as a share of the prior variance. It is learned from this many rows on, whenever
#: they have grown by this factor.
LEAST_NOISE, MOST_NOISE, NOISE_ROWS, GROWTH = 0.1, 100.0, 200, 1.5


class TextKernel(BuiltInOracle, Float64):
    """A Gaussian process for each action, by its name, over the vectors of the rounds' texts.

    Their mean is linear in hints: how near the text is to those that the action was paid for, and
    to its name. The coefficients are learned, and so is the noise.

    Args:
        spec: The problem's shape, with tokens.
        half_life: A row counts half as much after so many rounds.
    """

    spec: Spec
    rows: int
    due: float
    latest: float
    noise: float
    variance: float  # the processes' prior variance
    trend: Tensor  # (5,) the hints' coefficients

    def __init__(self, spec: Spec, half_life: float | None = None) -> None:
        super().__init__(spec)
        if not spec.tokens:
            raise ValueError("spec: TextKernel needs tokens and text, got a problem without them")
        self.half_life = check_half_life(half_life)
        self.actions, self.processes = Vocabulary(MAX_ACTIONS), nn.ModuleList()
        self.rewards = RewardScale(spec.reward_range, self.half_life)
        self.register_buffer("trend", torch.tensor(TREND, dtype=torch.float64))
        numbers = {
            "rows": 0,
            "due": 0.0,
            "latest": -math.inf,
            "noise": LEAST_NOISE,
            "variance": 0.0,
        }
        for name, value in numbers.items():
            self.register_number(name, value)

    def applies(self, context: Context) -> Tensor:
        return (
            torch.zeros_like(context.round).bool() if context.text is None else context.text.any(1)
        )

    def forward(self, context: Context) -> Tensor:
        return self.estimate(context)[0]

    def width(self, context: Context) -> Tensor:
        """The posterior deviation."""
        return self.estimate(context)[1]

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        slots = self._slots(context)
        means, variances = self._ask(context, slots, self._hints(context, slots))
        return means, (variances * self.variance).sqrt()

    def played(self, context: Context, action: Tensor) -> Tensor:
        slots = self._slots(context)
        hints = pick(self._hints(context, slots), action).unsqueeze(1)
        return self._ask(context, pick(slots, action).unsqueeze(1), hints)[0].squeeze(1)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        if not (rows := self.applies(context)).all():
            if rows.any():
                self.absorb(context[rows], action[rows], reward[rows])
            return
        hints, texts = pick(self._hints(context, self._slots(context)), action), _texts(context)
        names, rewards = pick(_names(context), action), self.rewards
        rewards.add(reward, context.round)
        self.latest = max(self.latest, float(context.round.max()))
        for slot in self.actions.admit(names, self.rows).sort().values.tolist():
            self._renew(slot)
        paid = ((reward - rewards.low) / rewards.span).nan_to_num(0, 0, 0).clamp(0, 1)
        columns = torch.column_stack([reward, hints, paid, context.round])
        capacity = min(MAX_ROWS, TOTAL_ROWS // len(self.actions))
        for process, own in self._owned(self.actions.find(names)):
            process.add(texts[own], columns[own], capacity)
            process.solve(self.noise, self.latest, self.half_life)
        self.rows += len(reward)
        if self.rows >= self.due:
            self._learn_noise()
        self._learn_trend()

    def can_fail(self) -> bool:
        return False

    @property
    def _processes(self) -> list[TextProcess]:
        return list(self.processes)  # type: ignore[arg-type]

    @property
    def _residual(self) -> Tensor:
        """The weights that take the reward and the hints to the reward less the mean function."""
        return pad(-self.trend, (1, 0), value=1)

    def _slots(self, context: Context) -> Tensor:
        """(B, K) each action's process, or -1."""
        slots = self.actions.find(_names(context))
        return slots if context.mask is None else slots.where(context.mask, -1)

    def _owned(self, slots: Tensor) -> list[tuple[TextProcess, Tensor]]:
        """Each process among the (n,) slots, and its places."""
        groups = group_rows(torch.arange(len(slots), device=slots.device), slots + 1)
        processes = self._processes
        return [(processes[slot - 1], own) for slot, own in groups.items() if slot]

    def _hints(self, context: Context, slots: Tensor) -> Tensor:
        """(B, K, 5) 1; whether the action has been paid; the cosine and the closeness to the texts
        that it was paid for; and the closeness to its name."""
        if context.text is None:
            return pad(slots.new_ones(*slots.shape, 1).double(), (0, len(TREND) - 1))
        texts, names = _texts(context), context.action_text
        known = [process.examples for process in self._processes]
        if known and len(known[0]) != texts.shape[1]:
            raise ValueError(
                f"text: expected vectors of {len(known[0])} numbers, got {texts.shape[1]}; "
                "use the encoder that the agent learned with"
            )
        if bool((slots == slots[0]).all()) and (names is None or is_shared(names)):
            slots, names = slots[0], None if names is None else names[0]
        examples = torch.stack([*known, torch.zeros_like(texts[0])])[slots]

        def cosines(vectors: Tensor) -> Tensor:
            return (texts.unsqueeze(1) @ normalize(vectors.float(), dim=-1).mT).squeeze(1).double()

        paid, mask = (cosine := cosines(examples)) != 0, context.mask
        to_name = (
            torch.zeros_like(cosine) if names is None else closeness(cosines(names), mask, RATE)
        )
        hints = [paid, cosine, paid * closeness(cosine, mask, RATE), to_name]
        return pad(torch.stack(hints, 2), (1, 0), value=1)

    def _ask(self, context: Context, slots: Tensor, hints: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, K) means, and the variances as shares of the prior's."""
        means, variances = (hints @ self.trend).flatten(), hints.new_ones(slots.numel())
        if context.text is not None:
            texts, weights = _texts(context), self._residual
            for process, own in self._owned(slots.flatten()):
                offsets, variances[own] = process.posterior(texts[own // slots.shape[1]], weights)
                means[own] += offsets
        return means.view(slots.shape), variances.view(slots.shape)

    def _learn_trend(self) -> None:
        """Generalised least squares over all the processes, and the variance that it leaves."""
        products = torch.stack([process.products for process in self._processes]).sum(0)
        span, low = self.rewards.span, self.rewards.low
        guess = self.trend.new_tensor(TREND) * span.where(span > 0, 1) + pad(
            low[None], (0, len(TREND) - 1)
        )
        identity = torch.ones_like(guess).diag()
        gram = products[1:, 1:] + TREND_ROWS * identity
        moment = products[1:, 0] + TREND_ROWS * guess
        bounds, fixed = pad(low[None], (0, len(TREND) - 1)), torch.zeros_like(guess).bool()

        def fit() -> Tensor:
            """The best coefficients, with the fixed ones at their bounds."""
            system = identity.where(fixed.unsqueeze(1), gram)
            return torch.linalg.solve(system, bounds.where(fixed, moment))

        fixed[0] = fit()[0] < low  # or else failures would count against the actions not played
        error = (self.variance * gram.inverse()[-1, -1]).sqrt()
        fixed[-1] = fit()[-1] < min(
            TRUSTED_DEVIATIONS * self.rewards.deviation, TRUSTED_ERRORS * error
        )
        self.trend = fit()
        self.variance = (
            max(float(self._residual @ products @ self._residual), 0) / self._count_rows()
        )

    def _learn_noise(self) -> None:
        """Of the noise, a third of it and three times it, keep the one of greatest evidence."""
        processes, weights, rows = self._processes, self._residual, self._count_rows()

        def loss(noise: float) -> float:
            logs = torch.stack([p.solve(noise, self.latest, self.half_life) for p in processes])
            squares = weights @ torch.stack([p.products for p in processes]).sum(0) @ weights
            return float(rows * squares.clamp_min(1e-300).log() + logs.sum())

        if rows > NOISE_ROWS:
            near = {self.noise, max(self.noise / 3, LEAST_NOISE), min(3 * self.noise, MOST_NOISE)}
            self.noise = min(sorted(near), key=loss)
        loss(self.noise)
        self.due = self.rows + min((GROWTH - 1) * self.rows, self.half_life or math.inf)

    def _count_rows(self) -> int:
        return sum(len(process.texts) for process in self._processes)

    def _renew(self, slot: int) -> None:
        process = TextProcess().to(self.trend.device)
        if slot < len(self.processes):
            self.processes[slot] = process
        else:
            self.processes.append(process)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.processes = nn.ModuleList()
        for slot in range(len(state.get(prefix + "actions.keys", ()))):
            self._renew(slot)
        super()._load_from_state_dict(state, prefix, *rest)


def _texts(context: Context) -> Tensor:
    assert context.text is not None
    return normalize(context.text.float())


def _names(context: Context) -> Tensor:
    assert context.action_tokens is not None
    return context.action_tokens[..., 0]
