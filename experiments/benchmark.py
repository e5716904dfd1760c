"""How long does everything take?

python experiments/benchmark.py
python experiments/benchmark.py peers startup
python experiments/benchmark.py rows train --only LinUCB Kernel
"""

import argparse
import platform
import time
from pathlib import Path

import torch
from benchmarks import files, peers, playing, startup
from benchmarks.options import Options

SECTIONS = {
    "peers": peers.one_decision,
    "tables": peers.default_agent,
    "startup": startup.startup,
    "rows": playing.one_row,
    "batches": playing.batches,
    "train": playing.train,
    "envs": playing.environments,
    "readers": files.readers,
    "logs": files.logs,
    "estimators": files.formulas,
}


def main() -> None:
    listing = "\n".join(f"  {name:12}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nsections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="by default, all of them")
    add("--only", nargs="+", default=(), metavar="SUBJECT", help="time these subjects alone")
    add("--scale", type=float, default=1.0, help="multiplies the rounds, rows and repeats")
    add("--patience", type=float, default=1.0, help="multiplies the time that a cell may take")
    add("--workers", type=int, default=2, help="the cells of a grid that run at once")
    add("--tables", nargs="+", default=(), type=Path, metavar="FILE", help="in place of digits")
    arguments = vars(parser.parse_args())
    sections, options = arguments.pop("sections") or SECTIONS, Options(**arguments)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"expected sections among {', '.join(SECTIONS)}, got {', '.join(unknown)}")

    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, one thread.")
    start = time.perf_counter()
    for name in sections:
        SECTIONS[name](options)
    print(f"\nThis took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
