"""Theorem 2: is estimating g no worse than a misspecification that falls as 1 / sqrt(n)?

python experiments/reduction/unknown.py
"""

from functools import partial

import numpy as np
from common import SEEDS, against_horizon, panels, plot, save, steps

from torchcb import KnownReduction, LinUCB, Reduction
from torchcb.envs import FiniteContexts
from torchcb.reduction import expected_best_action, quasi_random_directions

HORIZONS, EPOCHS = [4_000, 16_000, 64_000, 256_000], 2 ** np.arange(6, 17)
NET = quasi_random_directions(3, 256)
make_env = partial(FiniteContexts, features=3, actions=5, contexts=500)
algorithm_1 = partial(Reduction, learner="elimination", net=NET, restart=True)


def errors(seed: int) -> np.ndarray:
    """At the start of each epoch: the largest error in an arm's mean, and the bound on it."""
    env, found = make_env(seed=seed), []
    exact = expected_best_action(NET, env.support, weights=env.weights)
    for agent, _, _ in steps(algorithm_1, env, EPOCHS[-1], seed):
        if agent.rounds in EPOCHS:
            arms = agent.arms()
            found.append([((arms.vectors - exact).float() @ env.theta).abs().max(), arms.error])
    return np.array(found)


def known(spec, seed):
    env = make_env(seed=seed)
    return KnownReduction(spec, env.support, env.weights, learner="elimination", net=NET, seed=seed)


left, right = panels("Theorem 2: the error in g", "Not knowing the distribution keeps the rate")
measured, bound = np.stack([errors(seed) for seed in SEEDS], 2).swapaxes(0, 1)
plot(left, "largest error over the net", EPOCHS, measured, slope=True)
plot(left, "the misspecification told to the learner", EPOCHS, bound, slope=True, style="k--")
left.set(xlabel="contexts seen", ylabel="error in a mean reward")
against_horizon(
    right, {"Algorithm 1": algorithm_1, "known": known, "LinUCB": LinUCB}, make_env, HORIZONS
)
save("unknown")
