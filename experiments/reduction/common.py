"""Running and plotting, for the experiments in this folder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

import torchcb
from torchcb import Agent, Decision
from torchcb.envs import Environment, Outcome
from torchcb.training import Curves, RoundStream, SweepResults

torch.set_num_threads(1)

IMAGES = Path(__file__).parents[2] / "docs" / "images"
SEEDS = range(3)
#: Builds an agent from a spec and `seed=`.
Method = Callable[..., Agent]


def steps(
    method: Method, env: Environment, rounds: int, seed: int
) -> Iterator[tuple[Agent, Decision, Outcome]]:
    """Play the batches that a sweep would, for experiments that look inside a run."""
    agent = method(replace(env.spec, horizon=rounds), seed=seed)
    for batch in RoundStream(env, rounds, boundary=agent.next_boundary):
        decision = agent.act(batch.context)
        outcome = env.play(batch, decision.action)
        agent.learn(decision, outcome.reward)
        yield agent, decision, outcome


def each_round(
    method: Method, env: Environment, rounds: int, seed: int
) -> tuple[np.ndarray, Agent]:
    """Each round's regret, where a sweep keeps each batch's, and the agent at the end."""
    played = [(outcome.regret, agent) for agent, _, outcome in steps(method, env, rounds, seed)]
    return torch.cat([regret for regret, _ in played]).numpy(), played[-1][1]


def sweep(
    methods: Mapping[str, Method],
    problems: Mapping[str, Callable[..., Environment]],
    rounds: int | Mapping[str, int],
) -> SweepResults:
    """Nothing is kept for next time, so the results are always those of the present code."""
    with TemporaryDirectory() as out:
        return torchcb.sweep(
            methods, problems, SEEDS, out, rounds=rounds, device="cpu", progress=False
        )


def run(method: Method, make_env: Callable[..., Environment], rounds: int) -> Curves:
    return sweep({"method": method}, {"env": make_env}, rounds)["env", "method"]


def regrets(method: Method, make_env: Callable[..., Environment], rounds: int) -> np.ndarray:
    """The total regret for each seed."""
    return run(method, make_env, rounds).regret[:, -1]


def regret_at(curves: Curves, rounds: Any) -> np.ndarray:
    """(rounds, seeds): the regret so far, interpolated within a batch."""
    return np.stack([np.interp(rounds, curves.rounds, regret) for regret in curves.regret], 1)


def to_each_horizon(
    methods: Mapping[str, Method], make_env: Callable[..., Environment], horizons: Sequence[int]
) -> SweepResults:
    rounds = {str(horizon): horizon for horizon in horizons}
    return sweep(methods, dict.fromkeys(rounds, make_env), rounds)


def against_horizon(
    axes: Axes,
    methods: Mapping[str, Method],
    make_env: Callable[..., Environment],
    horizons: Sequence[int],
) -> None:
    """Plot the regret of whole runs against their length."""
    totals = to_each_horizon(methods, make_env, horizons).final("regret")
    for index, name in enumerate(methods):
        plot(axes, name, horizons, totals[:, index], slope=True)
    axes.set(xlabel="horizon T", ylabel="regret")


def plot(axes: Axes, name: str, x: Any, y: Any, slope: bool = False, style: str = ".-") -> None:
    """Draw and print y (points, seeds): its mean and range. With `slope`, on log-log axes."""
    y = np.reshape(y, (len(x), -1))
    mean = y.mean(1)
    if slope:
        name += f" (slope {np.polyfit(np.log(x), np.log(mean), 1)[0]:.2f})"
        axes.set(xscale="log", yscale="log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    (line,) = axes.plot(x, mean, style, label=name)
    axes.fill_between(x, y.min(1), y.max(1), color=line.get_color(), alpha=0.15, linewidth=0)
    print(f"{name}: {', '.join(f'{value:.4g}' for value in mean)}", flush=True)


def panels(*titles: str) -> list[Axes]:
    plt.rcParams.update({"font.size": 8, "axes.spines.top": False, "axes.spines.right": False})
    _, grid = plt.subplots(1, len(titles), figsize=(4.4 * len(titles), 3.9), layout="constrained")
    for axes, title in zip(row := list(np.atleast_1d(grid)), titles, strict=True):
        axes.set_title(title)
    return row


def save(name: str) -> None:
    for axes in plt.gcf().axes:
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    plt.savefig(IMAGES / f"reduction_{name}.png", dpi=90)
