"""Do regret and error follow the rates of Krishnamurthy's lecture on contextual bandits?

python experiments/rates.py
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import torchcb
from torchcb import Context, Spec
from torchcb.envs import Linear, Rounds, Simulation
from torchcb.oracles import Ridge
from torchcb.training import SweepResults, mean_interval

DELTA = 0.05
SEEDS = 5
VAW = partial(Ridge, vaw=True)


class Coins(Simulation):
    """x holds signs, and action a pays 1 with probability 0.5 + 0.4 (-1)^a mean(x).

    The mean is linear and rewards are in [0, 1], as Theorem 1 assumes.
    """

    def __init__(self, features: int, actions: int, seed: int = 0) -> None:
        super().__init__(Spec(features, actions, reward_range=(0, 1)), seed)

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        x = 2.0 * torch.randint(2, (count, self.spec.size), generator=stream) - 1
        means = 0.5 + 0.4 * x.mean(1, keepdim=True) * (-1) ** torch.arange(self.spec.actions)
        return Rounds(Context(x), torch.bernoulli(means, generator=stream), means)


def exploration(axes: Axes, sweep: Any) -> None:
    horizons = [4_000, 16_000, 64_000, 256_000, 1_024_000]
    agents = (torchcb.SquareCB, torchcb.EpsilonGreedy, torchcb.ExploreFirst)
    makers = {agent.__name__: partial(agent, oracle=Ridge) for agent in agents}
    makers["SquareCB, gamma_scale=1"] = partial(makers["SquareCB"], gamma_scale=1)
    results = to_each_horizon(sweep, makers, partial(Linear, features=4, actions=5), horizons)
    for name, regret in zip(results.agents, results.final().swapaxes(0, 1), strict=True):
        plot(axes, name, horizons, regret, slope=True)
    axes.set(title=r"Regret: $T^{1/2}$ against $T^{2/3}$", xlabel="horizon T", ylabel="regret")


def theorem_1(axes: Axes, sweep: Any) -> None:
    horizons, env = [2_000, 8_000, 32_000], partial(Coins, features=1, actions=2)
    agents = {
        "Uniform": torchcb.Uniform,
        "SquareCB": partial(torchcb.SquareCB, oracle=VAW, gamma="theorem", delta=DELTA),
    }
    regret = to_each_horizon(sweep, agents, env, horizons, batch_size={"SquareCB": 1}).final()
    oracle, actions = VAW(env().spec), env().spec.actions
    bounds = [
        4 * math.sqrt(actions * t * oracle.regret_bound(t))
        + 8 * math.sqrt(actions * t * math.log(2 / DELTA))
        for t in horizons
    ]
    plot(axes, "SquareCB", horizons, regret[:, 1], slope=True)
    plot(axes, "Uniform", horizons, regret[:, 0], slope=True)
    plot_bound(axes, horizons, bounds)
    axes.set(title="Theorem 1", xlabel="horizon T", ylabel="regret")


def ridge_regret(axes: Axes, sweep: Any) -> None:
    """With a single action, the agent only passes each row on to its oracle."""
    env, agent = partial(Coins, features=4, actions=1), partial(torchcb.Greedy, oracle=VAW)
    curves = sweep({"ridge": agent}, {"coins": env}, rounds=10_000, batch_size=1)["coins", "ridge"]
    points = np.searchsorted(curves.rounds, np.geomspace(30, 10_000, 8).round())
    rounds = curves.rounds[points]
    best = [[least_loss(env(seed=seed).draw(0, t)) for seed in range(SEEDS)] for t in rounds]
    regret = (curves.oracle_loss[:, points] * rounds).T - best
    rise = np.polyfit(np.log(rounds), regret.mean(1), 1)[0]
    plot(axes, f"Ridge (rises as {rise:.2f} log T)", rounds, regret)
    plot_bound(axes, rounds, [VAW(env().spec).regret_bound(t) for t in rounds])
    axes.set(title="The oracle: log T", xlabel="rounds T", ylabel="square-loss regret")
    axes.set(yscale="linear", ylim=(0, None))


def least_loss(rounds: Rounds) -> float:
    """The total square loss of the best linear model in hindsight."""
    x = np.c_[rounds.context.x.double(), np.ones(len(rounds))]
    return np.linalg.lstsq(x, rounds.rewards.double().numpy())[1].item()


def proposition_3(axes: Axes, sweep: Any) -> None:
    """Offline least squares over the 2,001 functions 0.5 + w x, of which w = 0.4 is true."""
    slopes, sizes, errors = torch.linspace(-0.5, 0.5, 2001).double(), [30, 300, 3_000, 30_000], []
    for seed in range(400):
        rows = Coins(1, 1, seed).draw(0, sizes[-1])
        sums = (rows.context.x * (rows.rewards - 0.5)).double().cumsum(0)
        # As x^2 = 1, the loss is a constant + n w^2 - 2 w sum x (r - 0.5).
        fits = [slopes[(n * slopes**2 - 2 * slopes * sums[n - 1]).argmin()] for n in sizes]
        errors.append([(fit.item() - 0.4) ** 2 for fit in fits])
    plot(axes, "mean", sizes, np.transpose(errors), slope=True)
    plot(axes, "95th percentile", sizes, np.quantile(errors, 1 - DELTA, 0)[:, None], slope=True)
    plot_bound(axes, sizes, [12 * math.log(2 * len(slopes) / DELTA) / n for n in sizes])
    axes.set(title="Proposition 3: 1/n", xlabel="rows n", ylabel="mean square error")


def to_each_horizon(
    sweep: Any, agents: dict[str, Any], env: Any, horizons: list[int], **options: Any
) -> SweepResults:
    """Whole runs of each length, since some agents plan for their horizon."""
    rounds = {f"T = {horizon:,}": horizon for horizon in horizons}
    return sweep(agents, dict.fromkeys(rounds, env), rounds=rounds, **options)


def plot(axes: Axes, name: str, x: Any, y: np.ndarray, slope: bool = False) -> None:
    """Draw and print the mean of y (points, seeds), with its 95% interval."""
    band = mean_interval(y, axis=1)
    if slope:
        name += f" (slope {np.polyfit(np.log(x), np.log(band.mean), 1)[0]:.2f})"
    (line,) = axes.loglog(x, band.mean, ".-", label=name)
    axes.fill_between(x, band.low, band.high, color=line.get_color(), alpha=0.2, linewidth=0)
    print(f"  {name}: {', '.join(f'{value:.5g}' for value in band.mean)}; most {y[-1].max():.5g}")


def plot_bound(axes: Axes, x: Any, bounds: list[float]) -> None:
    axes.plot(x, bounds, "k--", linewidth=1, label="bound")
    print(f"  bound: {', '.join(f'{value:.5g}' for value in bounds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/rates"))
    options = parser.parse_args()
    figure = Figure((8, 7.5), layout="constrained")
    panels = (exploration, theorem_1, ridge_regret, proposition_3)
    for axes, panel in zip(figure.subplots(2, 2).flat, panels, strict=True):
        print(panel.__name__)
        out = options.out / panel.__name__
        panel(axes, partial(torchcb.sweep, seeds=SEEDS, out=out, workers=options.workers))
        axes.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.22))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.out / "rates.png", dpi=90)
    print(f"The figure is {options.out / 'rates.png'}")


if __name__ == "__main__":
    main()
