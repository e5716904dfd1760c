"""Theorems 5 and 6: does a misspecification of epsilon cost about epsilon a round?

python experiments/reduction/misspecification.py
"""

from functools import partial

import numpy as np
from common import panels, plot, regrets, save

from torchcb import BatchedReduction, LinUCB, Reduction
from torchcb.envs import Misspecified

ROUNDS, EPSILONS = 100_000, [0, 0.03, 0.06, 0.12]


def eliminating(reduction, told, **settings):
    options = {"misspecification": told}
    return partial(
        reduction, learner="elimination", learner_options=options, net_size=256, **settings
    )


METHODS = {
    "Algorithm 1, told epsilon (Theorem 5)": lambda e: eliminating(Reduction, e, restart=True),
    "Algorithm 1, not told (Theorem 6)": lambda e: eliminating(Reduction, 0, restart=True),
    "Algorithm 3, told epsilon": lambda e: eliminating(BatchedReduction, e),
    "LinUCB": lambda e: LinUCB,
}

(axes,) = panels("Theorems 5 and 6: d = 3, T = 100,000")
for name, method in METHODS.items():
    totals = [regrets(method(e), partial(Misspecified, 3, 10, e), ROUNDS) for e in EPSILONS]
    plot(axes, name, EPSILONS, np.divide(totals, ROUNDS))
plot(axes, "epsilon sqrt(d)", EPSILONS, np.multiply(EPSILONS, 3**0.5), style="k--")
axes.set(xlabel="epsilon", ylabel="regret a round")
save("misspecification")
