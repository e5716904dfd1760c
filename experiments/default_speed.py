"""How long does a round of the default agent take, beside Vowpal Wabbit's Python loop?

python experiments/default_speed.py pendigits.csv.gz mnist_5k.csv.gz

Each table has a column named "label". Both play the same shuffle on one thread. torchcb's time is
that of `torchcb.train` with all its logging; Vowpal Wabbit's includes writing each row as text.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from vowpalwabbit import Workspace

import torchcb
from torchcb.envs import Table


def time_torchcb(env: Table, rounds: int) -> float:
    agent = torchcb.SquareCB(torchcb.oracles.default(env.spec))
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        torchcb.train(agent, env, rounds, out, device="cpu")
        return time.perf_counter() - start


def time_vw(env: Table, rounds: int) -> float:
    drawn, draws = env.draw(0, rounds), random.Random(0)
    actions = [f"|a action{index}" for index in range(env.spec.actions)]
    workspace = Workspace("--cb_explore_adf --squarecb -q xa", quiet=True)
    start = time.perf_counter()
    for row, rewards in zip(drawn.context.x.tolist(), drawn.rewards.tolist(), strict=True):
        line = "shared |x " + " ".join(f"c{j}:{value:.6g}" for j, value in enumerate(row) if value)
        probs = workspace.predict([line, *actions])
        (action,) = draws.choices(range(len(actions)), probs)
        lines = actions.copy()
        lines[action] = f"0:{-rewards[action]}:{probs[action]} {lines[action]}"
        workspace.learn([line, *lines])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=10_000, help="at most this many")
    parser.add_argument("--repeats", type=int, default=3, help="report the median of this many")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Table | torchcb, us a round | Vowpal Wabbit, us a round | Ratio |\n" + "|---" * 4 + "|"
    )
    for path in args.tables:
        env = Table.from_file(path)
        rounds = min(env.length, args.rounds)
        time_torchcb(env, min(rounds, 20))  # imports Lightning
        trials = [(time_torchcb(env, rounds), time_vw(env, rounds)) for _ in range(args.repeats)]
        ours, theirs = (1e6 * statistics.median(t) / rounds for t in zip(*trials, strict=True))
        name = path.name.split(".")[0]
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main()
