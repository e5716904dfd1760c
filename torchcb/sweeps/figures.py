"""The figure of a sweep's regret curves."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from torchcb.core.files import replacing
from torchcb.sweeps.results import SweepResults
from torchcb.sweeps.statistics import mean_interval

#: Okabe and Ito's colours, which colour-blind readers can tell apart, and dashes for print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,
    "text.usetex": False,
}


def save_regret(results: SweepResults, level: float, note: str) -> None:
    """Write regret.png and regret.pdf, with a panel for each problem."""
    with rc_context(STYLE):
        figure = _draw(results, level, note)
        for kind in ("png", "pdf"):
            with replacing(results.out / f"regret.{kind}") as file:
                figure.savefig(file, format=kind, dpi=200, bbox_inches="tight")


def _draw(results: SweepResults, level: float, note: str) -> Figure:
    count = len(results.problems)
    rows = math.ceil(count / max(4, math.isqrt(count)))
    columns = math.ceil(count / rows)
    width = 4.5 if count == 1 else max(7, 1.75 * columns)
    across = max(1, min(4, int(width * 13 / (max(map(len, results.agents)) + 8))))
    legend = 0.5 + 0.17 * math.ceil(len(results.agents) / across)
    figure = Figure((width, rows * (0.3 + 0.6 * width / columns) + legend), layout="constrained")
    for place, problem in enumerate(results.problems):
        axes = figure.add_subplot(rows, columns, place + 1)
        for number, agent in enumerate(results.agents):
            curves = results[problem, agent]
            band = mean_interval(np.pad(curves.regret, ((0, 0), (1, 0))), level=level)
            rounds, colour = np.append(0, curves.rounds), COLOURS[number % len(COLOURS)]
            axes.plot(rounds, band.mean, DASHES[number % len(DASHES)], color=colour, linewidth=1.2)
            axes.fill_between(rounds, band.low, band.high, color=colour, alpha=0.2, linewidth=0)
        axes.set_title(textwrap.fill(problem, int(13 * width / columns)), fontsize=9)
        axes.set(xlim=(0, rounds[-1]), ylim=(0, None))
        axes.set_xlabel("Round" if place >= count - columns else "")
        axes.set_ylabel("" if place % columns else "Cumulative regret")
        axes.grid(alpha=0.25, linewidth=0.5)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x) if x >= 1 else f"{x:g}")
    figure.align_ylabels()
    figure.legend(
        axes.lines,
        results.agents,
        loc="outside lower center",
        ncols=across,
        frameon=False,
        title=note,
    )
    return figure
