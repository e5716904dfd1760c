"""Theorem 7: does a corruption of C cost regret in proportion to C, also when C is unknown?

python experiments/reduction/corruption.py
"""

from functools import partial

from common import panels, plot, regrets, save

from torchcb import LinUCB, Reduction
from torchcb.envs import Corrupted

ROUNDS, BUDGETS = 200_000, [0, 1_000, 2_000, 4_000]
reduction = partial(Reduction, radius=0.1)
METHODS = {
    "elimination, not robust": lambda c: partial(reduction, learner="elimination"),
    "elimination, told C": lambda c: partial(
        reduction, learner="elimination", learner_options={"corruption": c}
    ),
    "COBE, not told": lambda c: partial(reduction, learner="cobe"),
    "LinUCB": lambda c: LinUCB,
}

(axes,) = panels("Theorem 7: d = 2, T = 200,000")
for name, method in METHODS.items():
    totals = [regrets(method(c), partial(Corrupted, 2, 5, c), ROUNDS) for c in BUDGETS]
    plot(axes, name, BUDGETS, totals)
axes.set(xlabel="the adversary's budget C", ylabel="regret")
save("corruption")
