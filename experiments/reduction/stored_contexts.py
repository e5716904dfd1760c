"""What does the cap on stored contexts cost? Skewed, d = 10, T = 100,000, three seeds.

python experiments/reduction/stored_contexts.py
"""

import time
from functools import partial

import numpy as np
from common import SEEDS, regrets

from torchcb import Reduction
from torchcb.envs import Skewed

print("| `max_contexts` | Regret | Seconds |\n|---|---|---|")
for cap in (16, 64, 256, 1024, 4096, 16384):
    start = time.perf_counter()
    totals = regrets(partial(Reduction, max_contexts=cap), partial(Skewed, 10), 100_000)
    seconds = (time.perf_counter() - start) / len(SEEDS)
    print(f"| {cap:,} | {np.mean(totals):,.0f} | {seconds:.1f} |", flush=True)
