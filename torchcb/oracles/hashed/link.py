"""From a linear model's sum to a mean reward, for clicks and for amounts."""

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.functional.gaussian_weights import moderated_sigmoid

#: Log-odds beyond this are learned from as if they were this.
MAX_LOGIT = 12.0


class Link(Float64):
    """A sigmoid while the rewards take two values, and a line from the third on.

    A reward is `origin` + `unit` * target. The unit is 0 until two rewards differ.
    """

    logistic: int
    started: int
    origin: float
    unit: float
    recent: Tensor  # the means of the square error, the sum z, the prediction p, z^2 and z p

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"logistic": 1, "started": 0, "origin": 0.0, "unit": 0.0}.items():
            self.register_number(name, value)
        self.register_buffer("recent", torch.tensor([0.25, 0, 0.5, 0, 0], dtype=torch.float64))

    @property
    def noise(self) -> float:
        """The variance that those of the sums are relative to."""
        return 1.0 if self.logistic else max(self.recent[0].item(), 1e-12)

    def forward(self, sums: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' means, and their slopes in the sums."""
        return (
            moderated_sigmoid(sums, variances) if self.logistic else (sums, torch.ones_like(sums))
        )

    def linearised(self, sums: Tensor, variances: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """The predictions, and the residuals and noises of Gaussian rows that teach the same."""
        if not self.logistic:
            return sums, target - sums, torch.ones_like(sums)
        p, slope = self(sums.clamp(-MAX_LOGIT, MAX_LOGIT), variances)
        return p, (target - p) / slope, p * (1 - p) / slope**2 - variances

    def track(self, sums: Tensor, predicted: Tensor, target: Tensor, memory: float) -> None:
        latest = [(target - predicted) ** 2, sums, predicted, sums**2, sums * predicted]
        self.recent = self.recent.lerp(torch.stack(latest).mean(1), min(1, len(sums) / memory))

    def find_unit(self, reward: Tensor) -> None:
        if not self.started:
            self.origin, self.started = reward[0].item(), 1
        offsets = reward - self.origin
        self.unit = offsets[offsets.abs().argmax()].item()

    def is_outgrown(self, reward: Tensor) -> bool:
        """Whether it is a sigmoid, and these rewards have a third value."""
        offsets = reward - self.origin
        return bool(self.logistic and ((offsets != 0) & (offsets != self.unit)).any())

    def straighten(self) -> float:
        """Become the line that has lately fitted the sigmoid best. Returns its slope."""
        error, z, p, squares, products = self.recent.tolist()
        # Where the sums hardly vary, the slope is p (1 - p), which is the mean square error.
        slope = max((products - z * p + 0.01 * error) / (squares - z**2 + 0.01), 1e-3)
        self.origin, self.logistic = self.origin + self.unit * (p - slope * z), 0
        self.recent = self.recent.clamp_min(1e-3)
        return slope
