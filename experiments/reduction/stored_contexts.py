"""What does the cap on stored contexts cost? Skewed, d = 10, T = 100,000, three seeds.

python experiments/reduction/stored_contexts.py
"""

from functools import partial

from common import run

from torchcb import Reduction
from torchcb.envs import Skewed

print("| `max_contexts` | Regret | Seconds |\n|---|---|---|")
for cap in (16, 64, 256, 1024, 4096, 16384):
    curves = run(partial(Reduction, max_contexts=cap), partial(Skewed, 10), 100_000)
    regret, seconds = curves.regret[:, -1].mean(), curves.seconds[:, -1].mean()
    print(f"| {cap:,} | {regret:,.0f} | {seconds:.1f} |", flush=True)
