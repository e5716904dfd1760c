"""What does a decision cost in a ledger, and does that grow with the number pending?

python experiments/ledger_speed.py

Each step makes a batch of decisions and takes their rewards, while as many old ones expire. Most
of a small batch's time is spent waiting for the disk: choose one with --folder.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import uuid
from pathlib import Path

import torch

import torchcb

SPEC = torchcb.Spec(16, 4)


def step(ledger: torchcb.Ledger, size: int, now: int, uuids: bool) -> float:
    """The seconds that the ledger takes."""
    x, ones = torch.randn(size, SPEC.size), torch.ones(size)
    ids = [str(uuid.uuid4()) for _ in range(size)] if uuids else None
    start = time.perf_counter()
    ledger.reward(ledger.act(x, now=now, ids=ids)[0], ones, now=now)
    return time.perf_counter() - start


def measure(pending: int, batch: int, uuids: bool, steps: int, parent: str | None) -> str:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    agent, window = torchcb.SquareCB(torchcb.oracles.Ridge(SPEC)), steps + pending // 100
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        with torchcb.Ledger(agent, window, folder, capacity=2 * pending) as ledger:
            # The first batches expire in the timed steps. The others only fill the ledger.
            for now in range(min(steps, pending // batch)):
                step(ledger, batch, now, uuids)
            while len(ledger) < pending:
                step(ledger, min(10_000, pending - len(ledger)), now := now + 1, uuids)
            ledger.save()
            ledger.save()
            seconds = 0.0
            for now in range(window, window + steps):
                seconds += step(ledger, batch, now, uuids)
            start = time.perf_counter()
            ledger.save()
            saving = time.perf_counter() - start
        start = time.perf_counter()
        with torchcb.Ledger.load(folder):
            loading = time.perf_counter() - start
        disk = sum(path.stat().st_size for path in Path(folder).glob("*.sqlite")) / 2**20
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024  # Linux has KiB
    each = 1e6 * seconds / (steps * batch)
    return f"{each:,.0f} | {peak:,.0f} | {disk:,.0f} | {saving:.2f} | {loading:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pending", type=int, nargs="+", default=[10**5, 10**6])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--folder", help="where to write; by default, with temporary files")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        "| Pending | Batch | Ids | Microseconds a decision, from act to learn | Peak MB "
        "| Database, MB | Checkpoint, s | Load, s |"
    )
    print("|---" * 8 + "|", flush=True)
    for batch, uuids in ((100, False), (100, True), (1, False), (1, True)):
        for pending in args.pending:
            steps = min(args.steps, pending // batch)
            # Each has a process of its own, since a peak never comes down.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                figures = pool.apply(measure, (pending, batch, uuids, steps, args.folder))
            ids = "UUIDs" if uuids else "the ledger's"
            print(f"| {pending:,} | {batch} | {ids} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
