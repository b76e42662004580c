"""Sample sheets: one task for each row."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import MAX_ITEM_LENGTH, MAX_TASKS, SheetFormat

MAX_COLUMNS = 64
_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Items:
    """`item` is a whole line, or a row's first cell."""

    items: Sequence[str]
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()

    def variables(self, index: int) -> dict[str, str]:
        cells = zip(self.columns, self.rows[index], strict=True) if self.columns else ()
        return {"TASK_ITEM": self.items[index], **dict(cells)}


def read_sheet(content: bytes, sheet_format: SheetFormat) -> Items:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _invalid(content.count(b"\n", 0, error.start) + 1, "is not UTF-8; save the sheet as UTF-8") from None
    items = _read_lines(text) if sheet_format == "Lines" else _read_table(text, sheet_format)
    if not 0 < len(items.items) <= MAX_TASKS:
        raise Problem(Reason.INVALID_ITEMS, f"the sheet has {len(items.items)} items; it needs 1 to {MAX_TASKS}")
    return items


def _invalid(row: int, cause: str) -> Problem:
    return Problem(Reason.INVALID_ITEMS, f"row {row} {cause}")


def _checked(row: int, cells: list[str]) -> list[str]:
    if any("\0" in cell for cell in cells):
        raise _invalid(row, "holds a NUL character; save the sheet as UTF-8")
    if sum(map(len, cells)) > MAX_ITEM_LENGTH:
        raise _invalid(row, f"is longer than the limit of {MAX_ITEM_LENGTH} characters")
    return cells


def _read_lines(text: str) -> Items:
    lines = (line.strip() for line in io.StringIO(text, newline=None))
    return Items([_checked(row, [line])[0] for row, line in enumerate(lines, 1) if line])


def _read_table(text: str, sheet_format: SheetFormat) -> Items:
    rows = _rows(text, sheet_format)
    header_row, header = next(rows, (1, []))
    columns = _columns(header_row, header)
    table = []
    for row, cells in rows:
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            raise _invalid(row, f"has {len(cells)} cells, but the header in row {header_row} has {len(columns)}")
        table.append(cells[: len(columns)])
    return Items([cells[0] for cells in table], columns, table)


def _rows(text: str, sheet_format: SheetFormat) -> Iterator[tuple[int, list[str]]]:
    """Rows that aren't blank, numbered as a spreadsheet shows them."""
    # Excel reads, and some exporters write, a first line that names the delimiter.
    if hint := re.match(r"sep=([,;\t|])\r?\n", text):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = "\t" if sheet_format == "TSV" else _delimiter(text)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    row = 0
    try:
        for row, raw in enumerate(reader, 1):
            cells = [cell.strip() for cell in raw]
            if any(cells):
                yield row, _checked(row, cells)
    except csv.Error as error:
        raise _invalid(row + 1, f"is not valid {sheet_format}: {error}") from None


def _delimiter(text: str) -> str:
    header = next((line for line in text.splitlines() if line.strip(_DELIMITERS + ' "')), "")
    unquoted = re.sub(r'"[^"]*"', "", header)
    found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
    if len(found) > 1:
        both = " and ".join(map(repr, found))
        raise Problem(Reason.INVALID_ITEMS, f"the header row has both {both}; quote the names that contain one")
    return found[0] if found else ","


def _columns(row: int, header: list[str]) -> list[str]:
    while header and not header[-1]:
        header.pop()
    if len(header) > MAX_COLUMNS:
        raise _invalid(row, f"has {len(header)} columns; the limit is {MAX_COLUMNS}")
    columns: list[str] = []
    for number, title in enumerate(header, 1):
        name = re.sub(r"[^A-Z0-9_]+", "_", title.upper()).strip("_")
        if not name:
            raise _invalid(row, f"is the header, and column {number} has no name with a Latin letter or digit")
        if (variable := f"TASK_ITEM_{name}") in columns:
            raise _invalid(row, f"is the header, and two of its columns would both be {variable}")
        columns.append(variable)
    return columns
