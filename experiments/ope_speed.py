"""How fast is off-policy evaluation beside vw-estimators?

python experiments/ope_speed.py
python experiments/ope_speed.py --file
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import duckdb
import torch
from estimators.bandits import cressieread, gaussian, ips, snips
from torch import Tensor

import torchcb

ACTIONS = 4


def simulate(rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Actions, rewards and propensities, and the target's (n, K) probabilities."""
    logger = torch.tensor([0.4, 0.3, 0.2, 0.1], dtype=torch.float64)
    action = torch.multinomial(logger, rows, replacement=True)
    reward = (torch.rand(rows) < (action + 1) / 5).double()
    return action, reward, logger[action], torch.rand(rows, ACTIONS).double().softmax(1)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB


def print_speed(rows: int, peer_rows: int) -> None:
    action, reward, propensity, target = simulate(rows)

    def ours(count: int, model: bool | None) -> tuple[float, torchcb.logs.Evaluation]:
        start = time.perf_counter()
        log = torchcb.Log(None, action[:count], reward[:count], propensity[:count])
        found = torchcb.evaluate(log, target[:count], model)
        return time.perf_counter() - start, found

    expected = ours(peer_rows, False)[1]["cressie_read"]
    played = target.gather(1, action[:, None])[:, 0]
    columns = [column[:peer_rows].tolist() for column in (propensity, reward, played)]
    peers = [ips.Estimator(), snips.Estimator(), gaussian.Interval()]
    peers += [cressieread.Estimator(), cressieread.Interval()]
    start = time.perf_counter()
    for row in zip(*columns, strict=True):
        for peer in peers:
            peer.add_example(*row)
    *_, value, (low, high) = (peer.get() for peer in peers)
    theirs = (time.perf_counter() - start) * rows / peer_rows
    gap = max(abs(a - b) for a, b in zip((value, low, high), vars(expected).values(), strict=True))
    print(f"| {rows:,} rows | Seconds | Speed-up |\n|---|---|---|")
    print(f"| vw-estimators, timed on {peer_rows:,} | {theirs:.1f} | |")
    for name, model in (("the same estimators", False), ("all eight, cross-fitted", None)):
        seconds = ours(rows, model)[0]
        print(f"| torchcb, {name} | {seconds:.2f} | {theirs / seconds:.0f}x |")
    print(f"\nCressie-Read's value and ends differ by at most {gap:.0e}.")


def write_log(path: Path, rows: int, unused: int) -> None:
    more = "".join(f", random() AS unused_{index}" for index in range(unused))
    duckdb.connect().execute(
        f"SET enable_progress_bar = false; COPY (SELECT i % {ACTIONS} AS action, "
        f"(random() < 0.3)::INT AS reward, 1 / {ACTIONS} AS propensity {more} "
        f"FROM range({rows}) AS rows(i)) TO '{path}'"
    )


def evaluate_file(path: Path) -> str:
    before, start = peak_megabytes(), time.perf_counter()
    torchcb.evaluate(torchcb.Log.from_file(path, features=()), "uniform", False)
    return f"{time.perf_counter() - start:.1f} | {peak_megabytes() - before:,.0f}"


def print_file(rows: int) -> None:
    print(f"| Unused columns beside 3, in {rows:,} rows of Parquet | Seconds | Peak MB |")
    print("|---|---|---|")
    for unused in (0, 10):
        # Each step has a process of its own, since a peak never comes down.
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(write_log, (path := Path(folder, "log.parquet"), rows, unused))
            print(f"| {unused} | {pool.apply(evaluate_file, (path,))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--peer-rows", type=int, help="time the peer on fewer rows, and scale up")
    parser.add_argument("--file", action="store_true", help="measure reading a file instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if args.file:
        print_file(args.rows)
    else:
        print_speed(args.rows, min(args.peer_rows or args.rows, args.rows))


if __name__ == "__main__":
    main()
