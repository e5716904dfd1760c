"""Does the default agent hold up where bandits often fail?

python experiments/default_robustness.py units --data TABLE...
python experiments/default_robustness.py lock-in
python experiments/default_robustness.py new-action
python experiments/default_robustness.py rivals

Each check prints one table. Rounds are played in batches of 2% of those so far, as `train` does.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import torchcb
from torchcb import Agent, Context, Spec, envs, oracles
from torchcb.envs import Environment, Outcome, Rounds, Simulation, Table

Row = list[str | float]


def default(spec: Spec, seed: int) -> Agent:
    return torchcb.SquareCB(oracles.default(spec), seed=seed)


def over(agent: type, oracle: type) -> Callable[..., Agent]:
    return lambda spec, seed: agent(oracle(spec), seed=seed)


AGENTS = {
    "default": default,
    "LinUCB": torchcb.LinUCB,
    "LinTS": torchcb.LinTS,
    "Greedy, Ridge": over(torchcb.Greedy, oracles.Ridge),
    "SquareCB, Ridge": over(torchcb.SquareCB, oracles.Ridge),
    "SquareCB, MLP": over(torchcb.SquareCB, oracles.MLP),
    "UCB, NeuralLinear": over(torchcb.UCB, oracles.NeuralLinear),
}


class LateAction(Simulation):
    """20 actions with fixed features and means of at most 0.6. One with a mean of 0.8 joins."""

    ARRIVAL = 5000

    def __init__(self, seed: int) -> None:
        super().__init__(Spec(features=4, actions=None, action_features=6), seed)
        stream = torch.Generator().manual_seed(seed)
        self.catalogue = torch.randn(21, 6, generator=stream)
        self.means = torch.cat([0.6 * torch.rand(20, generator=stream), torch.tensor([0.8])])

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        x, means = torch.randn(count, 4, generator=stream), self.means.expand(count, -1)
        context = Context(x, self.catalogue.expand(count, -1, -1))
        return Rounds(context, torch.bernoulli(means, generator=stream), means)

    def draw(self, start: int, stop: int) -> Rounds:
        rounds = super().draw(start, stop)
        arrived = rounds.context.round.unsqueeze(1) >= self.ARRIVAL
        rounds.context.mask = (torch.arange(21) < 20) | arrived
        return rounds


class Rescaled(Table):
    """Pays 1000 r - 500, and still counts mistakes."""

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        outcome = super().play(rounds, action)
        return Outcome(1000 * outcome.reward - 500, outcome.regret)


def play(agent: Agent, env: Environment, rounds: int) -> Tensor:
    """Each round's regret, where a sweep keeps each batch's."""
    regrets, start, rounds = [], 0, min(rounds, env.length or rounds)
    while start < rounds:
        batch = env.draw(start, start := min(rounds, start + max(1, start // 50)))
        decision = agent.act(batch.context)
        outcome = env.play(batch, decision.action)
        agent.learn(decision, outcome.reward)
        regrets.append(outcome.regret)
    return torch.cat(regrets)


def mean_regrets(args: argparse.Namespace, names: list[str], problems: dict) -> np.ndarray:
    """(problems, agents) means over the seeds."""
    agents = {name: AGENTS[name] for name in names}
    with TemporaryDirectory() as out:
        results = torchcb.sweep(
            agents, problems, args.seeds or 3, out, rounds=args.rounds, device="cpu"
        )
    return results.final("regret").mean(2)


def units(args: argparse.Namespace) -> Iterator[Row]:
    yield ["Table", "Mistakes", "With 1000 r - 500", "With raw columns"]
    for path in args.data:
        plain, raw = (Table.from_file(path, standardize=on) for on in (True, False))
        paid = Rescaled.from_file(path)
        for table in (plain, paid, raw):
            table.spec = replace(table.spec, reward_range=None)
        totals = mean_regrets(args, ["default"], {"plain": plain, "paid": paid, "raw": raw})
        yield [path.name.split(".")[0], *totals[:, 0]]


def lock_in(args: argparse.Namespace) -> Iterator[Row]:
    yield ["Agent", "Seeds", "Seeds whose last tenth has under half the first's regret", "Regret"]
    for name in ("default", "Greedy, Ridge"):
        seeds = range(args.seeds or 20)
        problems = [envs.Trap(seed=seed) for seed in seeds]
        runs = [play(AGENTS[name](e.spec, seed=e.seed), e, args.rounds) for e in problems]
        tenths = torch.stack(runs).view(len(runs), 10, -1).sum(2)
        escaped = tenths[:, -1] < tenths[:, 0] / 2
        yield [name, len(runs), escaped.sum().item(), tenths.sum(1).mean().item()]


def new_action(args: argparse.Namespace) -> Iterator[Row]:
    yield ["Agent", "Median share of the new action, %, in rounds 500 to 1,000 after", "Least"]
    for name in ("default", "LinUCB", "SquareCB, MLP"):
        shares = []
        for env in map(LateAction, range(args.seeds or 10)):
            regrets = play(AGENTS[name](env.spec, seed=env.seed), env, env.ARRIVAL + 1000)
            shares.append(100 * (regrets[-500:] == 0).double().mean().item())
        yield [name, median(shares), min(shares)]


def rivals(args: argparse.Namespace) -> Iterator[Row]:
    problems = {cls.__name__: cls for cls in (envs.Linear, envs.Nonlinear, envs.Clicks, envs.Wheel)}
    problems["Wheel, radius 0.95"] = partial(envs.Wheel, 0.95)
    yield ["Agent", *problems]
    for name, totals in zip(args.agents, mean_regrets(args, args.agents, problems).T, strict=True):
        yield [name, *totals]


def main() -> None:
    checks = {"units": units, "lock-in": lock_in, "new-action": new_action, "rivals": rivals}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="tables, for units")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS, help="for rivals")
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, help="by default 20 for lock-in, 10 for new-action, 3")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for index, row in enumerate(checks[args.check](args)):
        cells = [cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in row]
        print("|", " | ".join(cells), "|", flush=True)
        if not index:
            print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
