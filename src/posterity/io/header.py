"""The rows of a text table. Its header is the row that holds the wanted columns' names."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from posterity._core.errors import InputError

SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 100
_MOST_BYTES = 2**20  # searched for the header


class Header(NamedTuple):
    names: list[str]
    separator: str
    rows_above: int


def positions_of(
    names: Sequence[Any], required: Sequence[str], optional: Sequence[str], source: str
) -> dict[str, int]:
    """Where each wanted column is. Letter case, spaces, hyphens and underscores do not count."""
    positions = {}
    for wanted in (*required, *optional):
        found = [at for at, name in enumerate(names) if _key(name) == _key(wanted)]
        if len(found) > 1:
            found = [at for at in found if names[at] == wanted] or found
        if len(found) > 1:
            raise InputError(f"{source} has {len(found)} columns named {wanted!r}. Keep one.")
        if found:
            positions[wanted] = found[0]
    if missing := [name for name in required if name not in positions]:
        shown = ", ".join(repr(str(name)[:40]) for name in names[:20]) or "none"
        raise InputError(
            f"{source} has no column {' or '.join(map(repr, missing))}. It needs a header row "
            f"with {', '.join(required)}; its columns are: {shown}."
        )
    return positions


def find_header(file: Path, required: Sequence[str]) -> Header:
    """The first row that holds the most of the required names, under any separator."""
    with file.open(encoding="utf-8-sig", newline="") as text:
        lines = io.StringIO(text.read(_MOST_BYTES), newline="").readlines()
    wanted = set(map(_key, required))
    rows = []
    for separator in SEPARATORS:
        records = _records(lines, separator)
        with contextlib.suppress(csv.Error):  # under the wrong separator, a quote may never close
            for above, names in enumerate(itertools.islice(records, MAX_TITLE_ROWS + 1)):
                rows.append(Header(names, separator, above))
    return max(
        rows,
        key=lambda row: (len(wanted & set(map(_key, row.names))), -row.rows_above, len(row.names)),
        default=Header([], ",", 0),
    )


def row_numbers(file: Path, header: Header) -> Iterator[int]:
    """A spreadsheet's number for each row that DuckDB reads, which leaves out empty lines."""
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
        for number, cells in enumerate(_records(text, header.separator), 1):
            if cells and number > header.rows_above + 1:
                yield number


def check_quotes(file: Path, header: Header, source: str) -> None:
    """Refuse a quote that is left open: DuckDB would drop the rows after it without a word."""
    with file.open("rb") as data:
        if not any(b'"' in block for block in iter(lambda: data.read(_MOST_BYTES), b"")):
            return
    with file.open(encoding="utf-8-sig", newline="") as text:
        row = len(list(itertools.islice(_records(text, header.separator), header.rows_above + 1)))
        try:
            for _ in _records(text, header.separator, strict=True):
                row += 1
        except csv.Error:
            raise InputError(
                f"{source} has a quote in row {row + 1} that does not close at the end of its "
                "cell. Close it, or remove it."
            ) from None


def _records(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _key(name: Any) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()
