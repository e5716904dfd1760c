"""Random streams derived from (seed, role), which leave torch's global generator alone.

Draws are made on the CPU and moved, so a saved stream continues on any device.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchcb.core.state import Float64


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


def uniform_draws(count: int, stream: torch.Generator, device: torch.device) -> Tensor:
    """(count,) float64 draws from [0, 1)."""
    return torch.rand(count, generator=stream, dtype=torch.float64, device="cpu").to(device)


class Draws(Float64):
    """A stream of draws from [0, 1), made a block at a time so that a round needs no generator.

    Batching does not change what is drawn.
    """

    BLOCK = 256
    block: Tensor
    used: int

    def __init__(self, seed: int, role: str) -> None:
        super().__init__()
        self.stream = generator(seed, role)
        self.register_buffer("block", uniform_draws(self.BLOCK, self.stream, torch.empty(0).device))
        self.register_number("used", 0)

    def take(self, count: int) -> Tensor:
        """The next (count,) draws."""
        draws, self.used = self.block[self.used : self.used + count], self.used + count
        if (beyond := self.used - self.BLOCK) > 0:
            blocks, self.used = divmod(beyond, self.BLOCK)
            more = uniform_draws((blocks + 1) * self.BLOCK, self.stream, self.block.device)
            draws, self.block = torch.cat([draws, more[:beyond]]), more[-self.BLOCK :].clone()
        return draws

    def discard(self) -> None:
        """Take the next draws from the stream as it is now."""
        self.used = self.BLOCK
