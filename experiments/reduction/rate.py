"""Corollaries 1 and 2: does Algorithm 1's regret grow as d sqrt(T)?

python experiments/reduction/rate.py
"""

from functools import partial

from common import against_horizon, panels, plot, regrets, save

from torchcb import LinUCB, Reduction
from torchcb.envs import Sphere

HORIZONS, DIMENSIONS = [2**16, 2**18, 2**20, 2**22], [4, 8, 16]
METHODS = {
    "theory=True, radius=0.05": partial(Reduction, theory=True, radius=0.05),
    "the same with pairwise widths": partial(
        Reduction, learner="elimination", radius=0.05, restart=True
    ),
    "LinUCB": LinUCB,
}

left, right = panels("Corollaries 1 and 2: against T, at d = 2", "Against d, at T = 50,000")
against_horizon(left, METHODS, partial(Sphere, 2, 2), HORIZONS)
for name, method in {"Reduction's defaults": Reduction, "LinUCB": LinUCB}.items():
    totals = [regrets(method, partial(Sphere, features), 50_000) for features in DIMENSIONS]
    plot(right, name, DIMENSIONS, totals, slope=True)
right.set(xlabel="d", ylabel="regret")
right.set_xticks(DIMENSIONS, map(str, DIMENSIONS))
save("rate")
