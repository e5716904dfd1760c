"""How many decisions a second does torchcb serve make, how promptly, and in how much memory?

python experiments/serve_load.py [speed] [expiry] [memory]

Each of 32 connections on loopback asks for a decision among ten candidates, posts its reward, and
starts again. "speed" does so to torchcb, with a window short enough that it learns as many as it
decides, and to Vowpal Wabbit. "expiry" does so while 10,000 earlier decisions expire at once.
"memory" sends a million decisions in batches, nearly all for new users.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from benchmarks.traffic import SERVE, Connection, click_rate, started, visit

import torchcb

WABBIT = Path(__file__).with_name("benchmarks") / "wabbit_server.py"
CONNECTIONS, WARM_UP, EXPIRING = 32, 4, 10_000


def payment(request: dict, answer: dict, rng: random.Random) -> dict:
    clicked = rng.random() < click_rate(request["context"], answer["action"])
    return {"id": answer["id"], "reward": int(clicked)}


async def load(port: int, seconds: float) -> np.ndarray:
    """(n, 2) when each request for a decision was sent, and how long it took."""
    end, timings = time.time() + seconds, []

    async def client(rng: random.Random) -> None:
        async with Connection(port) as connection:
            while time.time() < end:
                request, start = visit(rng), time.time()
                answer = await connection.call("/decide", request)
                timings.append((start, time.time() - start))
                await connection.call("/reward", payment(request, answer, rng))

    await asyncio.gather(*(client(random.Random()) for _ in range(CONNECTIONS)))
    return np.array(timings)


def percentiles(timings: np.ndarray) -> str:
    return " | ".join(f"{ms:.1f}" for ms in 1e3 * np.percentile(timings[:, 1], [50, 99, 100]))


def speed(folder: str, args: argparse.Namespace) -> None:
    print("| Server | Decisions a second | Its CPU, us a decision | p50, ms | p99 | Longest |")
    print("|---" * 6 + "|")
    commands = {
        "torchcb": (*SERVE, folder, "--window", 2),
        "Vowpal Wabbit": (sys.executable, WABBIT),
        "Vowpal Wabbit, past FastAPI's routing": (sys.executable, WABBIT, "--shortcut"),
    }
    for name, command in commands.items():
        with started(*command) as (server, port):
            asyncio.run(load(port, WARM_UP))
            before = sum((process := psutil.Process(server.pid)).cpu_times()[:2])
            count = len(timings := asyncio.run(load(port, args.seconds)))
            cpu = 1e6 * (sum(process.cpu_times()[:2]) - before) / count
        print(f"| {name} | {count / args.seconds:,.0f} | {cpu:,.0f} | {percentiles(timings)} |")


async def drained(port: int, due: float, most: float) -> float:
    """When the expired decisions had all been learned."""
    await asyncio.sleep(due - time.time())
    async with Connection(port) as connection:
        while (await connection.call("/health"))["learned"] < EXPIRING:
            if time.time() > due + most:
                raise SystemExit("The backlog outlasted the load; pass more --seconds.")
            await asyncio.sleep(0.1)
    return time.time()


def expiry(folder: str, args: argparse.Namespace) -> None:
    rng, window = random.Random(0), 30
    requests = [visit(rng) for _ in range(EXPIRING)]
    rows, offers = ([request[key] for request in requests] for key in ("context", "actions"))
    with torchcb.Ledger(torchcb.Bandit(), window, folder, explore=0.2) as ledger:
        ids, _ = ledger.act(rows, actions=offers)
        due = ledger.clock + window
        ledger.reward(ids, [float(rng.random() < 0.1) for _ in ids])

    async def watched(port: int) -> tuple[np.ndarray, float]:
        await asyncio.sleep(due - WARM_UP - time.time())
        most = args.seconds
        return await asyncio.gather(load(port, WARM_UP + most), drained(port, due, most))

    with started(*SERVE, folder) as (_, port):
        timings, end = asyncio.run(watched(port))
    during = timings[(timings.sum(1) >= due) & (timings[:, 0] <= end)]
    print("| Expiring | Seconds to learn them | Decisions meanwhile | p50, ms | p99 | Longest |")
    print("|---" * 6 + "|")
    print(f"| {EXPIRING:,} | {end - due:.1f} | {len(during):,} | {percentiles(during)} |")


def memory(folder: str, args: argparse.Namespace) -> None:
    async def send(port: int, process: psutil.Process) -> None:
        rng = random.Random(0)
        async with Connection(port) as connection:
            for made in range(200, args.decisions + 1, 200):
                requests = [visit(rng, users=10**9) for _ in range(200)]
                answers = await connection.call("/decide", requests)
                rewards = [payment(*pair, rng) for pair in zip(requests, answers, strict=True)]
                await connection.call("/reward", rewards)
                if made % (args.decisions // 10) < 200:
                    print(f"| {made:,} | {process.memory_info().rss / 2**20:,.0f} |", flush=True)

    print("| Decisions | Resident MB |\n|---|---|")
    with started(*SERVE, folder, "--window", 5) as (server, port):
        asyncio.run(send(port, psutil.Process(server.pid)))


def main() -> None:
    parts = {part.__name__: part for part in (speed, expiry, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--decisions", type=int, default=10**6)
    parser.add_argument("--folder", help="where to write; by default, with temporary files")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            parts[name](folder, args)
        print()


if __name__ == "__main__":
    main()
