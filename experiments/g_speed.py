"""How fast is g(theta), against einsum + argmax + gather and against a plain matrix product?

python experiments/g_speed.py --device cpu
python experiments/g_speed.py --device cpu --memory
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from torchcb.reduction import expected_best_action

SHAPES = [  # N, n, K, d
    (2048, 2048, 20, 16),
    (2048, 2048, 10, 5),
    (1024, 1024, 100, 64),
    (1, 2048, 20, 16),
    (1, 65536, 20, 16),
    (2048, 1, 20, 16),
    (65536, 1, 20, 16),
    (2048, 2048, 2, 16),
    (64, 64, 10_000, 16),
    (1, 64, 10_000, 16),
    (32, 32, 10, 5),
]
GPU_SHAPES = [(8192, 8192, 20, 16), (8192, 8192, 10, 5), (4096, 4096, 100, 64)]


def baseline(thetas: Tensor, sets: Tensor) -> Tensor:
    best = torch.einsum("id,tkd->itk", thetas, sets).argmax(2)
    return sets[torch.arange(len(sets), device=sets.device), best].mean(1)


def problem(shape: tuple[int, int, int, int], device: str) -> tuple[Tensor, Tensor]:
    return torch.randn(shape[0], shape[3], device=device), torch.randn(shape[1:], device=device)


def seconds(function: Callable[..., Tensor], *inputs: Tensor) -> float:
    """The median wall-clock time of a call, after a warm-up, over five calls or 0.3 s."""
    function(*inputs).sum().item()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.3:
        start = time.perf_counter()
        if function(*inputs).is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_speed(device: str) -> None:
    side = 8192 if device == "cuda" else 2048
    peak = 2 * side**3 / seconds(torch.mm, *torch.randn(2, side, side, device=device))
    print(f"float32 torch.mm: {peak / 1e9:,.0f} GFLOP/s\n")
    print("| N, n, K, d | baseline, ms | g, ms | speed-up | g's rate / torch.mm's |")
    print("|---|---|---|---|---|")
    for shape in SHAPES + GPU_SHAPES * (device == "cuda"):
        inputs = problem(shape, device)
        ours, theirs = seconds(expected_best_action, *inputs), seconds(baseline, *inputs)
        rate = 2 * shape[0] * inputs[1].numel() / ours
        times = f"{theirs * 1e3:.3g} | {ours * 1e3:.3g} | {theirs / ours:.1f}x"
        print(f"| {str(shape)[1:-1]} | {times} | {rate / peak:.0%} |", flush=True)


def print_memory(device: str) -> None:
    def peak() -> int:
        if device == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB

    shape = (65536, 65536, 10, 5)
    inputs = problem(shape, device)
    before = peak()
    expected_best_action(*inputs)
    print(f"N, n, K, d = {shape}: {(peak() - before) / 1e6:.0f} MB beyond the inputs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA device, and torch sees none")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU, one thread"
    print(f"{name}, torch {torch.__version__}")
    (print_memory if args.memory else print_speed)(args.device)


if __name__ == "__main__":
    main()
