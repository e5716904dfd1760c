"""One action's Gaussian process over texts."""

import math

import torch
from torch import Tensor

from torchcb.core import Float64
from torchcb.functional.gaussian_process import squared_norms, whitened
from torchcb.functional.similarity import cosine_kernel

SHARPNESS = 2.5


class TextProcess(Float64):
    """Regression on the latest rows, for any mean function that is linear in H hints."""

    texts: Tensor  # (n, e) unit vectors
    columns: Tensor  # (n, H + 3): the reward, the hints, the share of the span paid, and the round
    gram: Tensor  # (n, n)
    factor: Tensor  # (n, n), of the gram plus the noise
    solution: Tensor  # (n, H + 1), that matrix's inverse times the reward and the hints
    products: Tensor  # (H + 1, H + 1), the reward and the hints times the solution
    examples: Tensor  # (e,), the sum of the texts, each by the share that it paid

    def __init__(self) -> None:
        super().__init__()
        for name in ("texts", "columns", "gram", "factor", "solution", "products", "examples"):
            self.register_resizable(name, torch.zeros(0))

    def posterior(self, texts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """At (B, e) texts, the means and variances of the reward and hints times the weights."""
        cross = cosine_kernel(texts, self.texts, SHARPNESS).double()
        variances = 1 - squared_norms(whitened(self.factor, cross))
        return cross @ (self.solution @ weights), variances.clamp_min(0)

    def add(self, texts: Tensor, columns: Tensor, capacity: int) -> None:
        """Take rows, and drop the oldest beyond the capacity. Call `solve` next."""
        new = min(len(texts), capacity)
        old = min(len(self.texts), capacity - new)
        kept = slice(len(self.texts) - old, None)
        self.texts = torch.cat([self.texts[kept], texts[-new:]])
        self.columns = torch.cat([self.columns[kept], columns[-new:]])
        below = cosine_kernel(texts[-new:], self.texts, SHARPNESS)
        gram = below.new_empty(old + new, old + new)
        if old:
            gram[:old, :old] = self.gram[kept, kept]
        gram[old:], gram[:, old:] = below, below.T
        self.gram = gram

    def solve(self, noise: float, latest: float, half_life: float | None) -> Tensor:
        """Fit the rows, whose noise doubles with each half-life. Returns the log determinant."""
        targets, (paid, rounds) = self.columns[:, :-2], self.columns[:, -2:].T
        weight = ((rounds - latest) / (half_life or math.inf)).clamp_min(-60).exp2()
        self.factor = torch.linalg.cholesky(self.gram + (noise / weight).diag()).contiguous()
        self.solution = torch.cholesky_solve(targets, self.factor).contiguous()
        self.products = targets.T @ self.solution
        self.examples = (paid * weight).float() @ self.texts
        return 2 * self.factor.diagonal().log().sum()
