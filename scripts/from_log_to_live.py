"""The whole way: a past log, a warm start, evaluation, serving, late rewards, evaluation again."""

import csv
import tempfile
from pathlib import Path

import numpy as np

import torchcb

OFFERS, HOUR = ["discount", "free_shipping", "gift"], 3600
rng = np.random.default_rng(0)


def visitors(count: int) -> list[dict]:
    ages, devices = rng.integers(18, 70, count), rng.choice(["phone", "laptop"], count)
    return [{"age": age, "device": device} for age, device in zip(ages, devices, strict=True)]


def buys(visitor: dict, offer: str) -> bool:
    """The world, which the agent never sees."""
    if visitor["device"] == "phone":
        liked = "free_shipping"
    else:
        liked = "discount" if visitor["age"] < 40 else "gift"
    return rng.random() < (0.3 if offer == liked else 0.1)


def write_past_log(path: Path) -> None:
    """Stands for your own log. Its policy mostly gave a discount."""
    chances = [0.6, 0.2, 0.2]
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["timestamp", "age", "device", "offer", "bought", "propensity"])
        for second, visitor in enumerate(visitors(10_000)):
            offer = OFFERS[index := rng.choice(3, p=chances)]
            bought = int(buys(visitor, offer))
            rows.writerow([second, *visitor.values(), offer, bought, chances[index]])


def main(folder: Path) -> None:
    write_past_log(folder / "past.csv")
    log = torchcb.Log.from_file(
        folder / "past.csv", action="offer", reward="bought", standardize=True
    )

    # Learn from the earlier half, and judge on the later. The floor keeps the next log useful.
    earlier, later = log.split(0.5)
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(log.spec), floor=0.05)
    torchcb.warm_start(agent, earlier)
    print("The new agent, on the past log:", torchcb.evaluate(later, agent), sep="\n\n")

    # Serve for a day. A purchase is reported an hour late, and silence never is.
    torchcb.Ledger(agent, window=2 * HOUR, folder=folder / "live").close()
    purchases: list[str] = []
    for hour in range(24):
        with torchcb.Ledger.load(folder / "live") as ledger:  # a restart loses nothing
            ledger.reward(purchases, [1] * len(purchases), now=hour * HOUR)
            schema, rows = ledger.agent.schema, visitors(400)
            ids, decision = ledger.act(schema.encode(rows), now=hour * HOUR)
        shown = zip(ids, rows, schema.names(decision.action), strict=True)
        purchases = [id for id, visitor, offer in shown if buys(visitor, offer)]

    # The live agent is now the logging policy. Would the old policy have done better?
    live = torchcb.Log.from_file(folder / "live" / "log.jsonl")
    old = torchcb.evaluate(live, [0.6, 0.2, 0.2])
    print("\nThe old policy, on the live log:", old, sep="\n\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
