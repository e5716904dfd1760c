"""Theorem 4: do O(log log T) batches keep the regret near sqrt(T)?

python experiments/reduction/batches.py
"""

from functools import partial

from common import SEEDS, panels, plot, run, save

from torchcb import BatchedReduction, LinUCB
from torchcb.envs import Sphere

HORIZONS = [2_000, 16_000, 128_000, 1_024_000]
METHODS = {
    "theory=True, radius=0.05": partial(BatchedReduction, theory=True, radius=0.05),
    "the same with pairwise widths": partial(BatchedReduction, learner="elimination", radius=0.05),
    "BatchedReduction's defaults": BatchedReduction,
    "LinUCB, in 2% batches": LinUCB,
}

left, right = panels("Theorem 4: regret, at d = 2", "Policy switches")
for name, method in METHODS.items():
    runs = [run(method, Sphere(2, 3, seed=seed), t, seed) for t in HORIZONS for seed in SEEDS]
    plot(left, name, HORIZONS, [regret.sum() for regret, _ in runs], slope=True)
    plot(right, name, HORIZONS, [agent.updates for _, agent in runs])
left.set(xlabel="horizon T", ylabel="regret")
right.set(xlabel="horizon T", ylabel="switches", xscale="log", yscale="log")
save("batches")
