"""Ridge regression for columns of any unit."""

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Spec
from torchcb.oracles.linear.ridge import Ridge
from torchcb.oracles.pairs import parts
from torchcb.oracles.scales import Standardize


class ScaledRidge(Ridge):
    """`Ridge` on z-scores. When the scales have moved, the rows so far are re-expressed exactly.

    Args:
        spec: The problem's shape.
        penalty: As for `Ridge`.
        half_life: As for `Ridge`.
    """

    def __init__(
        self, spec: Spec, penalty: float | None = None, half_life: float | None = None
    ) -> None:
        super().__init__(spec, penalty, half_life=half_life)
        self.of_x, self.of_actions = _Basis(spec.size), _Basis(spec.action_features)

    def observe_rows(self, context: Context, action: Tensor) -> None:
        x, played = parts(context, action)
        stale = self.spec.size > 0 and self.of_x.add(x)
        if played is not None:
            stale |= self.of_actions.add(played[:, 0])
        if stale:
            self.fit.change_basis(torch.kron(self.of_x.renew(), self.of_actions.renew()))

    def columns(
        self, context: Context, action: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        x, features = parts(context, action)
        return self.of_x(x), None if features is None else self.of_actions(features)

    def offers(self, method: str) -> bool:
        return method != "regret_bound" and super().offers(method)


class _Basis(Float64):
    """The map to (rows - centre) * gain, which stays as it is until it is renewed."""

    centre: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.latest = Standardize(columns)
        for name in ("centre", "gain"):
            self.register_buffer(name, torch.zeros(columns, dtype=torch.float64))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) * self.gain

    def add(self, rows: Tensor) -> bool:
        """Count these (B, d) rows, and say whether a column's mean or deviation has moved far."""
        self.latest.add(rows)
        mean, gain = self.latest.mean, self.latest.gain
        moved = ((mean - self.centre) * gain).abs() > 0.5
        moved |= (gain - self.gain).abs() > 0.3 * gain
        return self.latest.count == len(rows) or bool(moved.any())

    def renew(self) -> Tensor:
        """Adopt the latest scales. Returns the matrix that takes an old (z, 1) to the new one."""
        mean, gain = self.latest.mean, self.latest.gain
        ratio = torch.where(self.gain > 0, gain / self.gain, 0)
        change = torch.block_diag(ratio.diag(), ratio.new_ones(1, 1))
        change[:-1, -1] = (self.centre - mean) * gain
        self.centre, self.gain = mean.clone(), gain.clone()
        return change
