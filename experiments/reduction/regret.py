"""What regret do the defaults have? K = 10, T = 100,000, five seeds.

python experiments/reduction/regret.py [ENVIRONMENT]
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product

from common import regret_at, sweep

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

print("| Agent | d | Regret | Standard error | First tenth / last | Updates | Seconds |")
print("|---|---|---|---|---|---|---|")
results = sweep(METHODS, {f"{d}": partial(problem, d) for d in (5, 20)}, ROUNDS, SEEDS)
for features, name in product(results.problems, results.agents):
    curves = results[features, name]
    first, nine_tenths, totals = regret_at(curves, [0.1 * ROUNDS, 0.9 * ROUNDS, ROUNDS])
    print(
        f"| {name} | {features} | {totals.mean():,.0f} "
        f"| {totals.std(ddof=1) / len(SEEDS) ** 0.5:.0f} "
        f"| {first.sum() / (totals - nine_tenths).sum():.1f} "
        f"| {curves.updates[0, -1]:.0f} | {curves.seconds[:, -1].mean():.1f} |"
    )
