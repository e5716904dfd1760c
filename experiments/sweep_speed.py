"""How fast is a sweep of SquareCB with Ridge, against the same sweep in coba, and with 2 workers?

python experiments/sweep_speed.py TABLE...
python experiments/sweep_speed.py TABLE... --only coba

Each table is a CSV file with a column named label. Each time is that of a whole new process,
with its imports and the reading of the tables.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 10_000
CONTENDERS = {"one": ("torchcb", 1), "two": ("torchcb", 2), "coba": ("coba", 2)}


def coba_sweep(tables: list[str], seeds: int, workers: int, out: str) -> None:
    """Numbers are standardised and categories sparse, as suits Vowpal Wabbit underneath."""
    import coba
    import pandas as pd

    environments = coba.Environments()
    for table in tables:
        frame = pd.read_csv(table)
        labels = frame.pop("label").astype(str).tolist()
        numbers = frame.select_dtypes("number")
        frame[numbers.columns] = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
        rows = list(frame.fillna("missing").itertuples(index=False, name=None))
        environments += coba.Environments.from_supervised(rows, labels, label_type="c")
    shuffles = environments.chunk().shuffle(n=seeds).take(ROUNDS)
    evaluator = coba.SequentialCB(record=["reward"])
    result = coba.Experiment(shuffles, coba.VowpalSquarecbLearner(), evaluator).run(
        f"{out}/coba.log", quiet=True, processes=workers, maxtasksperchunk=-(-seeds // workers)
    )
    rewards = result.interactions["reward"]
    print(len(rewards), len(rewards) - sum(rewards))


def torchcb_totals(out: str) -> tuple[float, float]:
    from torchcb.training import SweepResults

    results = SweepResults(out)
    regret = results.final("regret")
    return (regret + results.final("reward")).sum(), regret.sum()


def measure(library: str, workers: int, tables: list[str], seeds: int) -> tuple[float, ...]:
    """Seconds on the clock and of CPU, then the rounds played and the mistakes made."""
    with tempfile.TemporaryDirectory() as out:
        if library == "coba":
            command = [__file__, *tables, "--coba-workers", workers]
        else:
            command = ["-m", "torchcb", "sweep", "--data", *tables, "--oracle", "Ridge"]
            command += ["--rounds", ROUNDS, "--workers", workers, "--device", "cpu"]
        command = [sys.executable, *map(str, command), "--seeds", str(seeds), "--out", out]
        start, cpu = time.perf_counter(), cpu_seconds()
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        times = time.perf_counter() - start, cpu_seconds() - cpu
        totals = map(float, printed.split()[-2:]) if library == "coba" else torchcb_totals(out)
        return (*times, *totals)


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--coba-workers", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--out", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.coba_workers:
        coba_sweep(args.tables, args.seeds, args.coba_workers, args.out)
        return
    print("| Library | Workers | Seconds | CPU seconds | Rounds | Mistakes |\n" + "|---" * 6 + "|")
    for library, workers in map(CONTENDERS.__getitem__, args.only):
        trials = [measure(library, workers, args.tables, args.seeds) for _ in range(args.repeats)]
        clock, cpu, rounds, mistakes = map(statistics.median, zip(*trials, strict=True))
        cells = f"{clock:.1f} | {cpu:.1f} | {rounds:,.0f} | {mistakes:,.0f}"
        print(f"| {library} | {workers} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
