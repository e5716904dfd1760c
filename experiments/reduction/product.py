"""Theorem 3: on product contexts, does Algorithm 2's regret grow as sqrt(T), also at d = 100?

python experiments/reduction/product.py
"""

from functools import partial

import torch
from common import against_horizon, panels, save

from torchcb import Context, LinUCB, ProductReduction, Spec
from torchcb.envs import Environment, Product, Rounds

SMALL, HORIZONS = 6, [4_000, 16_000, 64_000, 256_000]


class Listed(Environment):
    """A product of pairs with all its 2^d actions listed, so that LinUCB can play it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.product = Product(SMALL, 2, seed=seed)
        self.spec = Spec(0, 2**SMALL, action_features=SMALL)
        self.picks = torch.cartesian_prod(*[torch.arange(2)] * SMALL)

    def draw(self, start: int, stop: int) -> Rounds:
        rounds = self.product.draw(start, stop)
        parts = rounds.context.choices, rounds.rewards, rounds.means
        actions, rewards, means = (part[:, torch.arange(SMALL), self.picks] for part in parts)
        return Rounds(Context(action_features=actions), rewards.sum(2), means.sum(2))


left, right = panels(f"Theorem 3: d = {SMALL}", "d = 100, where no agent can list the actions")
methods = {name: partial(ProductReduction, learner=name) for name in ("elimination", "thompson")}
against_horizon(left, methods, partial(Product, SMALL, 2), HORIZONS)
against_horizon(left, {"LinUCB on all 64 actions": LinUCB}, Listed, HORIZONS)
against_horizon(
    right, {"thompson": ProductReduction}, partial(Product, 100, 2), [*HORIZONS[1:], 1024000]
)
save("product")
