"""The default learning rate, which is far lower for a module that has already been trained."""

import torch
from torch import Tensor, nn

from torchcb.core import generator

#: The rate of a new module with up to `SMALL` weights. Beyond that, it falls as their root.
RATE, SMALL = 3e-3, 2**19
#: What that is divided by for a trained module.
CAUTION = 30
#: A matrix with a `spike` above this has been trained. Of random ones, only the tiniest come near.
TRAINED = 1.15
#: Matrices with a side shorter than this are too small to tell by.
LEAST_SIDE = 8


def default_rate(module: nn.Module, pretrained: bool) -> float:
    size = sum(weights.numel() for weights in _matrices(module))
    return RATE * (SMALL / max(size, SMALL)) ** 0.5 / (CAUTION if pretrained else 1)


@torch.no_grad()
def looks_trained(module: nn.Module) -> bool:
    """Whether the weights that are to train are, for the most part, unlike any random start."""
    matrices = [m.flatten(1) for m in _matrices(module)]
    if not (matrices := [m for m in matrices if min(m.shape) >= LEAST_SIDE]):
        return False
    matrices = matrices[:: -(-len(matrices) // 16)]
    trained = sum(m.numel() for m in matrices if spike(m) > TRAINED or _blurred(m))
    return 2 * trained > sum(matrix.numel() for matrix in matrices)


def spike(matrix: Tensor) -> float:
    """The largest singular value, over the sd (sqrt(m) + sqrt(n)) of independent entries.

    That is the edge of the Marchenko-Pastur law. Training pushes a few values beyond it.
    """
    matrix = matrix.float() - matrix.float().mean()
    edge = matrix.std() * sum(side**0.5 for side in matrix.shape)
    vector = torch.randn(matrix.shape[1], generator=generator(0, "spike"), device="cpu").to(matrix)
    for _ in range(20):  # power iteration
        vector = nn.functional.normalize(matrix @ vector @ matrix, dim=0)
    return ((matrix @ vector).norm() / edge).nan_to_num(0, 0).item()


def _blurred(matrix: Tensor) -> bool:
    """Whether it lies between a uniform and a normal draw, as torch's does once it has trained.

    A normal cut off at 2 deviations does too, but has a kurtosis of 2.37 and a peak of 2.27.
    """
    z = (matrix.float() - matrix.float().mean()) / matrix.float().std()
    peak, kurtosis, error = z.abs().max().item(), z.pow(4).mean().item(), z.numel() ** -0.5
    truncated = peak < 2.27 + 6 * error and abs(kurtosis - 2.37) < 8 * error
    return peak > 3**0.5 + 0.05 + 4 * error and kurtosis < 2.95 - 12 * error and not truncated


def _matrices(module: nn.Module) -> list[Tensor]:
    """The weights that train, apart from vectors and embeddings."""
    return [
        weights
        for layer in module.modules()
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for weights in layer.parameters(recurse=False)
        if weights.requires_grad and weights.is_floating_point()
        if not nn.parameter.is_lazy(weights) and weights.ndim > 1
    ]
