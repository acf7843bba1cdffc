"""Printing. Whatever is printed stays text: never Rich's markup, never a terminal's escapes."""

import codecs
import io
import math
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from posterity.report.terminal import printable, table_lines

_PLAIN_SYMBOLS = {"−": "-", "–": "-", "≤": "<=", "≥": ">=", "→": "->", "∞": "inf", "±": "+/-"}


def tolerate_any_encoding() -> None:
    """Spell out the letters that stdout's encoding lacks, as Windows' code pages lack many."""

    def spelled(error: Any) -> tuple[str, int]:
        letter = error.object[error.start]
        return _PLAIN_SYMBOLS.get(letter, ascii(letter)[1:-1]), error.start + 1

    codecs.register_error("posterity", spelled)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="posterity")


def say(line: str = "") -> None:
    """A line of the result, on stdout."""
    _write(printable(line) + "\n")


def say_wrapped(text: str) -> None:
    for line in textwrap.wrap(text, 100, subsequent_indent="  "):
        say(line)


def note(line: str) -> None:
    """A message, on stderr."""
    print(printable(line), file=sys.stderr)


def print_json(document: Any) -> None:
    from posterity.io.writing import to_json

    _write(to_json(document) + "\n")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> None:
    """The columns named in `numeric` are aligned to the right."""
    print_text("\n".join(table_lines(headers, rows, numeric)))


def print_text(text: str) -> None:
    """Lines in which users' words are already printable."""
    _write(text + "\n")


def _write(text: str) -> None:
    """Flushed, so that a closed pipe or a full disk shows while the command can still answer."""
    print(text, end="", flush=True)


def number(value: float | None) -> str:
    """To four significant figures, or all its whole digits. A dash if there is none."""
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
