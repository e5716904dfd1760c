"""How good is `Neural(module)` with no options, and what does it cost?

python experiments/own_network.py mistakes FOLDER
python experiments/own_network.py kinds FOLDER
python experiments/own_network.py speed

FOLDER holds tables with a column named "label", among them pendigits.csv.gz and mnist_5k.csv.gz.
Times are CPU seconds on one thread.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np
import torch
from torch import Tensor, nn

import torchcb
from torchcb import Spec
from torchcb.envs import Clicks, Environment, Linear, Nonlinear, Table
from torchcb.oracles import Neural, default


def two_layers(spec: Spec) -> nn.Module:
    return nn.Sequential(nn.Linear(spec.size, 64), nn.ReLU(), nn.Linear(64, spec.actions))


def convolutional(spec: Spec) -> nn.Module:
    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, *two_layers(Spec(400, spec.actions)))


class Residual(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.first = nn.Linear(spec.size, 64)
        blocks = (nn.Sequential(nn.LayerNorm(64), *two_layers(Spec(64, 64))) for _ in range(2))
        self.blocks = nn.ModuleList(blocks)
        self.last = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, spec.actions))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Prototypes(nn.Module):
    """It has no linear layer at all."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(spec.actions, spec.size))

    def forward(self, x: Tensor) -> Tensor:
        return 4 - torch.cdist(x, self.centres)


def normalised(spec: Spec) -> nn.Module:
    first, *rest = two_layers(spec).children()
    return nn.Sequential(first, nn.BatchNorm1d(64), nn.Dropout(0.2), *rest)


def sigmoid(spec: Spec) -> nn.Module:
    return nn.Sequential(two_layers(spec), nn.Sigmoid())


def play(network: Callable | None, table: Environment, rounds: int, seed: int) -> float:
    """The mistakes over a network, or over the default oracle, in the batches of `train`."""
    torch.manual_seed(seed)
    oracle = Neural(network(table.spec), seed=seed) if network else default(table.spec, seed=seed)
    agent, start, total = torchcb.SquareCB(oracle, seed=seed), 0, 0.0
    while start < (stop := min(rounds, table.length or rounds)):
        batch = table.draw(start, start := min(stop, start + max(1, start // 50)))
        outcome = table.play(batch, (decision := agent.act(batch.context)).action)
        agent.learn(decision, outcome.reward)
        total += outcome.regret.sum().item()
    return total


def images(path: Path, seed: int) -> Table:
    rows = np.loadtxt(path, delimiter=",", skiprows=1, dtype=np.float32)
    return Table(rows[:, :-1].reshape(-1, 1, 28, 28) / 255, rows[:, -1].astype(int), seed=seed)


def reported(name: str, network: Callable | None, envs: list[Environment], rounds: int) -> float:
    counts = [play(network, env, rounds, seed) for seed, env in enumerate(envs)]
    print(f"{name:32}{mean(counts):8,.0f}   {[*map(round, counts)]}", flush=True)
    return mean(counts)


def kinds(options: argparse.Namespace) -> None:
    """Other kinds of module, and other kinds of reward."""
    seeds, report = range(options.seeds), partial(reported, rounds=options.rounds)
    tables = [Table.from_file(options.folder / "pendigits.csv.gz", seed=s) for s in seeds]
    for network in (normalised, sigmoid, Prototypes):
        report(f"pendigits, {network.__name__}", network, tables)
    for kind in (Linear, Nonlinear, Clicks):
        envs = [kind(seed=seed) for seed in seeds]
        report(f"{kind.__name__}, two layers", two_layers, envs)
        report(f"{kind.__name__}, default", None, envs)


def mistakes(options: argparse.Namespace) -> None:
    report = partial(reported, rounds=options.rounds)
    seeds, ratios = range(options.seeds), []
    for path in sorted(options.folder.glob(f"{options.only}.csv*")):
        name, tables = path.name.split(".")[0], [Table.from_file(path, seed=s) for s in seeds]
        own = report(f"{name}, two layers", two_layers, tables)
        ratios.append(own / report(f"{name}, default", None, tables))
        if name == "pendigits":
            report(f"{name}, residual", Residual, tables)
        if name == "mnist_5k":
            report(f"{name}, convolutional", convolutional, [images(path, s) for s in seeds])
    print(f"two layers / default, geometric mean: {geometric_mean(ratios):.2f}")


def milliseconds(
    module: nn.Module, draw: Callable[[int], Tensor], rounds: int, batch: int
) -> float:
    """For a round, after a few to warm up."""
    agent = torchcb.SquareCB(Neural(module))
    for steps in (4, rounds // batch):
        start = time.process_time()
        for _ in range(steps):
            agent.learn(agent.act(draw(batch)), torch.rand(batch) < 0.3)
    return 1000 * (time.process_time() - start) / rounds


def speed(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    for network, shape in ((two_layers, (16,)), (Residual, (16,)), (convolutional, (1, 28, 28))):
        for batch in (1, 32):
            module = network(Spec(shape, 10))
            took = milliseconds(module, lambda n, s=shape: torch.rand(n, *s), options.rounds, batch)
            print(f"{network.__name__}, batches of {batch}: {took:.2f} ms a round", flush=True)
    for ids in (1000, 1_000_000):
        module = nn.Sequential(nn.Embedding(ids, 16, sparse=True), nn.Flatten(), nn.Linear(16, 5))
        took = milliseconds(module, lambda n, ids=ids: torch.randint(ids, (n, 1)), 100, 1)
        print(f"{ids:,} embedded ids: {took:.2f} ms a round", flush=True)

    encoder, rows = nn.Sequential(nn.Linear(16, 2048), nn.ReLU(), nn.Linear(2048, 128)), []
    encoder.register_forward_hook(lambda layer, inputs, output: rows.append(len(output)))
    module = nn.Sequential(encoder.requires_grad_(False), nn.Linear(128, 10))
    agent = torchcb.SquareCB(Neural(module))
    with tempfile.TemporaryDirectory() as folder:
        torchcb.train(agent, torchcb.envs.Linear(16, 10), 200, folder, device="cpu")
    print(f"a frozen encoder: {sum(rows) / 200:.2f} passes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["mistakes", "kinds", "speed"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--only", default="*", help="a pattern for the tables' names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    {"mistakes": mistakes, "kinds": kinds, "speed": speed}[options.what](options)


if __name__ == "__main__":
    main()
