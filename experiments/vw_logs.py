"""Read generated logs in Vowpal Wabbit's three forms, beside Vowpal Wabbit learning from them.

python experiments/vw_logs.py [--events N]
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torchcb

ACTIONS = 7


def single_line(rng: random.Random) -> str:
    label = f"{rng.randint(1, ACTIONS)}:{-rng.randint(0, 1)}:{rng.uniform(0.05, 0.9):.6f}"
    words = " ".join(f"w{rng.randrange(5000)}" for _ in range(8))
    return f"{label} |u user=u{rng.randrange(10**5)} age:{rng.random():.3f} |t {words}\n"


def multi_line(rng: random.Random) -> str:
    lines = [f"|a item=i{item} topic=t{item % 9}" for item in rng.sample(range(1000), ACTIONS)]
    played = rng.randrange(ACTIONS)
    lines[played] = f"0:{-rng.randint(0, 1)}:{rng.uniform(0.05, 0.9):.6f} {lines[played]}"
    shared = f"shared |u user=u{rng.randrange(10**5)} age:{rng.random():.3f}"
    return "\n".join([shared, *lines, "", ""])


def dsjson(rng: random.Random) -> str:
    ranks, items = rng.sample(range(1, ACTIONS + 1), ACTIONS), rng.sample(range(1000), ACTIONS)
    event = {
        "_label_cost": -rng.randint(0, 1),
        "_label_probability": 1 / ACTIONS,
        "_label_Action": ranks[0],
        "_labelIndex": ranks[0] - 1,
        "Timestamp": "2024-01-31T12:00:00.0000000Z",
        "a": ranks,
        "c": {
            "u": {"user": f"u{rng.randrange(10**5)}", "age": round(rng.random(), 3)},
            "_multi": [{"a": {"item": f"i{item}", "topic": f"t{item % 9}"}} for item in items],
        },
        "p": [1 / ACTIONS] * ACTIONS,
    }
    return json.dumps(event, separators=(",", ":")) + "\n"


FORMS = {
    "single.vw": (single_line, f"--cb {ACTIONS}"),
    "multi.vw": (multi_line, "--cb_explore_adf"),
    "log.dsjson": (dsjson, "--cb_explore_adf --dsjson"),
}


def seconds(work: Callable[..., object], *arguments: object) -> str:
    """Of the processor, and in brackets of the clock. Vowpal Wabbit parses on a second thread."""
    processor, clock = time.process_time(), time.perf_counter()
    work(*arguments)
    return f"{time.process_time() - processor:.1f} ({time.perf_counter() - clock:.1f})"


def learn(path: Path, options: str) -> None:
    from vowpalwabbit import Workspace

    Workspace(arg_list=[*options.split(), "--data", str(path), "--quiet"]).finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10**6)
    events, read = parser.parse_args().events, torchcb.Log.from_file
    print("| File | MB | Vowpal Wabbit learns | `Log.from_file` |\n|---|---|---|---|")
    for name, (event, options) in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            path, rng = Path(folder, name), random.Random(0)
            with path.open("w") as file:
                file.writelines(event(rng) for _ in range(events))
            times = seconds(learn, path, options), seconds(read, path)
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
