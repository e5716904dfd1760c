"""What is each term and constant of the exploration bonus worth?

python experiments/bonus_ablation.py TABLE...

SquareCB over the default oracle plays tables, which have a column named "label", and simulations,
each time without one part of its bonus. Run it again to play what is missing.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from default_robustness import LateAction

import torchcb
from torchcb import Spec, envs, oracles

FULL = "the whole bonus"
#: The value at which each constant has no effect.
WITHOUT = {
    "noise": 0.0,
    "reach": 0.0,
    "untried": 0.0,
    "unbounded": 0.0,
    "surprise": 0.0,
    "margin": 0.0,
    "most_headroom": 1e9,
    "width_weight": 0.0,
    "optimism": 0.0,
}
SIMULATIONS = {cls.__name__: cls for cls in (envs.Linear, envs.Wheel, envs.Trap, LateAction)}


def without(spec: Spec, seed: int, name: str | None = None) -> torchcb.Agent:
    agent = torchcb.SquareCB(oracles.default(spec, seed=seed), seed=seed)
    for part in (agent, agent.bonus, agent.oracle):
        if name and hasattr(part, name):
            setattr(part, name, WITHOUT[name])
    return agent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/bonus"))
    args = parser.parse_args()
    tables = {path.name.split(".")[0]: envs.Table.from_file(path) for path in args.tables}
    agents = {FULL: without} | {name: partial(without, name=name) for name in WITHOUT}
    options = {"rounds": 10_000, "workers": args.workers, "device": "cpu"}
    results = torchcb.sweep(agents, tables | SIMULATIONS, args.seeds, args.out, **options)
    regrets = results.final("regret").mean(2)
    regrets = np.vstack([np.exp(np.log(regrets[: len(tables)]).mean(0)), regrets[len(tables) :]]).T
    print(f"| Without | Tables | {' | '.join(SIMULATIONS)} |\n|---{'|---:' * regrets.shape[1]}|")
    print(f"| nothing | {' | '.join(f'{regret:,.0f}' for regret in regrets[0])} |")
    for name, ratios in zip(WITHOUT, regrets[1:] / regrets[0], strict=True):
        print(f"| `{name}` | {' | '.join(f'{ratio - 1:+,.0%}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
