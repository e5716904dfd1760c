"""Theorem 1: with a known distribution, is the regret that of the linear bandit on g's image?

python experiments/reduction/known.py
"""

from functools import partial

import numpy as np
import torch
from common import panels, plot, regret_at, run, save, steps

from torchcb import KnownReduction, LinUCB
from torchcb.envs import FiniteContexts
from torchcb.reduction import expected_best_action

ROUNDS, SEEDS, DELTA = 100_000, range(3), 0.05
POINTS = np.geomspace(1000, ROUNDS, 7).astype(int)
make_env = partial(FiniteContexts, features=4)


def curves(learner: str, seed: int) -> np.ndarray:
    """The cumulative regret on the contexts, and that of the learner on its own arms."""
    env = make_env(seed=seed)
    method = partial(KnownReduction, support=env.support, weights=env.weights, learner=learner)
    g = partial(expected_best_action, action_sets=env.support, weights=env.weights)
    best, rows = g(env.theta[None]) @ env.theta, []
    for _, decision, outcome in steps(method, env, ROUNDS, seed):
        rows.append(torch.stack([outcome.regret, best - g(decision.extras["theta"]) @ env.theta]))
    return torch.cat(rows, 1).cumsum(1).numpy()[:, POINTS - 1]


left, right = panels("Theorem 1: the two regrets agree", "Their difference is within the bound")
for learner in ("elimination", "thompson"):
    contextual, linear = np.stack([curves(learner, seed) for seed in SEEDS], 2)
    plot(left, f"{learner}, on the contexts", POINTS, contextual, slope=True)
    plot(left, f"{learner}, on its own arms", POINTS, linear, slope=True, style="x:")
    plot(right, learner, POINTS, np.abs(contextual - linear), slope=True)
plot(left, "LinUCB", POINTS, regret_at(run(LinUCB, make_env, ROUNDS), POINTS), slope=True)
plot(right, "the bound", POINTS, np.sqrt(2 * POINTS * np.log(2 / DELTA)), slope=True, style="k--")
left.set(xlabel="round t", ylabel="regret so far")
right.set(xlabel="round t", ylabel="absolute difference")
save("known")
