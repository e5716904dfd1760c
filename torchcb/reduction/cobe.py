"""COBE (Wei, Dann and Zimmert, 2022): model selection over the amount of corruption."""

import copy
import math

import torch
from torch import Tensor, nn

from torchcb.core.checks import check_number
from torchcb.reduction.elimination import PhasedElimination
from torchcb.reduction.learner import Arms, Learner, Plan
from torchcb.reduction.schedules import count_doublings


def cobe_weights(count: int) -> Tensor:
    """Alpha for learners k, k + 1, ...: 1/4, 1/8, ... for all but the first, which has the rest."""
    weights = 0.5 ** torch.arange(1, count + 1, dtype=torch.float64, device="cpu")
    weights[0] = 1 - weights[1:].sum()
    return weights


def cobe_fails(
    sums: Tensor, regrets: Tensor, alpha: Tensor, budgets: Tensor, rounds: int, log: float, z: float
) -> bool:
    """Whether some learner i earned less than its regret bound allows, next to a later one j:

    (sum_i + regret_i) / alpha_i
        < sum_j / alpha_j - z (sqrt(t log / alpha_j) + (log + budget_j) / alpha_j)
    """
    most = (sums + regrets) / alpha
    least = sums / alpha - z * ((rounds * log / alpha).sqrt() + (log + budgets) / alpha)
    return bool((most[:, None] < least).triu(1).any())


class COBE(Learner):
    """Phased elimination under an unknown amount of corruption.

    Learner i assumes a total of 2^i, and plays a share alpha_i of the rounds. When a trusting
    learner falls behind a wary one by more than its widths allow, all restart with the lowest
    guess doubled.

    Args:
        base: The learner to run copies of. Its `corruption` is replaced.
        caution: Multiplies the constants of the budgets and the test. 1 has the guarantee, but
            needs tens of thousands of rounds to detect anything.
        reward_scale: The largest size of a mean reward, and half the largest corruption of one.

    Attributes:
        level: k, where 2^k times `2 reward_scale` is the lowest guess.
    """

    needs_finite_arms = True
    needs_horizon = True
    ledger: Tensor  # (3, learners): pulls, sums of rewards and regret bounds
    entries: Tensor  # (M, 3): each planned arm's row, tag and learner
    shares: Tensor  # (M,): its probability within that learner's plan
    level: int

    def __init__(
        self, base: PhasedElimination | None = None, caution: float = 0.05, reward_scale: float = 1
    ) -> None:
        super().__init__()
        if base is not None and not isinstance(base, PhasedElimination):
            raise ValueError(f"base: expected a PhasedElimination, got {base!r:.60}")
        self.base = base or PhasedElimination()
        self.caution = check_number("caution", caution, above=True)
        self.reward_scale = check_number("reward_scale", reward_scale, above=True)

    def failure_probability(self) -> float:
        return self.base.delta

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        assert horizon is not None
        self.features, self.horizon = features, horizon
        self.levels = count_doublings(horizon)
        self.log = math.log(horizon / self.base.delta)
        # Corruption below sqrt(T) costs no more than the noise does.
        self.register_number("level", math.ceil(math.log2(horizon * self.caution**2 + 1) / 2))
        self.level = min(self.level, self.levels - 1)
        self.learners = nn.ModuleList(copy.deepcopy(self.base) for _ in range(self.levels))
        self.register_buffer("ledger", torch.zeros(3, self.levels, dtype=torch.float64))
        self.register_resizable("entries", torch.empty(0, 3, dtype=torch.int64))
        self.register_resizable("shares", torch.empty(0, dtype=torch.float64))
        self._restart()

    def plan(self, arms: Arms, batch: int | None) -> Plan | None:
        pulls, sums, regrets = self.ledger[:, self.level :].cpu()
        alpha, rounds = cobe_weights(len(pulls)), int(pulls.sum())
        # The mean reward is taken off, so that the luck of the draws of i adds less noise.
        sums = sums - pulls * sums.sum() / max(rounds, 1)
        if cobe_fails(sums, regrets, alpha, self._budgets(), rounds, self.log, 8 * self.caution):
            self.level += 1
            self._restart()
        plans = {i: learner.plan(arms, batch) for i, learner in self._playing().items()}
        if not any(plans.values()):
            return None
        for i, plan in plans.items():
            if plan is not None:
                assert plan.tags is not None
                assert plan.weights is not None
                new = torch.stack([plan.choice, plan.tags, torch.full_like(plan.tags, i)], 1)
                others = self.entries[:, 2] != i
                self.entries = torch.cat([self.entries[others], new])
                self.shares = torch.cat([self.shares[others], plan.weights])
        rows, tags, owners = self.entries.unbind(1)
        alpha = cobe_weights(len(plans)).to(rows.device)[owners - self.level]
        tags = (tags * self.levels + self.level) * self.levels + owners
        return Plan(rows, alpha * self.shares, tags)

    def observe(self, pulled: Tensor, reward: Tensor, tags: Tensor) -> int:
        current = tags // self.levels % self.levels == self.level
        owners, unit = (tags % self.levels).where(current, -1), 2 * self.reward_scale
        late, learners = int((~current).sum()), self._playing()
        for i in owners[current].unique().tolist():
            own, learner = owners == i, learners[i]
            paid = reward[own]
            late += learner.observe(pulled[own], paid, tags[own] // self.levels**2)
            regret = len(paid) * min(learner.gap / unit, 1)
            self.ledger[:, i] += paid.new_tensor([len(paid), float(paid.sum()) / unit, regret])
        return late

    def diagnostics(self) -> dict[str, float]:
        guess = 2 * self.reward_scale * 2**self.level
        return self._playing()[self.level].diagnostics() | {"corruption": guess}

    def _playing(self) -> dict[int, PhasedElimination]:
        return dict(list(enumerate(self.learners))[self.level :])  # type: ignore[arg-type]

    def _budgets(self) -> Tensor:
        """1.25 alpha_i 2^i + 21 log(T / delta): the corruption that learner i may meet."""
        guesses = 2.0 ** torch.arange(self.level, self.levels, device="cpu")
        return 1.25 * cobe_weights(len(guesses)) * guesses + 21 * self.caution * self.log

    def _restart(self) -> None:
        self.ledger.zero_()
        self.entries, self.shares = self.entries[:0], self.shares[:0]
        with torch.device(self.ledger.device):
            for learner in self.learners:
                learner.start(self.features, self.horizon, 0)  # type: ignore[operator]
        for learner, budget in zip(self._playing().values(), self._budgets(), strict=True):
            learner.budget = 2 * self.reward_scale * float(budget)
