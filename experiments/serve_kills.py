"""Does torchcb serve, killed again and again under load, keep and learn once all that it answered?

python experiments/serve_kills.py

Clients decide under their own ids, and post a click and a purchase for each decision. The server
gets SIGKILL at a random moment, and the same command starts it again. Each client then repeats its
last answered request, and the one that was cut short.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.traffic import SERVE, Connection, started, visit

import torchcb

#: Any sum of these says which of them are in it, and whether one is there twice.
EVENTS = {"click": 1, "purchase": 4}


class Clients:
    def __init__(self, count: int, rng: random.Random) -> None:
        self.rng, self.recent = rng, [[] for _ in range(count)]
        self.answers: dict[str, dict] = {}
        self.paid: set[tuple[str, str]] = set()
        self.changed = self.retries = 0

    async def run(self, port: int, recent: list[dict], end: float) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            async with Connection(port) as connection:
                for request in recent:
                    await self.send(connection, request)
                while time.monotonic() < end:
                    recent[:] = [*recent[-1:], visit(self.rng) | {"id": str(uuid.uuid4())}]
                    await self.send(connection, recent[-1])

    async def send(self, connection: Connection, request: dict) -> None:
        answer, id = await connection.call("/decide", request), request["id"]
        self.retries += id in self.answers
        self.changed += self.answers.setdefault(id, answer) != answer
        for event, reward in EVENTS.items():
            body = {"id": id, "event": event, "reward": reward}
            if (await connection.call("/reward", body))["counted"]:
                self.paid.add((id, event))

    async def until_killed(self, server, port: int) -> None:
        asyncio.get_running_loop().call_later(self.rng.uniform(0.2, 3), server.kill)
        end = time.monotonic() + 10
        await asyncio.gather(*(self.run(port, recent, end) for recent in self.recent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    clients = Clients(32, random.Random(args.seed))
    with tempfile.TemporaryDirectory() as folder:
        # Checkpoints are made frequent, so that some kills fall within one.
        torchcb.Ledger(torchcb.Bandit(), 0.5, folder, checkpoint_every=0.3, explore=0.1).close()
        for _ in range(args.kills):
            with started(*SERVE, folder) as (server, port):
                asyncio.run(clients.until_killed(server, port))
        time.sleep(0.5)
        with torchcb.Ledger.load(folder) as ledger:
            ledger.advance()
        lines = list(map(json.loads, Path(folder, "log.jsonl").read_text().splitlines()))
    logged = {line["id"]: line for line in lines}
    kept = {
        id
        for id, answer in clients.answers.items()
        if id in logged and [id, logged[id]["name"], logged[id]["propensity"]] == [*answer.values()]
    }
    sums = Counter(line["reward"] for line in lines)
    faults = {
        "Decisions lost": len(clients.answers) - len(kept),
        "Rewards lost": sum(
            id not in kept or not int(logged[id]["reward"]) & EVENTS[event]
            for id, event in clients.paid
        ),
        "Retries answered otherwise": clients.changed,
        "Counted or logged twice": sum(n for total, n in sums.items() if total not in (0, 1, 4, 5))
        + len(lines)
        - len(logged),
        "Learned, less logged": ledger.agent.learned - len(logged),
    }
    done = {"Decisions": len(clients.answers), "Rewards": len(clients.paid)}
    table = {"Kills": args.kills} | done | {"Retries": clients.retries} | faults
    print(f"| {' | '.join(table)} |\n{'|---' * len(table)}|")
    print(f"| {' | '.join(f'{count:,}' for count in table.values())} |")
    if any(faults.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
