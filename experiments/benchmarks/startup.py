"""What a new process waits for."""

import statistics
import subprocess
import sys
import time

from benchmarks.markdown import figure, print_row, start_table
from benchmarks.options import Options

FIRST_DECISION = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import torchcb
agent = torchcb.SquareCB(torchcb.oracles.{oracle}(torchcb.Spec(32, 10)))
agent.act(torch.randn(1, 32))
print(middle - start, time.perf_counter() - middle)
"""


def python(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=120)


def measure() -> dict[str, float]:
    start = time.perf_counter()
    python("-m", "torchcb", "--help")
    seconds = {"`torchcb --help`, the whole process": time.perf_counter() - start}
    for oracle in ("Ridge", "default"):
        torch, added = map(float, python("-c", FIRST_DECISION.format(oracle=oracle)).split())
        seconds["`import torch`"] = torch
        seconds[f"then `import torchcb` and a first decision, `oracles.{oracle}`"] = added
    return seconds


def startup(options: Options) -> None:
    """torchcb --help, and what a first decision adds to importing torch."""
    runs = [measure() for _ in range(options.count(3))]
    start_table(f"Starting up: the median of {len(runs)} new processes.", "Step", "Seconds")
    for step in runs[0]:
        print_row(step, figure(statistics.median(run[step] for run in runs)))
