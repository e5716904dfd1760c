"""Which agent makes the fewest mistakes on classification tables, with no tuning?

python experiments/bakeoff.py FOLDER --seeds 1
python experiments/bakeoff.py 6 32 182

Give folders of tables with a column named "label", single tables, or OpenML ids. Every agent meets
the same shuffles. Run it again to play what is missing; after editing torchcb, use a new --out.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmarks.wabbit import Wabbit, shared_line
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchcb
from torchcb import Context, Decision, Spec
from torchcb.envs import Table
from torchcb.oracles import Neural, NeuralLinear, Ridge

PEER, DEFAULT = "Vowpal Wabbit", "SquareCB"


class VowpalWabbit(torchcb.Agent):
    """The peer as an agent, so that a sweep can play it."""

    def __init__(self, spec: Spec, seed: int = 0) -> None:
        super().__init__(spec, seed)
        self.wabbit = Wabbit(spec.actions or 0)

    def policy(self, context: Context) -> Tensor:
        examples = map(self.wabbit.unlabelled, shared_lines(context))
        return torch.tensor([self.wabbit.workspace.predict(lines) for lines in examples])

    def update(self, decision: Decision, reward: Tensor) -> None:
        played = (part.tolist() for part in (decision.action, reward, decision.propensity))
        for row in zip(shared_lines(decision.context), *played, strict=True):
            self.wabbit.workspace.learn(self.wabbit.labelled(*row))


def shared_lines(context: Context) -> list[str]:
    return [shared_line(row) for row in context.x.flatten(1).tolist()]


def own_network(spec: Spec, seed: int) -> Neural:
    """A user's plain network, with no options."""
    layers = nn.Linear(spec.size, 64), nn.ReLU(), nn.Linear(64, spec.actions)
    return Neural(nn.Sequential(*layers), spec, seed=seed)


#: An agent that takes an oracle has the default one, unless another is named. SpannerIGW and the
#: reductions are for actions with features, which a table lacks.
AGENTS = {
    PEER: VowpalWabbit,
    DEFAULT: torchcb.SquareCB,
    "SquareCB, Ridge": partial(torchcb.SquareCB, oracle=Ridge),
    "SquareCB, your network": partial(torchcb.SquareCB, oracle=own_network),
    "UCB, NeuralLinear": partial(torchcb.UCB, oracle=NeuralLinear),
    "Thompson, NeuralLinear": partial(torchcb.Thompson, oracle=NeuralLinear),
    **{
        agent.__name__: agent
        for agent in (
            *(torchcb.FastCB, torchcb.FALCON, torchcb.UCB, torchcb.Thompson, torchcb.Boltzmann),
            *(torchcb.Greedy, torchcb.EpsilonGreedy, torchcb.ExploreFirst),
            *(torchcb.LinUCB, torchcb.LinTS, torchcb.Uniform),
            *(torchcb.PolicyEpsilonGreedy, torchcb.PolicyExploreFirst, torchcb.EXP4),
        )
    },
}


def tables(sources: list[str], standardize: bool) -> dict[str, Table]:
    found = {}
    for source in sources:
        if source.isdecimal():
            found[f"openml {source}"] = Table.from_openml(int(source), standardize=standardize)
            continue
        for path in sorted(Path(source).iterdir()) if Path(source).is_dir() else [Path(source)]:
            if path == Path(source) or {".csv", ".tsv", ".parquet"} & set(path.suffixes):
                name = path.name.split(".")[0]
                label = str(path) if name in found else name
                found[label] = Table.from_file(path, standardize=standardize)
    return found


def geometric_mean(values: np.ndarray) -> float:
    return float(np.exp(np.log(values).mean()))


def markdown(mistakes: dict[str, np.ndarray], problems: list[str]) -> str:
    rows = [["Agent", "Geometric mean", *problems], ["---", *["---:"] * (1 + len(problems))]]
    for agent, counts in mistakes.items():
        rows.append([agent, *(f"{count:,.0f}" for count in (geometric_mean(counts), *counts))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(mistakes: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((7, 1.2 + 0.22 * len(mistakes)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel=f"Mistakes, as a multiple of {PEER}'s")
    axes.axvline(1, color="black", linewidth=0.7)
    for row, (agent, counts) in enumerate(mistakes.items()):
        ratios, colour = counts / mistakes[PEER], "#D55E00" if agent == DEFAULT else "#0072B2"
        marks = axes.plot(ratios, [row] * len(ratios), ".", color=colour, alpha=0.3)
        marks += axes.plot(geometric_mean(ratios), row, "D", color=colour)
    axes.legend(marks, ["one table", "geometric mean"], framealpha=1, loc="upper right")
    axes.set_yticks(range(len(mistakes)), list(mistakes))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("tables", nargs="+", help="folders of tables, tables, or OpenML ids")
    add("--agents", nargs="+", choices=AGENTS, default=list(AGENTS), metavar="NAME")
    add("--seeds", type=int, default=3)
    add("--rounds", type=int, default=10_000, help="at most; a shorter table is played once")
    add("--workers", type=int)
    add("--out", type=Path, default=Path("runs/bakeoff"))
    options = parser.parse_args()

    sweep = partial(
        torchcb.sweep,
        seeds=options.seeds,
        rounds=options.rounds,
        batch_size={PEER: 1},  # it learns after every round; the others in 2% batches
        workers=options.workers,
        device="cpu",
    )
    agents = {name: AGENTS[name] for name in (PEER, *options.agents)}
    results = sweep(agents, tables(options.tables, standardize=True), out=options.out)
    means = results.final("regret").mean(2).T
    # Centring ruins sparse columns, such as pixels, for the peer. It gets the better of two tries.
    raw = sweep({PEER: VowpalWabbit}, tables(options.tables, False), out=options.out / "raw")
    means[0] = np.minimum(means[0], raw.final("regret").mean(2)[:, 0])
    rows = zip(results.agents, means.clip(min=1), strict=True)
    mistakes = dict(sorted(rows, key=lambda row: geometric_mean(row[1])))
    torchcb.report(options.out, baseline=PEER)
    draw(mistakes, options.out / "bakeoff.png")
    print(markdown(mistakes, results.problems))
    print(f"\nThe figure is {options.out / 'bakeoff.png'}; curves and intervals are beside it.")


if __name__ == "__main__":
    main()
