"""Input checks. Each raises ValueError naming the argument, what was expected and what came."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(
    name: str,
    value: Any,
    device: torch.device | str,
    copy: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`value` as a real tensor on `device`, detached from any graph."""
    if not isinstance(value, Tensor):
        try:
            # NumPy keeps Python's floats in float64, and its copy is writable and in order.
            array = np.array(value, order="C")
            mixed = array.dtype == object and array.ndim  # a data frame of floats and booleans
            value, copy = torch.from_numpy(array.astype(np.float64) if mixed else array), False
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name}: expected a tensor or an array of numbers, got {value!r:.60}"
            ) from error
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise ValueError(f"{name}: expected a dense tensor, got a {kind} one")
    if value.is_complex():
        raise ValueError(f"{name}: expected real numbers, got {value.dtype}")
    if value.requires_grad:
        value = value.detach()
    if value.device == device and dtype in (None, value.dtype):
        return value.clone() if copy else value
    return value.to(device, dtype, copy=copy)


def check_shape(name: str, value: Tensor, expected: Sequence[int | str]) -> None:
    """A letter in `expected` stands for any size."""
    if value.shape == expected:
        return
    if value.ndim != len(expected) or any(
        size != wanted and not isinstance(wanted, str)
        for size, wanted in zip(value.shape, expected, strict=True)
    ):
        wanted = ", ".join(map(str, expected)) + "," * (len(expected) == 1)
        raise ValueError(f"{name}: expected shape ({wanted}), got {tuple(value.shape)}")


def check_rows(name: str, value: Tensor, valid: Tensor, expected: str) -> None:
    """Name the first entry of `value` at which `valid` is false."""
    if not valid.all():
        place = tuple((~valid).nonzero()[0].tolist())
        got = value[place].tolist()
        raise ValueError(f"{name}: expected {expected}, got {got!r:.60} in row {place[0]}")


#: A name, a tensor, the least and the most that it may hold, and those limits in words.
Range = tuple[str, Tensor, float, float, str]


def check_ranges(*ranges: Range) -> None:
    """Check all the tensors with one read back to the host. Compiled code asserts them instead."""
    if torch.compiler.is_compiling():
        for name, value, low, high, expected in ranges:
            torch._assert_async(_within(value, low, high).all(), f"{name}: expected {expected}")
        return
    samples = [_telling(value) for _, value, *_ in ranges]
    found = (samples[0] if len(samples) == 1 else torch.cat(samples)).tolist() if ranges else []
    for sample, (name, value, low, high, expected) in zip(samples, ranges, strict=True):
        own, found = found[: sample.shape[0]], found[sample.shape[0] :]
        if own and not (low <= min(own) and max(own) <= high and not math.isnan(sum(own))):
            check_rows(name, value, _within(value, low, high), expected)


def _telling(value: Tensor) -> Tensor:
    """A short vector that has the tensor's least and greatest entries, or NaN if it has one."""
    return value.flatten() if value.numel() <= 64 else torch.stack(value.aminmax())


def check_range(name: str, value: Tensor, low: float, high: float, expected: str) -> None:
    check_ranges((name, value, low, high, expected))


def _within(value: Tensor, low: float, high: float) -> Tensor:
    return (low <= value.double()) & (value.double() <= high)


def check_finite(name: str, value: Tensor) -> None:
    # One sum clears good input several times faster than a test of each entry.
    if value.is_floating_point() and not math.isfinite(value.sum().item()):
        check_rows(name, value, value.isfinite(), "finite numbers")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name}: expected a whole number of at least {minimum}, got {value!r}")
    return int(value)


def check_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        bounds = ""
        if low > -math.inf:
            bounds = f" above {low:g}" if above else f" of at least {low:g}"
        if high < math.inf:
            bounds += f" {'and' if bounds else 'of'} at most {high:g}"
        raise ValueError(f"{name}: expected a finite number{bounds}, got {value!r}")
    return number


def check_ends(name: str, value: Any) -> tuple[float, float]:
    """(low, high), both finite and in that order."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name}: expected (low, high), got {value!r}")
    low = check_number(f"{name}'s low end", value[0], -math.inf)
    return low, check_number(f"{name}'s high end", value[1], low, above=True)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")


def check_seed(seed: Any) -> int:
    if check_count("seed", seed, minimum=0) >= 2**63:
        raise ValueError(f"seed: expected a number below 2**63, got {seed}")
    return int(seed)
