"""How fast is SquareCB with Ridge, all logging on, beside Vowpal Wabbit's own C++ loop?

    python experiments/million_rounds.py

The rows are Gaussian with d = 32, labelled by the best of 10 random linear scores. Each entrant
runs in a new process that is pinned to one core (Linux only).
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FEATURES, ACTIONS = 32, 10
VW = f"--cbify {ACTIONS} --cb_explore_adf --squarecb --quiet -d rows.txt"


def make_rows(count):
    stream = np.random.default_rng(0)
    weights = stream.standard_normal((FEATURES, ACTIONS), dtype=np.float32)
    x = stream.standard_normal((count, FEATURES), dtype=np.float32)
    return x, np.concatenate([(part @ weights).argmax(1) for part in np.array_split(x, 100)])


def write_rows(count):
    x, labels = make_rows(count)
    np.savez("rows.npz", x=x, labels=labels)
    # Vowpal Wabbit needs named features here: with bare indices it hardly learns.
    line = "%d | " + " ".join(f"f{index}:%.6g" for index in range(FEATURES))
    np.savetxt("rows.txt", np.c_[labels + 1, x], fmt=line)


def run_vw(options):
    from vowpalwabbit import Workspace

    start = time.perf_counter()
    workspace = Workspace(f"{VW} {options}")
    rounds, regret = workspace.get_weighted_examples(), workspace.get_sum_loss()
    workspace.finish()
    return {"seconds": time.perf_counter() - start, "rounds": rounds, "regret": regret}


def run_torchcb(rounds, batch_size):
    from torchcb import SquareCB, envs, oracles, train

    x, labels = np.load("rows.npz").values()
    start = time.perf_counter()
    env = envs.Table(x, labels)
    agent = SquareCB(oracles.Ridge(env.spec))
    result = train(agent, env, rounds, batch_size=batch_size, device="cpu")
    return {"seconds": time.perf_counter() - start, "rounds": rounds, "regret": result.regret}


def run_memory(rounds):
    """The peak memory, in MB, that training adds to a process that holds the table."""
    from torchcb import SquareCB, envs, oracles, train

    def megabytes(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    env = envs.Table(*make_rows(rounds))
    env.draw(0, 1)  # shuffles
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS:")
    train(SquareCB(oracles.Ridge(env.spec)), env, device="cpu")
    return {"megabytes": megabytes("VmHWM:") - before}


def in_a_process(function, *arguments, cores=1):
    start = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]),
    )
    return json.loads(printed) | {"process": time.perf_counter() - start}


def race(rounds, repeats):
    write_rows(rounds)
    cache, few = "--cache_file rows.cache", min(rounds, 5000)
    in_a_process(run_vw, cache, cores=2)  # writes the cache
    entrants = {
        "torchcb, growing batches": lambda: in_a_process(run_torchcb, rounds, None),
        "Vowpal Wabbit, text": lambda: in_a_process(run_vw, ""),
        "Vowpal Wabbit, cache": lambda: in_a_process(run_vw, cache),
        "Vowpal Wabbit, cache, two cores": lambda: in_a_process(run_vw, cache, cores=2),
        "torchcb, batch_size=1": lambda: in_a_process(run_torchcb, few, 1),
    }
    runs = [{name: run() for name, run in entrants.items()} for _ in range(repeats)]
    print("| | Rounds | Seconds after imports | us a round | Whole process, s | Regret |")
    print("|---|---|---|---|---|---|")
    for name in entrants:
        run = {key: np.median([each[name][key] for each in runs]) for key in runs[0][name]}
        print(
            f"| {name} | {run['rounds']:,.0f} | {run['seconds']:.2f} "
            f"| {1e6 * run['seconds'] / run['rounds']:,.2f} | {run['process']:.1f} "
            f"| {run['regret']:,.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="the table gives their medians")
    parser.add_argument("--memory", action="store_true", help="compare memory at 1x and 10x rounds")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        print(json.dumps(globals()[options.call[0]](*options.call[1:])))
        return
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if not options.memory:
            race(options.rounds, options.repeats)
            return
        for rounds in (options.rounds, 10 * options.rounds):
            print(f"{rounds:,} rounds: {in_a_process(run_memory, rounds)['megabytes']:.0f} MB")


if __name__ == "__main__":
    main()
