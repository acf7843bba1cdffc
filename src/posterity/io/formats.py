"""The formats in which a table may come. Each is known by its first bytes, and read by a library.

| Format | Library |
|---|---|
| Delimited text, JSON, Parquet | DuckDB |
| Excel and OpenDocument | python-calamine |
| Stata, SPSS and SAS | pyreadstat |
| gzip, bzip2, xz and zip, around any of those | Python's own |
"""

import base64
import bz2
import codecs
import functools
import glob
import gzip
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from posterity._core.errors import InputError
from posterity.io.columns import natural_order
from posterity.io.delimited import as_utf_8, scan_text
from posterity.io.files import readable_file, user_path
from posterity.io.frames import scan_statistical
from posterity.io.scans import Content, Database, Scan, quoted, unless_damaged
from posterity.io.workbooks import check_extents, scan_workbook

MAX_UNPACKED = 2**30  # bytes

_READABLE = "CSV or other delimited text, Excel, Stata, SPSS, SAS, Parquet or JSON Lines"
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_STATISTICAL = {  # pyreadstat's name for the format, by first bytes or else by suffix
    b"<stata_dta>": "dta",
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"HEADER RECORD*******LIB": "xport",
    bytes(12) + b"\xc2\xea\x81\x60": "sas7bdat",
}
_STATISTICAL_SUFFIXES = {".dta": "dta", ".por": "por"}
_UNREADABLE = {
    b"ARROW1": "an Arrow or Feather file",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 5.0 MAT": "a MATLAB file",
    b"MATLAB 7.3 MAT": "a MATLAB file",
    b"SQLite format": "an SQLite database",
    b"%PDF": "a PDF",
    b"\x93NUMPY": "a NumPy array",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"RDX2\n": "an R data file",
    b"RDX3\n": "an R data file",
    b"X\n\0\0": "an R data file",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!": "a RAR archive",
    b"<?xml": "an XML file",
    b"<!DOCTYPE": "an HTML page",
    b"<html": "an HTML page",
    b"<table": "an HTML page",
}
_TABLE_SUFFIXES = r"[ct]sv|xls[xmb]?|ods|dta|z?sav|por|xpt|sas7bdat|parquet|parq|pqt?|jsonl|ndjson"
_TABLE_NAME = re.compile(rf"\.({_TABLE_SUFFIXES})(\.gz)?$", re.I)
_DATA_FILE_NAME = re.compile(
    rf"\.({_TABLE_SUFFIXES}|txt|text|dat|tab|psv|json|gz|bz2|xz|zip|np[yz]"
    r"|feather|arrow|h5|hdf5|mat|pkl|pickle|rds|rdata|db|sqlite|toml)$",
    re.I,
)
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_MAX_PACKINGS = 2
_PER_DAY = {"SECOND": 86400, "MILLI": 86400e3, "MICRO": 86400e6, "NANO": 86400e9}


def scan_path(
    database: Database,
    name: str,
    required: Sequence[str],
    optional: Sequence[str],
    sheet: str | int | None,
) -> Scan:
    """A file of any format, or a folder or glob of Parquet parts."""
    if parts := _parquet_parts(name):
        paths = ", ".join(database.path_of(Content(part)) for part in parts)
        # A folder such as arm=drug holds a column's value, unless all the parts lie within it.
        return _scan_parquet(database, f"[{paths}]", "=" in _folders_within(name, parts))
    content, inner = Content(readable_file(name)), PurePath(name)
    for _ in range(_MAX_PACKINGS + 1):
        with content.open() as file:
            start = file.read(1024)
        if unpack := _by_first_bytes(_COMPRESSED, start):
            content, inner = _unpacked(content, name, unpack), PurePath(inner.stem)
        elif start.startswith(b"PK\3\4") and (member := _zipped_table(content, name, inner, sheet)):
            content = _unpacked(content, name, functools.partial(_open_member, member))
            inner, sheet = PurePath(member), None if sheet == member else sheet
        else:
            break
    else:
        raise InputError(f"{name} holds archives within archives. Unpack it.")

    suffix = inner.suffix.lower()
    if start.startswith(b"PAR1"):
        return _scan_parquet(database, database.path_of(content), False)
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return scan_workbook(database, content, name, required, optional, sheet)
    if kind := _by_first_bytes(_STATISTICAL, start) or _STATISTICAL_SUFFIXES.get(suffix):
        return scan_statistical(database, content, name, kind)
    if kind := _by_first_bytes(_UNREADABLE, start) or _unknown_binary(start, suffix):
        raise _unreadable(name, kind)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(
        rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', start
    ):
        return _scan_json(database, content, name)
    return scan_text(database, content, name, [*required, *optional])


def has_data_suffix(name: str) -> bool:
    """Whether it ends as a data file does, and so is not the `module.name` of a Python object."""
    return bool(_DATA_FILE_NAME.search(name))


def _by_first_bytes(kinds: Mapping[bytes, Any], start: bytes) -> Any:
    return next((kind for first, kind in kinds.items() if start.startswith(first)), None)


def _unknown_binary(start: bytes, suffix: str) -> str | None:
    is_utf_16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    if start[257:262] == b"ustar":
        return "a tar archive"
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", start)) > 2 and not is_utf_16:
        return f"a binary {suffix} file" if suffix else "a binary file"
    return None


def _unreadable(name: str, kind: str) -> InputError:
    return InputError(f"{name} is {kind}, which posterity does not read. Save it as {_READABLE}.")


# Archives


def _unpacked(content: Content, name: str, unpack: Callable[[IO[bytes]], Any]) -> Content:
    """In memory, so that no copy of private data is left on disk."""
    with unless_damaged(name, "an archive"), content.open() as packed, unpack(packed) as file:
        size = 0
        while block := file.read(2**22):  # measured first, since a stated size may be false
            size += len(block)
            _check_unpacked_size(name, size)
        file.seek(0)
        return Content(file.read())


def _open_member(member: str, archive: IO[bytes]) -> IO[bytes]:
    return zipfile.ZipFile(archive).open(member)


def _check_unpacked_size(name: str, size: int) -> None:
    if size > MAX_UNPACKED:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED / 2**30:g} GiB. Give the "
            "table as a plain CSV or Parquet file, which has no limit."
        )


def _zipped_table(
    content: Content, name: str, inner: PurePath, sheet: str | int | None
) -> str | None:
    """The name of the table in a zip archive, or None if the archive is itself a workbook."""
    with (
        unless_damaged(name, "an archive"),
        content.open() as file,
        zipfile.ZipFile(file) as archive,
    ):
        _check_unpacked_size(name, sum(member.file_size for member in archive.infolist()))
        members = [path for path in archive.namelist() if not re.search(r"(^|/)(\.|__|$)", path)]
        if _WORKBOOK_PARTS & set(members):
            check_extents(name, archive)
            return None
    if inner.suffix.lower() in (".npz", ".docx", ".pptx", ".numbers"):
        raise _unreadable(name, f"a {inner.suffix} file")
    if sheet in members:
        return str(sheet)
    tables = [path for path in members if _TABLE_NAME.search(path)]
    tables = tables or [path for path in members if "readme" not in path.lower()]
    if len(tables) != 1:
        raise InputError(
            f"{name} holds {len(tables)} files that may be tables: {tables[:10]}. Name one with "
            "--sheet (sheet in Python)."
        )
    return tables[0]


# Parquet and JSON


def _parquet_parts(name: str) -> list[Path]:
    """The parts in a folder or matching a glob, in order. There are none if it names one file."""
    path = user_path(name).absolute()
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        if (path / "_delta_log").exists():  # it keeps the parts of deleted rows too
            raise _unreadable(name, "a Delta Lake table")
        pattern = f"{glob.escape(str(path))}/**"
    elif not os.path.exists(path) and re.search(r"[*?[]", name):  # noqa: PTH110
        pattern = os.path.join(glob.escape(str(Path.cwd())), user_path(name))  # noqa: PTH118
    else:
        return []
    parts = []
    for file in filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207
        if not file.name.startswith("_") and "_temporary" not in file.parts:  # a writer's own
            with readable_file(file).open("rb") as start:
                if start.read(4) == b"PAR1" or file.suffix.lower() in (".parquet", ".parq", ".pq"):
                    parts.append(file)
    if not parts:
        raise InputError(
            f"Cannot read {name}: it holds no Parquet parts. Name a file, or a folder or glob of "
            "Parquet files."
        )
    return sorted(parts, key=natural_order)


def _folders_within(name: str, parts: list[Path]) -> str:
    """The folders between the last one that is named in full and the first part."""
    named = user_path(name).absolute()
    while not named.is_dir():
        named = named.parent
    return str(PurePath(os.path.relpath(parts[0], named)).parent)


def _scan_parquet(database: Database, paths: str, is_partitioned: bool) -> Scan:
    partitions = "true, hive_types_autocast = false" if is_partitioned else "false"
    rows = f"""read_parquet({paths}, union_by_name = true, can_have_nan = true,
        hive_partitioning = {partitions})"""
    names = [name for name, *_ in database.rows(f"DESCRIBE FROM {rows}")]

    def select(positions: Sequence[int]) -> str:
        per_day = _duration_units(database, paths)
        cells = [
            f"#{at + 1} / {per_day[names[at]]}" if names[at] in per_day else f"#{at + 1}"
            for at in positions
        ]
        return _select(cells, rows)

    return Scan(names, select)


def _duration_units(database: Database, paths: str) -> dict[str, float]:
    """Parquet holds a duration as a bare integer. Its unit is in the stored Arrow schema."""
    query = f"SELECT DISTINCT value FROM parquet_kv_metadata({paths}) WHERE key = 'ARROW:schema'"
    units: dict[str, float] = {}
    for (schema,) in database.rows(query):
        import nanoarrow

        try:
            fields = nanoarrow.ArrayStream.from_readable(base64.b64decode(schema)).schema.fields
        except (RuntimeError, ValueError):  # it has a type that is no part of Arrow's standard
            continue
        for field in fields:
            if field.type == nanoarrow.Type.DURATION:
                per_day = _PER_DAY[field.unit.name]
                if units.setdefault(field.name, per_day) != per_day:
                    raise InputError(
                        f"The Parquet parts hold {field.name} in different units. Save them all "
                        "with one unit of time."
                    )
    return units


def _scan_json(database: Database, content: Content, name: str) -> Scan:
    """An object on each line, or one list of objects. Values are read as text, as in a CSV."""
    import duckdb

    content = as_utf_8(content, name, lambda text: text.removeprefix(codecs.BOM_UTF8))
    path = database.path_of(content)
    with content.open() as file:
        layout = "array" if file.read(1024).lstrip().startswith(b"[") else "unstructured"
    settings = f"format = '{layout}', compression = 'uncompressed', hive_partitioning = false"
    try:
        keys = database.rows(
            f"""SELECT key FROM (SELECT DISTINCT json_keys(json) AS keys
                FROM read_json_objects({path}, {settings})),
                unnest(keys) WITH ORDINALITY AS _(key, place)
            GROUP BY key ORDER BY min(place), key"""
        )
    except duckdb.InvalidInputException as error:
        record = re.search(r"(?:line|record/value) (\d+)", str(error))
        where = f", at or before record {record[1]}" if record else ""
        raise InputError(f"{name} is not valid JSON{where}.") from None
    names = [key for (key,) in keys]
    database.explain = lambda _: (
        f"{name} has nested JSON in a wanted column. Give one flat object for each row."
    )

    def select(positions: Sequence[int]) -> str:
        pointers = ("/" + names[at].replace("~", "~0").replace("/", "~1") for at in positions)
        values = f"json_extract_string(json, [{', '.join(map(quoted, pointers))}]) AS cells"
        rows = f"(SELECT {values} FROM read_json_objects({path}, {settings}))"
        cells = (f"cells[{place + 1}]" for place in range(len(positions)))
        flat = "if(regexp_matches({0}, '^(\\{{\"|\\[[\\[{{])'), error('nested'), {0})"
        return _select(list(map(flat.format, cells)), rows)

    return Scan(names, select)


def _select(cells: Sequence[str], rows: str) -> str:
    return f"SELECT {', '.join(f'{cell} AS c{at}' for at, cell in enumerate(cells))} FROM {rows}"
