"""Finite sets of parameters, each an (N, d) float64 tensor on the CPU.

g(c theta) = g(theta) for c > 0, so only directions matter. A set that comes within `radius` of
theta* costs at most 2 * radius of regret a round.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.quasirandom import SobolEngine

from torchcb.core.checks import (
    as_tensor,
    check_count,
    check_finite,
    check_number,
    check_seed,
    check_shape,
)

MAX_ENTRIES = 2**25  # N * d: 256 MB of float64


def sphere_net(features: int, radius: float, *, max_entries: int = MAX_ENTRIES) -> Tensor:
    """Unit vectors such that every unit vector is within `radius` of one.

    Each face of the cube [-1, 1]^d is cut into m^(d-1) cells, m = ceil(sqrt(d - 1) / radius), and
    the centres are normalised, which brings no two points further apart. N = 2 d m^(d-1).
    """
    features = check_count("features", features)
    radius = check_number("radius", radius, above=True)
    _check_size(_log_sphere_size(features, radius), features, max_entries)
    face = _cell_centres(features - 1, radius)
    top = normalize(torch.cat([face.new_ones(len(face), 1), face], dim=1))
    return torch.cat([sign * top.roll(axis, 1) for axis in range(features) for sign in (1, -1)])


def quasi_random_directions(
    features: int, size: int, seed: int = 0, *, max_entries: int = MAX_ENTRIES
) -> Tensor:
    """`size` evenly spread unit vectors, with no promised radius.

    Scrambled Sobol points go through the normal quantile function and are normalised.
    """
    features = check_count("features", features)
    size = check_count("size", size)
    _check_size(math.log10(size), features, max_entries)
    if features > SobolEngine.MAXDIM:
        raise ValueError(f"features: expected at most {SobolEngine.MAXDIM}, got {features}")
    with torch.device("cpu"):
        engine = SobolEngine(features, scramble=True, seed=check_seed(seed))
        uniform = engine.draw(size + 1, dtype=torch.float64)[1:]  # the first is rounded to float32
    half_step = 2.0 ** -(SobolEngine.MAXBIT + 1)  # keeps the quantile finite and non-zero
    return normalize(torch.special.ndtri(uniform + half_step))


def sparse_net(
    features: int, sparsity: int, radius: float, *, max_entries: int = MAX_ENTRIES
) -> Tensor:
    """A `radius`-net of the unit vectors with at most s = `sparsity` non-zeros.

    It is `sphere_net(s, radius)` placed on each of the (d choose s) supports.
    """
    features = check_count("features", features)
    sparsity = check_count("sparsity", sparsity)
    radius = check_number("radius", radius, above=True)
    if sparsity > features:
        raise ValueError(f"sparsity: expected at most features = {features}, got {sparsity}")
    log_supports = (
        math.lgamma(features + 1) - math.lgamma(sparsity + 1) - math.lgamma(features - sparsity + 1)
    ) / math.log(10)
    _check_size(log_supports + _log_sphere_size(sparsity, radius), features, max_entries)
    values = sphere_net(sparsity, radius, max_entries=max_entries)
    supports = torch.tensor(list(itertools.combinations(range(features), sparsity)), device="cpu")
    net = values.new_zeros(len(supports), len(values), features)
    return net.scatter_(2, *torch.broadcast_tensors(supports[:, None], values)).flatten(0, 1)


def lipschitz_net(
    function: Callable[[Tensor], Tensor],
    latent_features: int,
    radius: float,
    lipschitz: float = 1.0,
    *,
    max_entries: int = MAX_ENTRIES,
) -> Tensor:
    """A `radius`-net of the image of the unit ball of R^s, s = `latent_features`.

    `function` maps float64 points (M, s) to parameters (M, d) and stretches distances by at most
    `lipschitz`. It is applied to a (radius / lipschitz)-net of the ball, and its values are not
    normalised, so each one lies in the image.
    """
    latent_features = check_count("latent_features", latent_features)
    radius = check_number("radius", radius, above=True)
    lipschitz = check_number("lipschitz", lipschitz, above=True)
    reach = max(radius / lipschitz, math.ulp(0))
    _check_size(_log_cells(latent_features, reach), latent_features, max_entries)
    grid = _cell_centres(latent_features, reach)
    grid = grid[grid.norm(dim=1) <= 1 + reach]
    ball = grid / grid.norm(dim=1, keepdim=True).clamp(min=1)
    _check_size(math.log10(len(ball)), _image(function, ball[:1]).shape[1], max_entries)
    return _image(function, ball)


@torch.no_grad()
def _image(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    image = as_tensor("function", function(points.clone()), "cpu").double()
    check_shape("function", image, (len(points), "d"))
    check_finite("function", image)
    return image


def _cells_per_side(features: int, radius: float) -> int:
    return max(1, math.ceil(min(math.sqrt(features) / radius, 1e300)))


def _cell_centres(features: int, radius: float) -> Tensor:
    """A grid that comes within `radius` of every point of [-1, 1]^features."""
    side = _cells_per_side(features, radius)
    strides = side ** torch.arange(features, device="cpu")
    cells = torch.arange(side**features, device="cpu")[:, None] // strides % side
    return (2 * cells.double() + 1 - side) / side


def _log_cells(features: int, radius: float) -> float:
    return features * math.log10(_cells_per_side(features, radius))


def _log_sphere_size(features: int, radius: float) -> float:
    return math.log10(2 * features) + _log_cells(features - 1, radius)


def _check_size(log_points: float, features: int, max_entries: int) -> None:
    """Sizes come as base-10 logarithms, since they can be too large even to write down."""
    max_entries = check_count("max_entries", max_entries)
    if log_points < 12 and round(10**log_points) * features <= max_entries:
        return
    points = f"{round(10**log_points):,}" if log_points < 12 else f"about 10^{log_points:.0f}"
    raise ValueError(
        f"max_entries: expected a net of at most {max_entries:,} numbers, got {points} points of "
        f"{features} features. Ask for a coarser net, or a smaller set of quasi_random_directions"
    )
