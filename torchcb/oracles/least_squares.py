"""The one least-squares implementation, under every linear oracle and learner."""

import math
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Float64, Part
from torchcb.core.checks import check_number
from torchcb.core.memory import check_memory, joined, tile_rows
from torchcb.core.records import group_rows
from torchcb.oracles.forgetting import check_half_life, recency

#: The diagonal grows by this fraction, so that huge collinear columns cannot round the
#: penalty away and leave the matrix singular.
JITTER = 1e-12
#: Absorbing a row magnifies rounding by the root of its leverage. More than this needs a refit.
MAX_LEVERAGE = 1e6
#: Numbers up to this size can be squared and added up. Only a refit can tell for larger ones.
MODEST = 1e100
#: From this many features on, a refit costs far more than the calls around it.
WIDE = 100


class LeastSquares(Float64):
    """M independent ridge regressions of d features on T targets, in float64.

    Model m keeps V = penalty I + sum x x' and b = sum x y' over its own rows, and
    `solution[m]` is V^-1 b. Many rows refit it from those sums, at a cost of d^3. A few are
    absorbed for d^2 each, and the models take turns to be refitted, so errors do not build up.
    With a `half_life`, each row is weighted by its `recency`. The penalty never fades.
    """

    sums = Part()  # (M, d, d + T): sum x x' beside sum x y'
    root = Part()  # (M, d, d): an S with S S' = V^-1
    solution = Part()  # (M, d, T)
    information: list[float]  # as in `log_determinant`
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
        self.register_number("information", [0.0] * models)
        self.register_number("absorbed", 0)
        identity = torch.eye(features, dtype=torch.float64).repeat(models, 1, 1)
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
                if group.shape[0] > few or not self._absorb(index, group, jitter)
            }
        if groups:
            touched, sums = self._sum(groups)
            sums += self.sums.index_select(0, touched)
            if not self._refit(touched, sums, jitter):
                raise _overflow(rows)

    def change_basis(self, matrix: Tensor) -> None:
        """Refit as if each row so far had been `matrix` (d, d) times what it was."""
        touched = self.log_determinant().nonzero().flatten()  # the other models have no rows
        gram, moment = (matrix @ self.sums[touched]).split([self.features, self.targets], 2)
        if not self._refit(touched, torch.cat([gram @ matrix.T, moment], 2)):
            raise ValueError(f"matrix: expected modest numbers, got {matrix.abs().max():.3g}")

    def leverage(self, x: Tensor) -> Tensor:
        """x' V^-1 x under every model: (B, d) -> (B, M)."""
        tiles = x.double().split(max(64, tile_rows(self.models * self.features)))
        whitened = (torch.bmm(tile.expand(self.models, -1, -1), self.root) for tile in tiles)
        return joined([tile.square_().sum(2).T for tile in whitened])

    def spread(self, normal: Tensor) -> Tensor:
        """Turn standard normal draws (M, d, S) into draws from N(0, V^-1)."""
        return self.root @ normal

    def log_determinant(self) -> Tensor:
        """(M,) log det(V / penalty), the information that each model has gained."""
        return self.root.new_tensor(self.information)

    def _few(self, rows: Tensor) -> int:
        """The most rows of one model that are cheaper to absorb than to refit it for."""
        if rows.shape[0] == 1:
            return 1
        # Rows that a refit might refuse go to it together, so that none of them is learned.
        return self.features // 4 if self.features >= WIDE and rows.norm() < MODEST else 0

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
        if not self._refit(every, kept.index_add_(0, *self._sum(group_rows(rows, model))), jitter):
            raise _overflow(rows)
        self.latest = latest

    def _sum(self, groups: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        """The models that have rows, and what the rows add to their sums."""
        products = torch.stack([torch.mm(rows.t(), rows) for rows in groups.values()])
        touched = torch.tensor(list(groups), device=products.device)
        return touched, products[:, : self.features, : self.features + self.targets]

    def _refit(self, touched: Tensor, sums: Tensor, jitter: float = JITTER) -> bool:
        """Give these models new sums. If one cannot be factorised, change none and say False."""
        gram, moment = sums.split_with_sizes([self.features, self.targets], 2)
        matrix = gram.clone()
        matrix.diagonal(dim1=1, dim2=2).mul_(1 + jitter).add_(self.penalty)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed.any() or not math.isfinite(sums.sum()):
            return False
        root, information = self._invert(factor)
        self.sums.index_copy_(0, touched, sums)
        self.root.index_copy_(0, touched, root)
        self.solution.index_copy_(0, touched, torch.cholesky_solve(moment, factor))
        for index, value in zip(touched.tolist(), information.tolist(), strict=True):
            self.information[index] = value
        return True

    def _invert(self, factor: Tensor) -> tuple[Tensor, Tensor]:
        """The roots and the information that go with the Cholesky factors of some models' V."""
        identity = torch.eye(self.features, dtype=factor.dtype, device=factor.device)
        information = (factor.diagonal(dim1=1, dim2=2).square() / self.penalty).log_().sum(1)
        return torch.linalg.solve_triangular(factor, identity, upper=False).mT, information

    def _absorb(self, index: int, rows: Tensor, jitter: float) -> bool:
        """Learn a model's few rows by Potter's square-root update, unless they need a refit."""
        root, solution = self.root[index], self.solution[index]
        if rows.shape[1] > (width := self.features + self.targets):
            rows = rows[:, :width]
        x, y = rows.split_with_sizes([self.features, self.targets], 1)
        whitened, error = torch.mm(x, root), torch.addmm(y, x, solution, alpha=-1)
        across = whitened.t()
        overlap = torch.mm(whitened, across)  # x V^-1 x'
        leverage: Any = (overlap if rows.shape[0] == 1 else overlap.trace()).item()
        if not leverage < MAX_LEVERAGE or not math.hypot(*error.tolist()[0]) < MODEST:
            return False
        information = math.log1p(leverage)
        if rows.shape[0] > 1:  # some rotation of the rows has no overlap, so each stands alone
            leverage, rotation = torch.linalg.eigh(overlap)
            whitened, error = rotation.T @ whitened, rotation.T @ error
            across, information = whitened.t(), leverage.log1p().sum().item()
        gain, variance = torch.mm(root, across), 1 + leverage
        _add_products(solution, gain, 1 / variance, error)
        _add_products(root, gain, -1 / (variance + variance**0.5), whitened)
        self.sums[index].addmm_(x.t(), rows)
        self.information[index] += information
        self.absorbed += 1
        turn, wait = divmod(self.absorbed, max(256, self.features))
        if not wait:
            due = torch.tensor([turn % self.models], device=rows.device)
            self._refit(due, self.sums[due], jitter)
        return True


def _add_products(total: Tensor, columns: Tensor, weights: float | Tensor, rows: Tensor) -> None:
    """total += columns diag(weights) rows."""
    if isinstance(weights, Tensor):
        columns, weights = columns * weights, 1.0
    total.addmm_(columns, rows, alpha=weights)


def _overflow(rows: Tensor) -> ValueError:
    largest = rows.abs().max()
    return ValueError(f"x: expected numbers whose squares float64 can add up, got {largest:.3g}")
