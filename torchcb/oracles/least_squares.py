"""The one least-squares implementation, under every linear oracle and learner."""

import math

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.core.checks import check_number
from torchcb.oracles.forgetting import check_half_life, recency

#: The diagonal grows by this fraction, so that huge collinear columns cannot round the
#: penalty away and leave the matrix singular.
JITTER = 1e-12
MAX_BYTES = 2**32
TILE = 2**20


class LeastSquares(Float64):
    """M independent ridge regressions of d features on T targets, in float64.

    Model m keeps V = penalty I + sum x x' and b = sum x y' over its own rows, and
    `solution[m]` is V^-1 b. V is factorised afresh at each update, so errors do not build up.
    With a `half_life`, each row is weighted by its `recency`. The penalty never fades.
    """

    gram: Tensor  # (M, d, d), without the penalty
    moment: Tensor  # (M, d, T)
    factor: Tensor  # (M, d, d), the lower Cholesky factor of V
    solution: Tensor  # (M, d, T)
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
        if half_life:
            self.register_number("latest", -math.inf)
        if (size := 16 * models * features**2) > MAX_BYTES:
            raise ValueError(
                f"features: {models} least-squares models of {features} features need "
                f"{size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB"
            )
        identity = torch.eye(features, dtype=torch.float64).repeat(models, 1, 1)
        self.register_buffer("gram", torch.zeros_like(identity))
        self.register_buffer("moment", identity.new_zeros(models, features, targets))
        self.register_buffer("factor", identity.mul_(self.penalty**0.5))
        self.register_buffer("solution", torch.zeros_like(self.moment))

    def add(
        self,
        x: Tensor,
        y: Tensor,
        model: Tensor | None = None,
        jitter: float = JITTER,
        rounds: Tensor | None = None,
    ) -> None:
        """Learn from rows x (B, d) with targets y (B, T). `model` (B,) says whose each is.

        V's diagonal grows by the fraction `jitter`, a penalty that no column's unit affects.
        A half-life needs the (B,) `rounds` in which the rows were decided.
        """
        d, width = self.features, self.features + self.targets
        # Matrix products run up to twice as fast on a multiple of four columns.
        rows = torch.cat([x, y.double(), self.gram.new_zeros(y.shape[0], -width % 4)], 1)
        if self.half_life:
            if rounds is None:
                raise ValueError("rounds: expected each row's, for the half_life, got none")
            latest = max(self.latest, float(rounds.max()))
            rows *= recency(rounds, latest, self.half_life).sqrt_().unsqueeze(1)
        groups: tuple[Tensor, ...]
        if model is None:
            touched, groups = rows.new_zeros(1, dtype=torch.int64), (rows,)
        else:
            ordered, order = model.sort(stable=True)
            touched, counts = torch.unique_consecutive(ordered, return_counts=True)
            groups = rows.index_select(0, order).split_with_sizes(counts.tolist())
        products = torch.stack([torch.mm(group.t(), group) for group in groups])
        if self.half_life:  # every model ages, whether or not it has new rows
            kept = 2 ** ((self.latest - latest) / self.half_life)
            gram = (kept * self.gram).index_add_(0, touched, products[:, :d, :d])
            moment = (kept * self.moment).index_add_(0, touched, products[:, :d, d:width])
            touched = torch.arange(self.models, device=touched.device)
        else:
            gram = self.gram.index_select(0, touched).add_(products[:, :d, :d])
            moment = self.moment.index_select(0, touched).add_(products[:, :d, d:width])
        if not (math.isfinite(products.sum()) and self._solve(touched, gram, moment, jitter)):
            raise ValueError(
                f"x: expected numbers whose squares float64 can add up, got {rows.abs().max():.3g}"
            )
        if self.half_life:
            self.latest = latest

    def change_basis(self, matrix: Tensor) -> None:
        """Refit as if each row so far had been `matrix` (d, d) times what it was."""
        every = torch.arange(self.models, device=matrix.device)
        if not self._solve(every, matrix @ self.gram @ matrix.T, matrix @ self.moment, JITTER):
            raise ValueError(f"matrix: expected modest numbers, got {matrix.abs().max():.3g}")

    def _solve(self, touched: Tensor, gram: Tensor, moment: Tensor, jitter: float) -> bool:
        """Give these models new sums. If one cannot be factorised, change none and say False."""
        matrix = gram.clone()
        matrix.diagonal(dim1=1, dim2=2).mul_(1 + jitter).add_(self.penalty)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed.any():
            return False
        self.solution.index_copy_(0, touched, torch.cholesky_solve(moment, factor))
        self.gram.index_copy_(0, touched, gram)
        self.moment.index_copy_(0, touched, moment)
        self.factor.index_copy_(0, touched, factor)
        return True

    def leverage(self, x: Tensor) -> Tensor:
        """x' V^-1 x under every model: (B, d) -> (B, M)."""
        tiles = x.double().split(max(64, TILE // (self.models * self.features)))
        whitened = (torch.linalg.solve_triangular(self.factor, t.T, upper=False) for t in tiles)
        return torch.cat([tile.square_().sum(1).T for tile in whitened])

    def spread(self, normal: Tensor) -> Tensor:
        """Turn standard normal draws (M, d, S) into draws from N(0, V^-1)."""
        return torch.linalg.solve_triangular(self.factor.mT, normal, upper=True)

    def log_determinant(self) -> Tensor:
        """(M,) log det(V / penalty), the information that each model has gained."""
        return 2 * (self.factor.diagonal(dim1=1, dim2=2) / self.penalty**0.5).log().sum(1)
