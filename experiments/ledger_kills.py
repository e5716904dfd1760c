"""Does a ledger that is killed at random moments keep, and learn once, all that it acknowledged?

python experiments/ledger_kills.py

A worker loads the ledger and serves, and reports each call that returned through a pipe. It gets
SIGKILL at a random moment, which may fall in its loading, and a new worker takes over. After one
kill in five the checkpoint is replaced by the previous one. Half of the kills are of a ledger that
holds its rewards, and half of one that learns at once.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

import torchcb

SPEC, WINDOW, DEFAULT = torchcb.Spec(4, 3), 5, -1.0


class Witness(torchcb.SquareCB):
    """Keeps in its state the round and the reward of every decision that it learns from."""

    def __init__(self) -> None:
        super().__init__(torchcb.oracles.Ridge(SPEC))
        self.register_resizable("lessons", torch.empty(0, 2, dtype=torch.float64))

    def update(self, decision: torchcb.Decision, reward: Tensor) -> None:
        super().update(decision, reward)
        lessons = torch.stack([decision.context.round.double(), reward], 1)
        self.lessons: Tensor = torch.cat([self.lessons, lessons])


def serve(folder: Path, pipe: int, rng: random.Random) -> NoReturn:
    def report(*message: Any) -> None:
        os.write(pipe, json.dumps(message).encode() + b"\n")  # short, and so atomic

    ledger, recent = torchcb.Ledger.load(folder, Witness()), []
    now = max(0.0, ledger.clock)
    while True:
        now += rng.random()
        ids, decision = ledger.act(torch.randn(rng.randint(1, 20), SPEC.size), now=now)
        report("decided", dict(zip(ids, decision.context.round.tolist(), strict=True)))
        recent = (recent + ids)[-120:]
        ids = rng.choices(recent, k=10)  # some are repeats, and some too late
        rewards = [rng.random() for _ in ids]
        counted = ledger.reward(ids, rewards, now=now)
        report("paid", {id: r for id, r, ok in zip(ids, rewards, counted, strict=True) if ok})


def serve_until_killed(folder: Path, rng: random.Random) -> list[Any]:
    """What a worker reported before its death."""
    (reading, writing), seed = os.pipe(), rng.getrandbits(32)
    if not (worker := os.fork()):
        try:
            torch.manual_seed(seed)
            serve(folder, writing, random.Random(seed))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    (killer := threading.Timer(rng.uniform(0, 0.6), os.kill, (worker, signal.SIGKILL))).start()
    with open(reading) as pipe:
        reports = [json.loads(line) for line in pipe]
    killer.join()
    if os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) != -signal.SIGKILL:
        raise SystemExit("A worker failed.")
    return reports


def trial(folder: Path, kills: int, hold: bool, rng: random.Random) -> Counter[str]:
    torchcb.Ledger(Witness(), WINDOW, folder, DEFAULT, hold, checkpoint_every=0.05).close()
    acknowledged: dict[str, dict[str, float]] = {"decided": {}, "paid": {}}
    for _ in range(kills):
        for kind, values in serve_until_killed(folder, rng):
            acknowledged[kind] |= values
        if rng.random() < 0.2 and (folder / "previous.pt").exists():
            (folder / "previous.pt").replace(folder / "checkpoint.pt")
    with torchcb.Ledger.load(folder, agent := Witness()) as ledger:
        ledger.advance(max(0.0, ledger.clock) + WINDOW)
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    logged, lessons = {line["id"]: line for line in lines}, agent.lessons.tolist()
    learned, (decided, paid) = dict(lessons), acknowledged.values()
    kept = {id for id, round in decided.items() if id in logged and round in learned}
    return Counter(
        {
            "Kills": kills,
            "Decisions acknowledged": len(decided),
            "Rewards acknowledged": len(paid),
            "Decisions lost": len(decided) - len(kept),
            "Rewards lost": sum(
                id not in kept or not reward == logged[id]["reward"] == learned[decided[id]]
                for id, reward in paid.items()
            ),
            "Learned twice": len(lessons) - len(learned),
            "Logged twice": len(lines) - len(logged),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rng, total = random.Random(args.seed), Counter[str]()
    for hold, kills in ((True, args.kills - args.kills // 2), (False, args.kills // 2)):
        with tempfile.TemporaryDirectory() as folder:
            total.update(trial(Path(folder), kills, hold, rng))
    print(f"| {' | '.join(total)} |\n{'|---' * len(total)}|")
    print(f"| {' | '.join(f'{count:,}' for count in total.values())} |")
    if any(list(total.values())[3:]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
