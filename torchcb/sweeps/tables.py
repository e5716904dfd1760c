"""Rows of text as a table for the terminal, Markdown or LaTeX. Names stay text in each."""

import re
import textwrap
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

#: The first two columns hold names, and the others numbers.
NAMES = 2
LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After the \\ that ends a row, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}
#: pdflatex stops at a Greek letter in text.
GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
LATEX |= {
    letter: f"$\\{name}$"
    for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", GREEK.split(), strict=True)
}


def plain(rows: Rows, caption: str) -> str:
    lines = ["  ".join(row).rstrip() for row in _padded(rows)]
    return "\n".join([*lines, "", textwrap.fill(caption, 100)])


def markdown(rows: Rows, caption: str) -> str:
    header, *body = _padded([[_markdown(cell) for cell in row] for row in rows])
    rule = [
        (":" if column >= NAMES else "").rjust(max(2, len(cell)), "-")
        for column, cell in enumerate(header)
    ]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([*lines, "", _markdown(caption), ""])


def latex(rows: Rows, caption: str) -> str:
    """A table environment, for the booktabs package."""
    escape = str.maketrans(LATEX)
    cells = [[cell.translate(escape) for cell in row] for row in rows]
    for row in cells:
        row[NAMES:] = [number.replace("-", "$-$") for number in row[NAMES:]]
    header, *body = (" & ".join(row) + r" \\" for row in _padded(cells))
    columns = "l" * NAMES + "r" * (len(rows[0]) - NAMES)
    lines = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines += [header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, rf"\caption{{{caption.translate(escape)}}}", r"\end{table}", ""])


def csv_text(name: str) -> str:
    """A name that a spreadsheet will not take for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _padded(rows: Rows) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(widths[i]) if i < NAMES else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ]
        for row in rows
    ]
