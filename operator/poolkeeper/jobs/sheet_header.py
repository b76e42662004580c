"""Finds a table's header among the comments, titles and sections that people keep above it."""

import math
import re
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.jobs.sheet_rows import HEAD_ROWS, SAMPLE_ROWS, Row, Rows, name_rows


class Table(NamedTuple):
    """Says where in a sheet its table starts and ends."""

    header: Row
    # The number of the first row that is no longer part of the table.
    end: float = math.inf
    # Set if the header could also have been a comment.
    is_doubtful: bool = False


def find_table(rows: Rows) -> Table | None:
    head = list(islice(rows, HEAD_ROWS))
    plain = [row for row in head if not row.is_comment]
    if not plain:
        return Table(head[0]) if head else None
    if _section(plain[0]) and (table := _data_section(rows)):
        return table
    titles = list(takewhile(lambda row: row.width == 1, plain))
    below = plain[len(titles) :]
    comments = [row for row in head if row.is_comment and row.number < plain[0].number]
    width = max(row.width for row in plain[:SAMPLE_ROWS])
    if header := next((row for row in comments if _is_header(row, width, plain[0])), None):
        return Table(header, is_doubtful=header.cells[0].startswith("# "))
    if titles and len(below) > 1 and _are_titles(titles, below[0]):
        return Table(below[0])
    _refuse_rows_above(plain)
    return Table(plain[0])


def _section(row: Row) -> str | None:
    found = re.fullmatch(r"\[(?P<name>[\w ]+)\]", row.cells[0])
    return found["name"].lower() if found and row.width == 1 else None


def _data_section(rows: Rows) -> Table | None:
    """Finds the table in an Illumina sheet: under [Data], or in later versions a section such as [BCLConvert_Data]."""
    starts = {row.number: name for row in rows if (name := _section(row))}
    data = [number for number, name in starts.items() if name == "data" or name.endswith("_data")]
    if not data:
        return None
    start = next((number for number in data if starts[number] in ("data", "bclconvert_data")), data[0])
    end = min((number for number in starts if number > start), default=math.inf)
    header = next((row for row in rows if start < row.number < end and not row.is_comment), None)
    return Table(header, end) if header else None


def _is_header(comment: Row, width: int, first_plain: Row) -> bool:
    """Whether a comment is a header as QIIME and VCF write one: as wide as the table, and made of names, not prose."""
    first, *others = comment.cells[: comment.width]
    names = [first[1:].strip(), *others]
    if first.startswith(("##", "#q2:")) or len(names) < width or names[0] == first_plain.cells[0]:
        return False
    is_spaced = first.startswith("# ")
    if len(names) == 1:
        return not is_spaced and " " not in first
    return not (is_spaced and any(" " in name for name in names))


def _are_titles(titles: Sequence[Row], header: Row) -> bool:
    """Whether one-cell rows are titles above the table. A lone word right above wider rows may be a short header."""
    return header.number > titles[-1].number + 1 or all(" " in row.cells[0] for row in titles)


def _refuse_rows_above(plain: Sequence[Row]) -> None:
    """Raises `Problem` for narrow rows above a gap and a wider table. They could be notes, or a table of their own."""
    for position, row in enumerate(plain[1:SAMPLE_ROWS], 1):
        above = plain[:position]
        if row.number > above[-1].number + 1 and row.width > max(row_above.width for row_above in above):
            rows = name_rows(BitMap(row_above.number for row_above in above))
            advice = "delete them, or start each with #"
            raise Problem(Reason.INVALID_ITEMS, f"{rows} seem to stand above the header in row {row.number}; {advice}")
