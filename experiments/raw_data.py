"""How do the defaults do on ids, candidates and text, beside Vowpal Wabbit?

python experiments/raw_data.py news
python experiments/raw_data.py requests FILE --group request --rewards liked
python experiments/raw_data.py text FILE [--encoder MODEL] [--names shuffled]
python experiments/raw_data.py users --rounds 10000000

torchcb plays under `train`, with its dashboard. Vowpal Wabbit plays the same rounds from Python,
with one update a round, and its lines are written before the clock starts.
"""

import argparse
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import psutil
import torch

import torchcb
from torchcb import envs, oracles

#: A round's lines, and each action's reward and regret.
Round = tuple[list[str], list[float], list[float]]


def wabbit(rounds: Iterable[Round], seed: int) -> tuple[float, float, float]:
    """The reward, the regret and the microseconds a round."""
    from vowpalwabbit import Workspace

    rounds, stream, totals = list(rounds), np.random.default_rng(seed), np.zeros(2)
    workspace = Workspace("--cb_explore_adf --squarecb -q :: -b 22", quiet=True)
    start = time.process_time()
    for lines, rewards, regrets in rounds:
        probs = np.array(workspace.predict(lines))
        action = min(probs.cumsum().searchsorted(stream.random() * probs.sum()), len(probs) - 1)
        lines[1 + action] = f"0:{-rewards[action]}:{probs[action]} {lines[1 + action]}"
        workspace.learn(lines)
        totals += rewards[action], regrets[action]
    return *totals, (time.process_time() - start) / len(rounds) * 1e6


def ours(oracle: Any, env: Any, rounds: int, seed: int) -> tuple[float, float, float]:
    with TemporaryDirectory() as out:
        start = time.process_time()
        agent = torchcb.SquareCB(oracle(env.spec), seed=seed)
        result = torchcb.train(agent, env, rounds, out, device="cpu")
        return result.reward, result.regret, (time.process_time() - start) / rounds * 1e6


def line(row: dict[str, Any], first: str) -> str:
    """Each column in a namespace of its own, from the letter `first` on."""
    spaces = []
    for letter, (name, cell) in enumerate(row.items(), ord(first)):
        words = [f"{name}:{cell:.4g}"] if isinstance(cell, float) else re.split(r"[|: ]", str(cell))
        spaces.append(f"|{chr(letter)} {' '.join(words)}")
    return " ".join(spaces)


def news_rounds(env: envs.News, rounds: int) -> Iterator[Round]:
    drawn = env.draw(0, rounds)
    requests, regrets = drawn.context.requests, drawn.means.amax(1, keepdim=True) - drawn.means
    parts = requests.rows, requests.actions, drawn.rewards.tolist(), regrets.tolist()
    for row, offer, *paid in zip(*parts, strict=True):
        yield ["shared " + line(row, "a"), *(line(action, "n") for action in offer)], *paid


def request_rounds(args: argparse.Namespace, schema: Any, seed: int) -> Iterator[Round]:
    table, requests = duckdb.sql(f"FROM '{args.file}'"), {}
    for cells in table.fetchall():
        row = dict(zip(table.columns, cells, strict=True))
        requests.setdefault(row[args.group], []).append(row)
    requests = list(requests.values())
    for index in np.random.default_rng(seed).permutation(len(requests)):
        rows = requests[index]
        shared = line({name: rows[0][name] for name in schema.columns}, "a")
        lines = [line({name: row[name] for name in schema.candidates.columns}, "n") for row in rows]
        rewards = [row[args.rewards] for row in rows]
        yield ["shared " + shared, *lines], rewards, [max(rewards) - each for each in rewards]


def text_rounds(table: dict[str, np.ndarray], rounds: int, seed: int) -> Iterator[Round]:
    names = sorted(set(table["label"]))
    for index in np.random.default_rng(seed).permutation(len(table["label"]))[:rounds]:
        words = " ".join(re.findall(r"\w+", table["text"][index].lower()))
        rewards = [float(name == table["label"][index]) for name in names]
        lines = [f"shared |a {words}", *(f"|n {place}" for place in range(len(names)))]
        yield lines, rewards, [1 - each for each in rewards]


def text_table(args: argparse.Namespace, seed: int) -> dict[str, np.ndarray]:
    table = duckdb.read_csv(str(args.file)).fetchnumpy()
    names, label = np.unique(table["label"], return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(names)
    choices = {"true": names, "shuffled": shuffled, "none": np.arange(len(names))}
    return table | {"label": choices[args.names][label]}


def many_users(rounds: int, users: int = 10**6, size: int = 1000) -> None:
    """Time and memory, tenth by tenth, for a Bandit whose users each like one of five offers."""
    agent, stream, offers = torchcb.Bandit(), np.random.default_rng(0), list("abcde")
    print("| Rounds | us a round | MB | Reward |\n|---:|---:|---:|---:|")
    for tenth in range(1, 11):
        start, earned = time.process_time(), 0.0
        for _ in range(rounds // 10 // size):
            user = stream.integers(users, size=size)
            decision = agent.act([{"user": f"u{each}"} for each in user.tolist()], actions=offers)
            reward = stream.random(size) < np.where(decision.action.numpy() == user % 5, 0.8, 0.1)
            agent.learn(decision, reward)
            earned += reward.sum()
        took, memory = time.process_time() - start, psutil.Process().memory_info().rss / 1e6
        each = rounds // 10
        print(
            f"| {tenth * each:,} | {took / each * 1e6:.0f} | {memory:.0f} | {earned / each:.3f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("problem", choices=["news", "requests", "text", "users"])
    add("file", nargs="?", type=Path, help="for text, with the columns text and label")
    add("--group")
    add("--rewards")
    add("--encoder")
    add("--names", choices=["true", "shuffled", "none"], default="true")
    add("--rounds", type=int)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--agents", nargs="+", default=["default", "Hashed", "Vowpal Wabbit"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.problem == "users":
        return many_users(args.rounds or 10**7)
    results: dict[str, list[Any]] = {name: [] for name in args.agents}
    for seed in args.seeds:
        if args.problem == "news":
            env, rounds = envs.News(seed=seed), args.rounds or 60_000
            lines = news_rounds(env, rounds)
        elif args.problem == "requests":
            env = envs.Table.from_file(
                args.file, rewards=[args.rewards], group=args.group, seed=seed
            )
            rounds, lines = env.length, request_rounds(args, env.schema, seed)
        else:
            table, rounds = text_table(args, seed), args.rounds or 10_000
            env = envs.Table(table, "label", encoder=args.encoder, seed=seed)
            lines = text_rounds(table, rounds, seed)
        for name, runs in results.items():
            oracle = getattr(oracles, name, None)
            runs.append(ours(oracle, env, rounds, seed) if oracle else wabbit(lines, seed))
    print("| Agent | Reward | Regret | Each seed's regret | us a round |\n|---|---:|---:|---|---:|")
    for name, runs in results.items():
        (reward, regret, _), each = np.mean(runs, 0), ", ".join(f"{run[1]:.0f}" for run in runs)
        print(f"| {name} | {reward:,.0f} | {regret:,.0f} | {each} | {np.median(runs, 0)[2]:,.0f} |")


if __name__ == "__main__":
    main()
