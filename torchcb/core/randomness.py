"""Random streams derived from (seed, role), which leave torch's global generator alone.

Draws are made on the CPU and moved, so a saved stream continues on any device.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def derive_seed(seed: int, *role: str | int) -> int:
    digest = hashlib.blake2b(repr((seed, *role)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def generator(seed: int, *role: str | int) -> torch.Generator:
    """A CPU generator of its own for each seed and role."""
    return torch.Generator("cpu").manual_seed(derive_seed(seed, *role))


@contextmanager
def seeded(seed: int, *role: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Run code that draws from the global generator, as dropout does, in a seeded fork of it."""
    streams = [torch.default_generator]
    if device is not None and device.type == "cuda":
        streams.append(torch.cuda.default_generators[device.index])
    states = [stream.get_state() for stream in streams]
    for stream in streams:
        stream.manual_seed(derive_seed(seed, *role))
    try:
        yield
    finally:
        for stream, state in zip(streams, states, strict=True):
            stream.set_state(state)


def sample(probs: Tensor, stream: torch.Generator) -> Tensor:
    """One index from each distribution, by inverting its cumulative sum: (..., K) -> (...).

    Each row takes exactly one draw, so batching does not change what is drawn.
    An index with probability 0 is never returned.
    """
    shape = (*probs.shape[:-1], 1)
    uniform = torch.rand(shape, generator=stream, dtype=torch.float64, device="cpu")
    # CUDA's parallel scan rounds unevenly, so its sums can step up across a zero.
    cumulative = probs.cpu().cumsum(-1, dtype=torch.float64)
    point = uniform.mul_(cumulative[..., -1:])
    return torch.searchsorted(cumulative, point, right=True).squeeze(-1).to(probs.device)
