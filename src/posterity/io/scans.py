"""What the readers of all formats share: the database, and the search for columns by name.

Columns enter SQL by position, and text through `quoted`, so nothing of the user's becomes a query.
"""

import contextlib
import datetime
import glob
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from posterity._core.errors import InputError

Result = TypeVar("Result")

MAX_TITLE_ROWS = 100
_SECONDS_BETWEEN_CHECKS = 0.1
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # private data is never spilled to disk
}


class Content(NamedTuple):
    """A file's bytes: on disk, or in memory once they have been unpacked or decoded."""

    place: Path | bytes

    def open(self) -> IO[bytes]:
        return self.place.open("rb") if isinstance(self.place, Path) else io.BytesIO(self.place)


class Database:
    """A DuckDB connection in memory, which never reaches the network or writes a file."""

    def __init__(self) -> None:
        import duckdb

        # DuckDB's messages may quote whole rows, so a format's reader says what they mean.
        self.explain: Callable[[str], str | None] = lambda message: None
        self.connection = duckdb.connect(config=_OFFLINE)
        # In a notebook without ipywidgets the bar is off already, and setting it is an error.
        if self.connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][
            0
        ]:
            self.connection.execute("SET enable_progress_bar = false")
        # It would work out for every cell what a CASE asks of only a few.
        self.connection.execute("SET disabled_optimizers = 'common_subexpressions'")
        self._worker = ThreadPoolExecutor(1)

    def rows(self, query: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._run(lambda: self.connection.execute(query, parameters).fetchall())

    def array(self, query: str) -> np.ndarray:
        """The only column of a query's result."""
        [column] = self._run(lambda: self.connection.execute(query).fetchnumpy()).values()
        return np.asarray(column)

    def _run(self, query: Callable[[], Result]) -> Result:
        """In another thread, since DuckDB looks for Ctrl-C only between batches of rows."""
        running = self._worker.submit(query)
        try:
            while not wait([running], _SECONDS_BETWEEN_CHECKS).done:  # Windows needs a timeout
                pass
        finally:
            while not running.done():
                self.connection.interrupt()
                wait([running], _SECONDS_BETWEEN_CHECKS)
        return running.result()

    def close(self) -> None:
        self.connection.interrupt()
        self._worker.shutdown()
        self.connection.close()

    def path_of(self, content: Content) -> str:
        """SQL for the path by which DuckDB reads this content."""
        if isinstance(content.place, Path):
            return quoted(glob.escape(str(content.place)))
        from fsspec import AbstractFileSystem

        scheme = f"content{len(self.connection.list_filesystems())}"

        class Memory(AbstractFileSystem):
            protocol = scheme
            cachable = False

            def info(self, path: str, **_: Any) -> dict[str, Any]:
                return {"name": path, "size": content.open().seek(0, io.SEEK_END), "type": "file"}

            def modified(self, path: str) -> datetime.datetime:
                return datetime.datetime.now()

            def _open(self, *_: Any, **__: Any) -> IO[bytes]:
                return content.open()

        self.connection.register_filesystem(Memory())
        return f"'{scheme}://table'"


class Scan(NamedTuple):
    """What the reader of a format has found, before it reads the rows.

    `select` gives a query for the columns at some places, as c0, c1, …. It may add `c0_codes` for
    the codes behind value labels, and `surplus` for text beyond the header's last column.
    """

    names: Sequence[Any]
    select: Callable[[Sequence[int]], str]
    first_row: int = 1  # its number, as a spreadsheet shows it
    separator: str | None = None
    has_sheets: bool = False
    value_labels: Mapping[str, Mapping[Any, str]] = {}  # by the name of the column


class Header(NamedTuple):
    names: list[str]
    rows_above: int
    matches: int  # how many of the wanted names it holds

    @property
    def rank(self) -> tuple[int, bool, int, int]:
        is_title = sum(bool(name.strip()) for name in self.names) < 2
        return self.matches, not is_title, -self.rows_above, len(self.names)


def find_header(rows: Iterable[Sequence[Any]], known: Sequence[str]) -> Header:
    """The first row that holds the most of the known names."""
    wanted = set(map(name_key, known))
    headers = (
        Header(list(map(str, row)), above, len(wanted & set(map(name_key, row))))
        for above, row in enumerate(rows)
        if any(str(cell).strip() for cell in row)
    )
    return max(headers, key=lambda header: header.rank, default=Header([], 0, 0))


def positions_of(
    names: Sequence[Any], required: Sequence[str], optional: Sequence[str], source: str
) -> dict[str, int]:
    """Where each wanted column is. Letter case, spaces, hyphens and underscores do not count."""
    positions = {}
    for wanted in (*required, *optional):
        found = [at for at, name in enumerate(names) if name_key(name) == name_key(wanted)]
        if len(found) > 1:
            found = [at for at in found if names[at] == wanted] or found
        if len(found) > 1:
            raise InputError(f"{source} has {len(found)} columns named {wanted!r}. Keep one.")
        if found:
            positions[wanted] = found[0]
    if missing := [name for name in required if name not in positions]:
        shown = ", ".join(repr(str(name)[:40]) for name in names[:20]) or "none"
        is_data = any(re.fullmatch(r"[-+]?\d[\d.,:/ -]*", str(name).strip()) for name in names)
        found_instead = f"its columns are: {shown}"
        if is_data and not positions:  # someone's record, which must not be quoted
            found_instead = "its first row seems to hold data"
        raise InputError(
            f"{source} has no column {' or '.join(map(repr, missing))}. It needs a header row "
            f"with {', '.join(required)}; {found_instead}."
        )
    return positions


def name_key(name: Any) -> str:
    """What the spellings of a column's name share."""
    return re.sub(r"[\s_\ufeff-]", "", str(name)).casefold()


def quoted(text: str) -> str:
    """Text as an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


@contextlib.contextmanager
def unless_damaged(name: str, kind: str) -> Iterator[None]:
    """Around a library's reading of a file of this `kind`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception:  # damage shows as almost any error, whose message may quote the data
        raise InputError(
            f"{name} cannot be read as {kind}: it is damaged, cut short or locked by a password. "
            "Save it again."
        ) from None
