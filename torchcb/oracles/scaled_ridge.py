"""Ridge regression for columns of any unit."""

import torch
from torch import Tensor

from torchcb.core import Context, Float64, Spec, pick
from torchcb.oracles.ridge import Ridge
from torchcb.oracles.scales import Standardize, check_scalable


class ScaledRidge(Ridge):
    """`Ridge` on z-scores. When the scales have moved, the rows so far are re-expressed exactly.

    Args:
        spec: The problem's shape.
        penalty: The weight of the squared norm.
        half_life: As for `Ridge`.
    """

    def __init__(self, spec: Spec, penalty: float = 1.0, half_life: float | None = None) -> None:
        super().__init__(spec, penalty, half_life=half_life)
        self.of_x, self.of_actions = _Basis(spec.size), _Basis(spec.action_features)

    def forward(self, context: Context) -> Tensor:
        return super().forward(self._scaled(context))

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        return self(context), self.width(context)

    def leverage(self, context: Context) -> Tensor:
        return super().leverage(self._scaled(context))

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        check_scalable(context)
        if not len(context):
            return
        stale = False
        if self.spec.size and context.x is not None:
            stale |= self.of_x.add(context.x.flatten(1))
        if context.action_features is not None:
            stale |= self.of_actions.add(pick(context.action_features, action))
        if stale:
            self.fit.change_basis(torch.kron(self.of_x.renew(), self.of_actions.renew()))
        super().update(self._scaled(context), action, reward)

    def offers(self, method: str) -> bool:
        return method != "regret_bound" and super().offers(method)

    def _scaled(self, context: Context) -> Context:
        x, features = context.x, context.action_features
        return Context(
            None if x is None else self.of_x(x.flatten(1)).reshape(x.shape),
            None if features is None else self.of_actions(features),
            round=context.round,
        )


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
        return (rows.double() - self.centre).mul_(self.gain)

    def add(self, rows: Tensor) -> bool:
        """Count these (B, d) rows, and say whether a column's mean or deviation has moved far."""
        self.latest.add(rows.double())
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
