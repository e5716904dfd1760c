"""torchcb report"""

from argparse import ArgumentParser
from pathlib import Path

from torchcb.sweeps.reporting import FILES
from torchcb.training import report


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(
        prog="torchcb report",
        description=f"Print a sweep's table, and write {', '.join(FILES)} into its folder.",
    )
    add = parser.add_argument
    add("out", metavar="DIR", help="the sweep's folder")
    add("--baseline", metavar="AGENT", help="for paired differences; by default, the first agent")
    add("--level", type=float, default=0.95, help="of bands and intervals; by default, 0.95")
    options = parser.parse_args(arguments)
    print(report(options.out, options.baseline, options.level))
    print(f"\nWrote {', '.join(FILES)} in {Path(options.out)}")
