"""After the best action changes, how much regret does forgetting save?

python experiments/drift.py --figure docs/images/drift.png
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import torchcb
from torchcb.oracles import MLP, Ridge, default

ORACLES = {"Ridge": Ridge, "MLP": MLP, "default": default}
PERIOD, BATCH = 5000, 50


def regrets(name: str, half_life: float | None, seed: int) -> Tensor:
    """Each round's regret, over one period before the change and one after."""
    env = torchcb.envs.Drifting(period=PERIOD, seed=seed)
    agent = torchcb.SquareCB(ORACLES[name](env.spec, half_life=half_life), seed=seed)
    pieces = []
    for start in range(0, 2 * PERIOD, BATCH):
        rounds = env.draw(start, start + BATCH)
        decision = agent.act(rounds.context)
        outcome = env.play(rounds, decision.action)
        agent.learn(decision, outcome.reward)
        pieces.append(outcome.regret)
    return torch.cat(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--half-life", type=float, default=300)
    parser.add_argument("--figure", default="drift.png")
    args = parser.parse_args()
    torch.set_num_threads(1)
    figure, axes = plt.subplots(
        1, len(ORACLES), figsize=(9, 2.8), sharey=True, layout="constrained"
    )
    print("| SquareCB with | Before the change | forgetting | After it | forgetting | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, axis in zip(ORACLES, axes, strict=True):
        sums = []
        for half_life in (None, args.half_life):
            runs = torch.stack([regrets(name, half_life, seed) for seed in range(args.seeds)])
            curves = runs.cumsum(1)
            label = f"half-life {half_life:g}" if half_life else "no forgetting"
            axis.plot(curves.mean(0), label=label)
            axis.fill_between(range(2 * PERIOD), curves.amin(0), curves.amax(0), alpha=0.2)
            sums.append(runs.mean(0).view(2, PERIOD).sum(1))
        axis.axvline(PERIOD, color="grey", linestyle=":")
        axis.set(title=name, xlabel="round")
        cells = " | ".join(f"{total:,.0f}" for total in torch.stack(sums, 1).flatten())
        print(f"| {name} | {cells} | {sums[1][1] / sums[0][1]:.2f} |", flush=True)
    axes[0].set_ylabel("regret (mean and range of seeds)")
    axes[0].legend()
    figure.savefig(args.figure, dpi=90)


if __name__ == "__main__":
    main()
