"""A table of means for a paper."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from posterity.report.terminal import printable

_COMMANDS = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # or, at the start of a row, it is an option of the line before
    "*": "{*}",
}
_ESCAPES = str.maketrans(_COMMANDS | {sign: f"\\{sign}" for sign in "#$%&_{}"})


class Cell(NamedTuple):
    mean: float
    se: float
    is_best: bool
    may_be_best: bool


def escaped(text: object) -> str:
    """Users' text as it is, never as commands or ligatures."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_ESCAPES))


def mean_and_error(mean: float, se: float) -> tuple[str, str | None]:
    """To two significant figures of the error, and at most six of the mean. None is no error."""
    se = 0.0 if se < 1e-9 * abs(mean) else se  # only rounding
    size = math.floor(math.log10(abs(mean))) if mean and math.isfinite(mean) else 0
    places = min(1 - math.floor(math.log10(se)), 5 - size) if 0 < se < math.inf else 2 - size
    places = max(places, 0) if mean or se > 0 else 0
    return f"{mean:z,.{places}f}", None if math.isnan(se) else f"{se:,.{places}f}"


def table(corner: str, rows: Mapping[str, Mapping[str, Cell]], notes: list[str]) -> str:
    """A `tabular` for the package booktabs, with `notes` as comments."""
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    body = [
        [escaped(name), *(_cell(row[column]) if column in row else "--" for column in columns)]
        for name, row in rows.items()
    ]
    header, *lines = (
        " & ".join(cells) + r" \\" for cells in [map(escaped, [corner, *columns]), *body]
    )
    comments = [f"% {printable(note)}" for note in [*notes, r"It needs \usepackage{booktabs}."]]
    top = [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*comments, *top, *lines, r"\bottomrule", r"\end{tabular}", ""])


def _cell(cell: Cell) -> str:
    mean, se = mean_and_error(cell.mean, cell.se)
    if cell.is_best or cell.may_be_best:
        mean = rf"\{'mathbf' if cell.is_best else 'underline'}{{{mean}}}"
    return (f"${mean}$" if se is None else rf"${mean} \pm {se}$").replace(",", "{,}")
