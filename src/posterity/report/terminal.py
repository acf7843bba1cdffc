"""Text for a terminal. Users' words stay text: never Rich's markup, never a terminal's escapes."""

import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Sequence

_WIDTH = 96
_WIDEST = 10_000  # a table keeps its own width, so that no number is cut or folded


def printable(text: object) -> str:
    """With control characters written out, as in a Python string."""
    return "".join(
        repr(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cf", "Cs") else letter
        for letter in str(text)
    )


def wrapped(sentences: Iterable[str], bullet: str = "") -> list[str]:
    """As lines, each sentence starting one."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, initial_indent=bullet, subsequent_indent="  ", break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]


def table_lines(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> list[str]:
    """The columns named in `numeric` are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), justify="right" if header in numeric else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_WIDEST, color_system=None, force_jupyter=False)
    with console.capture() as drawn:
        console.print(table)
    return [line.rstrip() for line in drawn.get().splitlines()]


def paragraphs(*parts: list[str]) -> str:
    """Lines, with a blank one between the parts that have any."""
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
