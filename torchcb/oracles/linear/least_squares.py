"""The one least-squares implementation, under every linear oracle and learner."""

import math

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.checks import check_number
from torchcb.core.memory import check_memory, joined, tile_rows
from torchcb.core.records import group_rows
from torchcb.functional.least_squares import change_basis, leverage, potter_update, solve
from torchcb.oracles.forgetting import check_half_life, recency

#: The diagonal grows by this fraction, so that huge collinear columns cannot round the
#: penalty away and leave the matrix singular.
JITTER = 1e-12
#: Absorbing a row magnifies rounding by the root of its leverage. More than this needs a refit.
MAX_LEVERAGE = 1e8
#: Numbers up to this size can be squared and added up. Only a refit can tell for larger ones.
MODEST = 1e100
#: From this many features on, a refit costs far more than the calls around it.
WIDE = 100
#: Up to this many operations, refitting every model costs less than sorting out their rows.
SMALL = 2**20


class LeastSquares(Float64):
    """M independent ridge regressions of d features on T targets, in float64.

    Model m keeps V = penalty I + sum x x' and b = sum x y' over its own rows, and
    `solution[m]` is V^-1 b. Many rows refit it from those sums, at a cost of d^3. A few are
    absorbed for d^2 each, and the models take turns to be refitted, so errors do not build up.
    With a `half_life`, each row is weighted by its `recency`. The penalty never fades.
    """

    penalties: Tensor  # (d,) each feature's
    sums: Tensor  # (M, d, d + T): sum x x' beside sum x y'
    root: Tensor  # (M, d, d): an S with S S' = V^-1
    solution: Tensor  # (M, d, T)
    information: Tensor  # (M,) as in `log_determinant`
    absorbed: int  # how many times rows were learned without a refit
    latest: float  # with a half-life, the last round of any row

    def __init__(
        self,
        features: int,
        penalty: float = 1.0,
        models: int = 1,
        targets: int = 1,
        half_life: float | None = None,
    ) -> None:
        super().__init__()
        self.features, self.models, self.targets = features, models, targets
        self.penalty = check_number("penalty", penalty, above=True)
        self.half_life = check_half_life(half_life)
        request = f"{models:,} least-squares models of {features:,} features"
        check_memory("features", request, 32 * models * features**2)  # half of it is for refits
        if half_life:
            self.register_number("latest", -math.inf)
        self.register_number("absorbed", 0)
        identity = torch.eye(features, dtype=torch.float64).repeat(models, 1, 1)
        self.register_buffer("penalties", identity.new_full((features,), self.penalty))
        self.register_buffer("information", identity.new_zeros(models))
        self.register_buffer("sums", identity.new_zeros(models, features, features + targets))
        self.register_buffer("root", identity.mul_(self.penalty**-0.5))
        self.register_buffer("solution", identity.new_zeros(models, features, targets))

    def add(
        self,
        *columns: Tensor,
        model: Tensor | None = None,
        jitter: float = JITTER,
        refit: bool = False,
        rounds: Tensor | None = None,
    ) -> None:
        """Learn from B rows.

        Args:
            columns: Blocks (B, ...) that make up, side by side, the d features and the T targets.
            model: (B,) whose each row is.
            jitter: In a refit, V's diagonal grows by this fraction: a penalty that no column's
                unit affects.
            refit: Refit the models that have rows, however few those are.
            rounds: (B,) when each row was decided, which a half-life needs.
        """
        blocks = [block.double() for block in columns]
        if (size := blocks[0].shape[0]) > 1:  # products run far faster on a multiple of 4 columns
            blocks.append(blocks[0].new_zeros(size, -(self.features + self.targets) % 4))
        rows = torch.cat(blocks, 1)
        if self.half_life:
            self._add_and_forget(rows, model, jitter, rounds, self.half_life)
            return
        groups = group_rows(rows, model)
        if not refit and (few := self._few(rows)):
            groups = {
                index: group
                for index, group in groups.items()
                if group.shape[0] > few or not self._update(index, group, jitter)
            }
        if groups:
            touched, sums = self._sum(groups)
            self._refit(touched, sums + self.sums[touched], jitter, rows)

    def add_checked(self, columns: list[Tensor], model: Tensor, rounds: Tensor) -> None:
        """`add` for float64 rows that cannot overflow. Small fits read nothing back to the host."""
        size, models, features = model.shape[0], self.models, self.features
        small = size == 1 or models == 1 or models * (size + features) * features**2 <= SMALL
        if self.half_life or features >= WIDE or not small:
            self.add(*columns, model=model, rounds=rounds)
        elif size == 1:
            self._add_row(torch.cat(columns, 1).unsqueeze(0), model)
        else:
            rows, owners = torch.cat(columns, 1), torch.arange(models, device=model.device)
            x = rows[:, :features] * (model == owners.unsqueeze(1)).unsqueeze(2)
            self.reset(self.sums + x.mT @ rows, self.penalties)

    def change_basis(self, matrix: Tensor) -> None:
        """Refit as if each row so far had been `matrix` (d, d) times what it was."""
        touched = self.sums.flatten(1).any(1).nonzero().flatten()  # the other models have no rows
        self._refit(touched, change_basis(self.sums[touched], matrix), JITTER, matrix)

    def start_with(self, penalties: Tensor) -> None:
        """Before any row, give each feature its own of these (d,) penalties."""
        self.penalties = penalties
        self.root.diagonal(dim1=1, dim2=2).copy_(penalties.rsqrt())

    def reset(self, sums: Tensor, penalties: Tensor, jitter: float = JITTER) -> None:
        """Refit every model to these sums, with these (d,) penalties."""
        self.root, self.solution, self.information = solve(sums, penalties, jitter)
        self.root, self.solution = self.root.contiguous(), self.solution.contiguous()
        self.sums, self.penalties = sums, penalties

    def leverage(self, x: Tensor) -> Tensor:
        """x' V^-1 x under every model: (B, d) -> (B, M)."""
        tiles = x.double().split(max(64, tile_rows(self.models * self.features)))
        return joined([leverage(self.root, tile.expand(self.models, -1, -1)).T for tile in tiles])

    def spread(self, normal: Tensor) -> Tensor:
        """Turn standard normal draws (M, d, S) into draws from N(0, V^-1)."""
        return self.root @ normal

    def log_determinant(self) -> Tensor:
        """(M,) log det(V / penalty), the information that each model has gained."""
        return self.information.clone()

    def _add_row(self, row: Tensor, model: Tensor) -> None:
        x, y = row.split_with_sizes([self.features, self.targets], 2)
        roots, solutions = self.root, self.solution
        root, solution = roots.index_select(0, model), solutions.index_select(0, model)
        gain, of_root, of_solution, leverage = potter_update(root, solution, x, y)
        roots.index_add_(0, model, gain * of_root, alpha=-1)
        solutions.index_add_(0, model, gain * of_solution)
        self.sums.index_add_(0, model, x.mT * row)
        self.information.index_add_(0, model, leverage.view(1).log1p())
        self._take_turns(JITTER)

    def _few(self, rows: Tensor) -> int:
        """The most rows of one model that are cheaper to absorb than to refit it for."""
        few = 1 if rows.shape[0] == 1 else self.features // 4 * (self.features >= WIDE)
        # Rows that a refit might refuse go to it together, so that none of them is learned.
        return few if few and rows.norm() < MODEST else 0

    def _add_and_forget(
        self, rows: Tensor, model: Tensor | None, jitter: float, rounds: Tensor | None, life: float
    ) -> None:
        """Every model ages, whether or not it has new rows."""
        if rounds is None:
            raise ValueError("rounds: expected each row's, for the half_life, got none")
        latest = max(self.latest, float(rounds.max()))
        rows *= recency(rounds, latest, life).sqrt_().unsqueeze(1)
        kept = self.sums * 2 ** ((self.latest - latest) / life)
        every = torch.arange(self.models, device=rows.device)
        self._refit(every, kept.index_add_(0, *self._sum(group_rows(rows, model))), jitter, rows)
        self.latest = latest

    def _sum(self, groups: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """The models that have rows, and what the rows add to their sums."""
        products = torch.stack([torch.mm(rows.t(), rows) for rows in groups.values()])
        touched = torch.tensor(list(groups), device=products.device)
        return touched, products[:, : self.features, : self.features + self.targets]

    def _refit(self, touched: Tensor, sums: Tensor, jitter: float, given: Tensor) -> None:
        """Give these models new sums. If what was `given` makes one overflow, change none."""
        root, solution, information = solve(sums, self.penalties, jitter)
        if not math.isfinite(sums.sum() + information.sum()):
            expected = "numbers whose squares float64 can add up"
            raise ValueError(f"x: expected {expected}, got {given.abs().max():.3g}")
        self.sums[touched], self.root[touched] = sums, root
        self.solution[touched], self.information[touched] = solution, information

    def _update(self, index: int, rows: Tensor, jitter: float) -> bool:
        """Learn a model's few rows in place, unless they need a refit."""
        root, solution = self.root[index], self.solution[index]
        rows = rows[:, : self.features + self.targets]
        x, y = rows.split_with_sizes([self.features, self.targets], 1)
        gain, of_root, of_solution, leverage = potter_update(root, solution, x, y)
        if not leverage.sum() < MAX_LEVERAGE:
            return False
        root.addmm_(gain, of_root, alpha=-1)
        solution.addmm_(gain, of_solution)
        self.sums[index].addmm_(x.T, rows)
        self.information[index].add_(leverage.log1p().sum())
        self._take_turns(jitter)
        return True

    def _take_turns(self, jitter: float) -> None:
        """Now and then, refit the next model."""
        self.absorbed += 1
        turn, wait = divmod(self.absorbed, max(256, self.features))
        if not wait:
            due = turn % self.models
            fitted = solve(self.sums[due], self.penalties, jitter)
            self.root[due], self.solution[due], self.information[due] = fitted
