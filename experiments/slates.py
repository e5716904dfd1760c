"""How do slates and continuous actions do, and do their intervals cover the truth?

python experiments/slates.py requests FILE --group request --rewards liked
python experiments/slates.py positions
python experiments/slates.py table FILE --label dose
python experiments/slates.py pricing
python experiments/slates.py coverage

torchcb plays under `train`, with its dashboard. Vowpal Wabbit plays the same requests from Python,
with one update a round, and its lines are written before the clock starts.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from raw_data import Round, request_rounds

import torchcb
from torchcb import Log, SquareCB, envs, oracles, train

ESTIMATORS = ("ips", "snips", "dr", "sndr", "cressie_read")


def ours(env: Any, rounds: int | None, seed: int, oracle: Any = oracles.default) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        start = time.process_time()
        agent = SquareCB(oracle(env.spec), seed=seed)
        result = train(agent, env, rounds, out, device="cpu")
    figures = {"reward": result.reward, "regret a round": result.regret / result.rounds}
    rates = {f"place {n}": rate for n, rate in enumerate(agent.examination.rates.tolist())}
    return figures | rates | {"seconds": time.process_time() - start}


def wabbit(rounds: Iterable[Round], slots: int, seed: int) -> dict[str, Any]:
    """It samples each place itself, and puts that action first."""
    from vowpalwabbit import Workspace

    requests = [
        ([f"ccb {lines[0]}", *(f"ccb action {line}" for line in lines[1:])], rewards)
        for lines, rewards, _ in rounds
    ]
    options = f"--ccb_explore_adf --squarecb -q :: -b 22 --random_seed {seed}"
    workspace, total, start = Workspace(options, quiet=True), 0.0, time.process_time()
    for lines, rewards in requests:
        slate = [place[0] for place in workspace.predict(lines + ["ccb slot |"] * slots)]
        workspace.learn(lines + [f"ccb slot {a}:{-rewards[a]}:{p} |" for a, p in slate])
        total += sum(rewards[action] for action, _ in slate)
    return {"reward": total, "seconds": time.process_time() - start}


def logged(env: Any, agent: SquareCB, start: int, size: int) -> Log:
    rounds = env.draw(start, start + size)
    decision = agent.act(rounds.context, slots=env.slots)
    reward = env.play(rounds, decision.action).reward
    return Log.from_decision(decision, reward, interval=env.spec.interval)


def coverage(trials: int, size: int = 1000) -> None:
    """The target's true value is its mean reward over a million rounds."""
    print("| Log |", " | ".join(ESTIMATORS), "|\n|---|" + "---:|" * len(ESTIMATORS))
    for kind in ("slates", "positions", "interval"):
        env, scale = (envs.Pricing(), 0.05) if kind == "interval" else (envs.Ranking(actions=6), 1)
        gammas = 0 if kind == "positions" else 10 * scale, 50 * scale
        logger, target = (SquareCB(oracles.Ridge(env.spec), gamma=gamma) for gamma in gammas)
        past = logged(env, logger, 0, 2000)
        for agent in (logger, target):
            torchcb.warm_start(agent, past)
        starts = range(10**8, 10**8 + 10**6, 50_000)
        truth = np.mean([logged(env, target, start, 50_000).reward.mean() for start in starts])
        covered = np.zeros(len(ESTIMATORS))
        for trial in range(trials):
            log = logged(env, logger, 2000 + size * trial, size)
            if kind == "positions":
                chance = torch.full((len(log),), 1 / 6)
                log = Log(log.context.x, log.action, log.reward, chance, position=log.position)
            found = torchcb.evaluate(log, target, held_out=True, seed=trial)
            covered += [found[name].low <= truth <= found[name].high for name in ESTIMATORS]
        print(f"| {kind} |", " | ".join(f"{share:.1%}" for share in covered / trials), "|")


def report(name: str, run: Callable[[int], dict[str, Any]], seeds: list[int]) -> None:
    runs = [run(seed) for seed in seeds]
    print(name)
    for figure in runs[0]:
        values = [each[figure] for each in runs]
        print(f"  {figure}: {np.mean(values):,.3f} ({', '.join(f'{v:.3f}' for v in values)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("problem", choices=["requests", "positions", "table", "pricing", "coverage"])
    add("file", nargs="?", type=Path)
    for column in ("--group", "--rewards", "--label"):
        add(column)
    add("--slots", type=int, default=3)
    add("--rounds", type=int)
    add("--trials", type=int, default=300)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    rounds, seeds = args.rounds, args.seeds
    if args.problem == "coverage":
        coverage(args.trials)
    elif args.problem == "requests":
        options = {"rewards": [args.rewards], "group": args.group, "slots": args.slots}
        table = envs.Table.from_file(args.file, **options)
        report("torchcb", lambda seed: ours(table.shuffled(seed), None, seed), seeds)
        report(
            "Vowpal Wabbit",
            lambda seed: wabbit(request_rounds(args, table.schema, seed), args.slots, seed),
            seeds,
        )
    elif args.problem == "positions":
        for decay in (1, 0.5):
            report(
                f"decay {decay}",
                lambda seed, decay=decay: ours(envs.Ranking(decay=decay, seed=seed), rounds, seed),
                seeds,
            )
    else:
        table = args.file and envs.Table.from_file(args.file, args.label, continuous=True)
        make = table.shuffled if table else lambda seed: envs.Pricing(seed=seed)
        for name in ("default", "Ridge"):
            oracle = getattr(oracles, name)
            report(name, lambda seed, oracle=oracle: ours(make(seed), rounds, seed, oracle), seeds)


if __name__ == "__main__":
    main()
