"""Theorem 8: with a sparse net, does the regret grow with the sparsity s?

python experiments/reduction/sparse.py
"""

from functools import partial

from common import panels, plot, regrets, save

from torchcb import BatchedReduction, LinUCB, Reduction
from torchcb.envs import Sparse

ROUNDS, FEATURES, SPARSITIES = 50_000, 8, [1, 2, 3]
METHODS = {
    "Algorithm 1, sparse net": lambda s: partial(
        Reduction, learner="elimination", sparsity=s, radius=0.5, restart=True
    ),
    "Algorithm 3, sparse net": lambda s: partial(
        BatchedReduction, learner="elimination", sparsity=s, radius=0.5
    ),
    "Algorithm 3, 1,024 directions": lambda s: partial(BatchedReduction, learner="elimination"),
    "LinUCB": lambda s: LinUCB,
}

(axes,) = panels(f"Theorem 8: d = {FEATURES}, T = {ROUNDS:,}")
for name, method in METHODS.items():
    totals = [regrets(method(s), partial(Sparse, FEATURES, 5, s), ROUNDS) for s in SPARSITIES]
    plot(axes, name, SPARSITIES, totals, slope=True)
axes.set(xlabel="sparsity s", ylabel="regret")
axes.set_xticks(SPARSITIES, map(str, SPARSITIES))
save("sparse")
