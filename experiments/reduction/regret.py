"""What regret do the defaults have? K = 10, T = 100,000, five seeds.

python experiments/reduction/regret.py [ENVIRONMENT]
"""

import sys
from dataclasses import replace

import numpy as np
from common import each_round

from torchcb import BatchedReduction, LinTS, LinUCB, Reduction, envs

ROUNDS, SEEDS = 100_000, range(5)
METHODS = {
    "Reduction": Reduction,
    "Reduction, no horizon": lambda spec, seed: Reduction(replace(spec, horizon=None), seed=seed),
    "BatchedReduction": BatchedReduction,
    "LinTS": LinTS,
    "LinUCB": LinUCB,
}
problem = getattr(envs, sys.argv[1] if sys.argv[1:] else "Sphere")

print("| Agent | d | Regret | Standard error | First tenth / last | Updates |")
print("|---|---|---|---|---|---|")
for features in (5, 20):
    for name, method in METHODS.items():
        runs = [each_round(method, problem(features, seed=seed), ROUNDS, seed) for seed in SEEDS]
        tenths = np.stack([regret for regret, _ in runs]).reshape(len(SEEDS), 10, -1).sum(2)
        totals = tenths.sum(1)
        print(
            f"| {name} | {features} | {totals.mean():,.0f} "
            f"| {totals.std(ddof=1) / len(SEEDS) ** 0.5:.0f} "
            f"| {tenths[:, 0].sum() / tenths[:, -1].sum():.1f} "
            f"| {runs[0][1].updates} |",
            flush=True,
        )
