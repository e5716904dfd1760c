"""Theorem 4: do O(log log T) batches keep the regret near sqrt(T)?

python experiments/reduction/batches.py
"""

from functools import partial

from common import panels, plot, save, to_each_horizon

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
results = to_each_horizon(METHODS, partial(Sphere, 2, 3), HORIZONS)
for index, name in enumerate(METHODS):
    plot(left, name, HORIZONS, results.final("regret")[:, index], slope=True)
    plot(right, name, HORIZONS, results.final("updates")[:, index])
left.set(xlabel="horizon T", ylabel="regret")
right.set(xlabel="horizon T", ylabel="switches", xscale="log", yscale="log")
save("batches")
