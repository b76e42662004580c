"""What makes a sheet's format or header ambiguous. A job refuses such a sheet, unless it has pinned it already."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from poolkeeper.jobs.sheet_cells import (
    is_item_title,
    looks_like_a_header,
    looks_like_data,
    stands_above_ids,
)
from poolkeeper.jobs.sheet_rows import SAMPLE_ROWS, Row

NO_HEADER = "--no-header (itemsFrom.header: false)"
HEADER = "--header (itemsFrom.header: true)"
_DELIMITER_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}


class Ambiguity(NamedTuple):
    """Describes one thing in a sheet that could be meant another way."""

    # The message names the row, and what to do about it.
    message: str
    # The text that is in doubt, by which a reload knows an ambiguity that the job has had all along.
    about: Sequence[str]


def _split(lines: Sequence[str], delimiter: str) -> list[list[str]] | None:
    """The lines as a table, or None if the delimiter makes none. The header may be one cell short, as R writes it."""
    try:
        header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return None
    as_wide = [row for row in rows if 1 < len(row) <= len(header) + 1]
    if len(header) == 1 and delimiter != "\t":
        return None
    if not rows:
        return [header] if delimiter == "\t" and len(header) > 1 else None
    return [header, *rows] if 2 * len(as_wide) > len(rows) else None


def _table_delimiter(lines: Sequence[str]) -> str | None:
    """The name of the delimiter that makes a table. Ordinary lines hold commas and spaces too, so those need titles."""
    for delimiter, name in _DELIMITER_NAMES.items():
        if (table := _split(lines, delimiter)) is None:
            continue
        first, *rows = table
        is_prose = delimiter == " " or f"{delimiter} " in lines[0]
        could_be_titles = not any(re.search("[=/]|^-", cell) for cell in first) and not looks_like_data(first, rows)
        is_quoted = lines[0].startswith('"') and lines[0].endswith('"')
        if delimiter == "\t" or looks_like_a_header(first, rows) or (could_be_titles and (is_quoted or not is_prose)):
            return name
    return None


def in_lines(lines: Iterable[str]) -> Iterator[Ambiguity]:
    """Finds ambiguities in a sheet that is read as lines only because nothing says otherwise."""
    head = list(islice(lines, 2 * SAMPLE_ROWS))
    plain = [line for line in head if not line.startswith("#")]
    advice = "pass --format CSV (itemsFrom.format) to read columns, or --format Lines to run every line"
    candidates = [plain]
    if len(plain) > 2:
        # A title may stand above the table.
        candidates.append(plain[1:])
    elif len(plain) == 1:
        # The header may start with #.
        candidates.append(head[-2:])
    for candidate in filter(None, candidates):
        if delimiter := _table_delimiter(candidate):
            yield Ambiguity(f"the sheet looks like a table with {delimiter}; {advice}", head[:1])
            return
    if len(plain) < 2:
        return
    first, *below = plain
    if (is_item_title(first) and not any(map(is_item_title, below))) or stands_above_ids(first, below):
        yield Ambiguity(f"the first line, {first!r}, looks like a header; {advice}", head[:1])
    elif all(line.startswith('"') for line in plain):
        yield Ambiguity(f"every line is in quotes, like a table's cells; {advice}", head[:1])


def in_one_column(first: Row, below: Sequence[Row]) -> Iterator[Ambiguity]:
    """Finds signs of another delimiter in a table that has only one column with the expected delimiter."""
    lines = [row.cells[0] for row in (first, *below)]
    if is_item_title(lines[0]) and lines[0].count(" ") == 1 and "," not in lines[0]:
        return
    word_counts = {len(line.split()) for line in lines}
    has_columns_of_words = len(lines) > 1 and len(word_counts) == 1 and min(word_counts) > 2
    delimiter = _table_delimiter(lines)
    if not delimiter and has_columns_of_words:
        delimiter = "spaces"
    if delimiter in ("commas", "semicolons"):
        advice = "pass --format CSV (itemsFrom.format)"
    elif delimiter:
        advice = "save it with commas or tabs, and pass --format CSV (itemsFrom.format)"
    else:
        return
    cause = f"row {first.number} and those below it seem to have {delimiter} between their cells"
    yield Ambiguity(f"{cause}; {advice}, or {HEADER} if it is the header of a single column", first.cells)


def in_header(header: Row, below: Sequence[Row]) -> Iterator[Ambiguity]:
    titles = [header.cells[0].lstrip("# "), *header.cells[1:]]
    rows = [row.cells for row in below]
    if header.is_comment and len(rows) > 1 and looks_like_a_header(rows[0], rows[1:]):
        cause = f"row {header.number} starts with #, and both it and row {below[0].number} look like the header"
        yield Ambiguity(f"{cause}; start a comment with ##, or pass {HEADER} for the first", header.cells)
    elif looks_like_data(titles, rows):
        advice = f"add a header, run it too with {NO_HEADER}, or pass {HEADER} if it is the header"
        yield Ambiguity(f"row {header.number} looks like data, and as a header would not run; {advice}", header.cells)


def in_quotes(text: str, delimiter: str) -> Iterator[Ambiguity]:
    """Finds a ditto mark in a TSV sheet. A parser makes one cell of all that lies between two such quotes."""
    if delimiter == "\t" and (ditto := re.search(r'\t"(\t|\r?\n)', text)):
        line = text.count("\n", 0, ditto.start()) + 1
        message = f"line {line} has a lone quote for a cell, which takes in what follows; write the value out"
        yield Ambiguity(message, ['"'])
