"""Delimited text, such as CSV. DuckDB is the only parser.

Its sniffer is misled by title rows and decimal commas, so the separator is the one under which some
row holds the wanted columns' names.
"""

import codecs
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from posterity._core.errors import InputError
from posterity.io.scans import (
    MAX_TITLE_ROWS,
    Content,
    Database,
    Header,
    Scan,
    find_header,
    name_key,
    quoted,
)

_SEPARATORS = ",;\t| "
_ENCODINGS = ("utf_16", "utf_8", "cp1252")  # the first needs a byte-order mark
_BLOCK = 2**22
_MAX_ROW_BYTES = 2**24
_MAX_COLUMNS = 20_000
_NON_ASCII_LINE = re.compile(rb"[\x80-\xff][^\r\n]{0,999}[\x80-\xbf]*")  # in whole characters
_NOT_CLOSED = (
    "{} has a quote in row {} that does not close at the end of its cell. Close it, or remove it."
)


def scan_text(database: Database, content: Content, name: str, known: Sequence[str]) -> Scan:
    """The rows below the header, which is the row that holds most of the `known` names."""
    database.explain = functools.partial(_fault, name)
    content = as_utf_8(content, name, _tidied)
    header, separator, width = _header(database, content, known)
    if separator == " " and "" in header.names:  # its columns are lined up with runs of spaces
        with content.open() as file:
            content = Content(b"".join(map(_single_spaced, file)))
        header, separator, width = _header(database, content, known)
    header = _uncommented(database, content, header, separator, width, known)

    def select(positions: Sequence[int]) -> str:
        body = _without_quoted_title(database, content, header, separator, width)
        _refuse_open_quote(body, name, separator)
        shift = _has_row_names(database, body, header, separator, width)
        cells = [f"f{at + shift} AS c{place}" for place, at in enumerate(positions)]
        # A cell beyond the last name shows that a stray separator has shifted its row.
        named = max(at for at, text in enumerate(header.names) if text.strip()) + 1
        surplus = ", ".join(f"f{at}" for at in range(named + shift, width))
        rows = _read_csv(
            database.path_of(body), separator, width, f"skip = {header.rows_above + 1}"
        )
        return f"SELECT {', '.join(cells)}, concat({surplus}) AS surplus FROM {rows}"

    return Scan(header.names, select, header.rows_above + 2, separator)


def _fault(name: str, message: str) -> str:
    """What DuckDB's message means, without the row that it quotes."""
    row = re.search(r"Error on Line: (\d+)", message)
    if row and "Expected Number of Columns" in message:
        return (
            f"{name} has more cells than the header in row {row[1]}. Put quotes around a cell with "
            "a separator."
        )
    if row and "unterminated quote" in message:
        return _NOT_CLOSED.format(name, row[1])
    return (
        f"{name} cannot be read{f' at row {row[1]}' if row else ''}. A row may take "
        f"{_MAX_ROW_BYTES >> 20} MiB, and its quotes must close."
    )


def _header(database: Database, content: Content, known: Sequence[str]) -> tuple[Header, str, int]:
    """The header, its separator, and more columns than any of the first rows has."""
    with content.open() as file:
        lines = file.read(_BLOCK).split(b"\n", 2 * MAX_TITLE_ROWS)[: 2 * MAX_TITLE_ROWS]
    lines = [re.sub(rb'"[^"]*"', b"", line) for line in lines]
    path = database.path_of(content)
    found: list[tuple[Header, str, int]] = []
    for separator in _SEPARATORS:
        most = max(line.count(separator.encode()) for line in lines)
        is_settled = separator == " " and any(header.matches > 1 for header, *_ in found)
        if (most and not is_settled) or not found:
            width = min(most, _MAX_COLUMNS) + 3
            first = _first_rows(database, path, separator, width, MAX_TITLE_ROWS + 1)
            header = find_header(first, known)
            found.append((header, separator, width))
            if header.matches > 2:
                break
    return max(found, key=lambda one: (one[0].matches, one[1] != " ", one[0].rank))


def _first_rows(
    database: Database, path: str, separator: str, width: int, count: int
) -> list[list[str]]:
    """Read leniently, since a title is free text."""
    rows = database.rows(
        f"FROM {_read_csv(path, separator, width, 'strict_mode = false')} LIMIT {count}"
    )
    return [[cell for cell in row if cell is not None] for row in rows]


def _uncommented(
    database: Database,
    content: Content,
    header: Header,
    separator: str,
    width: int,
    known: Sequence[str],
) -> Header:
    """Without the "# " that numpy.savetxt puts before the header."""
    first, *others = header.names or [""]
    if first == "#" and separator == " ":  # unless it names a column of row numbers
        rows = _first_rows(database, database.path_of(content), " ", width, header.rows_above + 2)
        return header._replace(names=others) if len(rows[-1]) == len(others) else header
    is_commented = first.startswith("# ") and name_key(first) not in map(name_key, known)
    return header._replace(names=[first[2:], *others]) if is_commented else header


def _has_row_names(
    database: Database, content: Content, header: Header, separator: str, width: int
) -> bool:
    """R's write.table starts each row with a name, for which the header has no cell."""
    first = _first_rows(database, database.path_of(content), separator, width, 2 * MAX_TITLE_ROWS)
    rows = [row for row in first[header.rows_above + 1 :] if len(row) > 1]
    if {len(row) for row in rows} != {len(header.names) + 1}:
        return False
    names = [row[0] for row in rows]
    if len(set(names)) < len(names) or not any(row[-1].strip() for row in rows):
        return False
    # Between commas, a decimal comma in every row would look the same.
    with content.open() as file:
        is_quoted = file.read(1) == b'"' and file.readline() and file.read(1) == b'"'
    is_counted = len(names) > 2 and names == [str(at + 1) for at in range(len(names))]
    return separator != "," or bool(is_quoted) or is_counted


def _without_quoted_title(
    database: Database, content: Content, header: Header, separator: str, width: int
) -> Content:
    """A stray quote in a row that DuckDB skips would hide the rows after it."""
    with content.open() as file:
        if b'"' not in b"".join(file.readline() for _ in range(header.rows_above)):
            return content
        title = _first_rows(
            database, database.path_of(content), separator, width, header.rows_above
        )
        for _ in range(sum(cell.count("\n") for row in title for cell in row)):
            file.readline()
        return Content(b" \n" * header.rows_above + file.read().replace(b"\r\n", b"\n"))


def _read_csv(path: str, separator: str, width: int, options: str) -> str:
    """Every cell as text. One that a short row lacks is NULL."""
    columns = {f"f{at}": "VARCHAR" for at in range(width)}
    return f"""read_csv({path}, columns = {columns}, delim = {quoted(separator)}, quote = '"',
        escape = '"', header = false, auto_detect = false, null_padding = true, nullstr = '\x01',
        parallel = false, compression = 'none', hive_partitioning = false,
        max_line_size = {_MAX_ROW_BYTES}, buffer_size = {2 * _MAX_ROW_BYTES}, {options})"""


def _refuse_open_quote(content: Content, name: str, separator: str) -> None:
    """If the last quote opens a cell, DuckDB drops the rest of the file without a word."""
    quotes, place, line = 0, 0, b""
    with content.open() as file:
        for block in (block for block in _blocks(file) if b'"' in block):
            quotes += block.count(b'"')
            if (at := block.replace(b'""', b"__").rfind(b'"')) >= 0:
                place = file.tell() - len(block) + at
                line = block[block.rfind(b"\n", 0, at) + 1 : at + 2]
        edge = re.escape(separator).encode()
        # Before a separator, it may instead close a cell that ends with one.
        after = b".?" if quotes % 2 else rb'[^%b"\r\n]' % edge
        if re.fullmatch(rb'(.*%b)? ?"+%b' % (edge, after), line, re.DOTALL):
            file.seek(0)
            raise InputError(_NOT_CLOSED.format(name, file.read(place).count(b"\n") + 1))


def as_utf_8(content: Content, name: str, tidy: Callable[[bytes], bytes]) -> Content:
    """The file itself if it needs no decoding and `tidy` changes nothing; or a copy in memory."""
    with content.open() as file:
        encoding = encoding_of(file)
        file.seek(0)
        line_end = b"\r\n" if file.readline(_BLOCK).endswith(b"\r\n") else b"\n"
        try:
            if encoding == "utf_8" and all(
                _is_tidy(block, tidy, line_end) for block in _blocks(file)
            ):
                return content
            file.seek(0)
            copy = io.BytesIO()
            for block in [file.read()] if encoding == "utf_16" else _blocks(file):
                copy.write(tidy(block.decode(encoding).encode()))
        except UnicodeDecodeError as error:
            end = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = _tidied(file.read(end).decode(encoding, "replace").encode()).count(b"\n") + 1
            raise InputError(
                f"{name} has a byte in line {line} that is not text. Correct it, or save the file "
                "as UTF-8, UTF-16 or Windows-1252."
            ) from None
    return Content(copy.getvalue())


def encoding_of(file: IO[bytes]) -> str:
    """Judged where ASCII first ends, so that one bad byte later on cannot garble all the rest."""
    block = next((block for block in _blocks(file) if not block.isascii()), b"")
    if not (line := _NON_ASCII_LINE.search(block)):
        return "utf_8"
    from charset_normalizer import from_bytes

    sample = block[:2] if line.start() == 0 and block[0] >= 0xFE else line[0]
    matches = from_bytes(sample, cp_isolation=list(_ENCODINGS), threshold=float("inf"))
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The whole file, in pieces that end with a line."""
    file.seek(0)
    return iter(lambda: file.read(_BLOCK) + file.readline(), b"")


def _is_tidy(block: bytes, tidy: Callable[[bytes], bytes], line_end: bytes) -> bool:
    block.decode()
    tidied = tidy(block)
    if line_end == b"\n":
        return block == tidied
    return block == tidied.replace(b"\n", line_end)  # DuckDB reads either, if it is used throughout


def _tidied(block: bytes) -> bytes:
    """Text that DuckDB reads row for row: with one kind of line end, and quotes as it expects."""
    block = block.replace(b"\0", b"")
    if b"\r" in block:
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b'"' in block and b'  "' in block:
        block = re.sub(rb'(?m)(^|[,;\t|]) {2,}"', rb'\1"', block)
    if b"\\" in block and re.search(rb'\\"\w', block):  # R's write.table escapes a quote so
        block = block.replace(b'\\"', b'""')
    if block[-8:].rstrip().endswith(b"\n```"):
        block = block.rstrip().removesuffix(b"```")
    # DuckDB skips an empty line, which would put out the numbers of the rows after it.
    if block.startswith((b"\n", codecs.BOM_UTF8 + b"\n")):
        block = b" " + block.removeprefix(codecs.BOM_UTF8)
    while b"\n\n" in block:
        block = block.replace(b"\n\n", b"\n \n")
    return block


def _single_spaced(line: bytes) -> bytes:
    return (b" ".join(re.findall(rb'(?:"[^"]*"|\S)+', line)) or b" ") + b"\n"
