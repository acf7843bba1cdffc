"""Excel and OpenDocument workbooks, which python-calamine reads."""

import contextlib
import datetime
import re
import zipfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from posterity._core.errors import InputError
from posterity.io.frames import as_text, select_frame
from posterity.io.scans import MAX_TITLE_ROWS, Content, Database, Scan, find_header, unless_damaged
from posterity.mdp.labels import folded

if TYPE_CHECKING:
    import pandas as pd

MAX_CELLS = 100_000_000  # of a sheet, empty or not


def check_extents(name: str, workbook: zipfile.ZipFile) -> None:
    """A sheet is held as a full grid, so one stray cell far away could take all the memory."""
    for part in workbook.namelist():
        with workbook.open(part) as file:
            corner = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
        if corner:
            columns = sum((letter - 64) * 26**at for at, letter in enumerate(corner[1][::-1]))
            if columns * int(corner[2]) > MAX_CELLS:
                raise InputError(
                    f"{name} has a sheet that reaches to cell {(corner[1] + corner[2]).decode()}, "
                    f"past the limit of {MAX_CELLS:,} cells. Delete its unused rows and columns."
                )


def scan_workbook(
    database: Database,
    content: Content,
    name: str,
    required: Sequence[str],
    optional: Sequence[str],
    sheet: str | int | None,
) -> Scan:
    """The sheet that the user names, or else the one that has the wanted columns."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    found = []
    with unless_damaged(name, "a workbook"), content.open() as file:
        parts = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        shows_merges = not {"content.xml", "xl/workbook.bin"} & set(parts)  # not .ods or .xlsb
        file.seek(0)
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = [one for one in workbook.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
        if sheet is not None:
            sheets = [sheets[_sheet_index([one.name for one in sheets], sheet, name)]]
        for one in sheets:
            cells = workbook.get_sheet_by_name(one.name, load_merged_cells=shows_merges)
            first = cells.to_python(skip_empty_area=False, nrows=MAX_TITLE_ROWS + 1)
            header = find_header(first, [*required, *optional])
            # Other columns count only among sheets, such as those of rules, that need just one.
            needed = required if len(required) > 1 else [*required, *optional]
            has_required = find_header([header.names], required).matches
            fit = has_required, find_header([header.names], needed).matches
            found.append(((*fit, one.visible == SheetVisibleEnum.Visible), header, cells))
        best, header, cells = max(found, key=lambda one: one[0])
    rivals = [cells.name for fit, _, cells in found if fit == best]
    if len(rivals) > 1 and best[0] == len(required) and best[1]:
        raise InputError(
            f"{name} has the wanted columns on several sheets: {rivals[:10]}. Name one with "
            f"--sheet (sheet in Python), or as {name}:sheet={rivals[0]}."
        )

    def select(positions: Sequence[int]) -> str:
        rows = cells.to_python(skip_empty_area=False)
        for (top, left), (bottom, _) in (shows_merges and cells.merged_cell_ranges) or ():
            if top > header.rows_above and left in positions:
                for row in rows[top + 1 : bottom + 1]:
                    row[left] = rows[top][left]
        rows = rows[header.rows_above + 1 :]
        columns = {
            f"c{to}": _sheet_column([row[at] for row in rows]) for to, at in enumerate(positions)
        }
        return select_frame(database, columns)

    return Scan(header.names, select, header.rows_above + 2, has_sheets=True)


def _sheet_index(names: list[str], sheet: str | int, name: str) -> int:
    """By name, or else by its place among the sheets, counted from 1."""
    for known in (map(folded, names), map(str, range(1, len(names) + 1))):
        with contextlib.suppress(ValueError):
            return list(known).index(folded(sheet))
    raise InputError(f"{name} has no sheet {sheet!r}. Its sheets are {names[:20]}.")


def _sheet_column(cells: list[Any]) -> "pd.Series":
    """Numbers if all its cells are, and otherwise text as the sheet shows it."""
    import pandas as pd

    kinds = {type(cell) for cell in cells if cell != ""}
    if kinds <= {int, float}:
        return pd.Series([None if cell == "" else cell for cell in cells], dtype=float)
    if kinds == {datetime.timedelta}:
        return pd.Series(pd.to_timedelta(cells))
    texts = list(map(as_text, cells))
    if any(re.fullmatch(r"-?[\d.]+,\d+", text) for text in set(texts)):
        # Beside text with decimal commas, the number 1.234 would be taken for 1234.
        texts = [
            f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text
            for cell, text in zip(cells, texts, strict=True)
        ]
    return pd.Series(texts, dtype=object)
