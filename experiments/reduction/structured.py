"""Corollary 3: if theta is the image of s numbers, does a net of that image pay?

python experiments/reduction/structured.py
"""

from functools import partial

from common import panels, plot, regrets, save

from torchcb import LinUCB, Reduction
from torchcb.envs import Structured
from torchcb.reduction import lipschitz_net

ROUNDS, FEATURES, LATENTS = 50_000, 12, [1, 2, 3]
algorithm_1 = partial(Reduction, learner="elimination", restart=True)


def on_image(latent):
    def method(spec, seed):
        embed = Structured(FEATURES, latent_features=latent, seed=seed).embed
        return algorithm_1(spec, net=lipschitz_net(embed, latent, radius=0.2), seed=seed)

    return method


METHODS = {
    "Algorithm 1, a net of the image": on_image,
    "Algorithm 1, 1,024 directions": lambda s: algorithm_1,
    "LinUCB": lambda s: LinUCB,
}

(axes,) = panels(f"Corollary 3: d = {FEATURES}, T = {ROUNDS:,}")
for name, method in METHODS.items():
    totals = [regrets(method(s), partial(Structured, FEATURES, 5, s), ROUNDS) for s in LATENTS]
    plot(axes, name, LATENTS, totals, slope=True)
axes.set(xlabel="latent size s", ylabel="regret")
axes.set_xticks(LATENTS, map(str, LATENTS))
save("structured")
