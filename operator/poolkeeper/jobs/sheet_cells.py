"""Tells a column's title from its values, by comparing a cell with the cells below it."""

import re
from collections.abc import Sequence
from itertools import pairwise

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]+)*[.]?|[.][0-9]+)([eE][-+]?[0-9]+)?%?")
_NO_VALUE = re.compile(r"|[-.?]+|#?n/?a|nan|n\.?d\.?|none|null|missing|unknown|tbd|-?inf|auto|default", re.IGNORECASE)
_FILE_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
_SERIAL_NUMBER = re.compile(r"[0-9a-f-]{16,}|[0-9]+")
_ITEM_TITLE = re.compile(
    r"(.*[ _.-])?(id|name|accession)"
    r"|(sample|run|gene|subject|patient|library|accession|file|path|url|item)(s|id|name)?",
    re.IGNORECASE,
)
# These always mark a missing value, and are never titles. Other spellings, such as Na and Missing, can be titles.
_LEFT_BLANK = ("NA", "N/A", "n/a", "NaN", "none", "None", "null", "NULL", "-", ".")
_SEQUENCE = re.compile(r"[ACGTUN]{6,}|[A-Z]{20,}")
_LAST_PART = re.compile(r"[_-][A-Za-z]+[0-9]+$")
_YEARS = range(1900, 2101)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def has_no_value(cell: str) -> bool:
    return _NO_VALUE.fullmatch(cell) is not None


def file_ending(cell: str) -> str | None:
    found = _FILE_ENDING.search(cell)
    return found[0] if found else None


def is_item_title(cell: str) -> bool:
    """Whether the cell is one of the usual titles of a first column, such as sample or Run ID."""
    return _ITEM_TITLE.fullmatch(cell) is not None


def _digits(cell: str) -> int:
    return sum(map(str.isdigit, cell))


def _is_like(cell: str, below: Sequence[str]) -> bool:
    """Whether the cell is a number among numbers, a file among files or an id among ids, or comes again below."""
    if is_number(cell):
        return 2 * sum(map(is_number, below)) >= len(below)
    if cell in below:
        return True
    if file_ending(cell) and file_ending(cell) in map(file_ending, below):
        return True
    if any(all(mark in value for value in (cell, *below)) for mark in "/@"):
        return True
    if all(map(_SEQUENCE.fullmatch, (cell, *below))):
        return True
    if (last := _LAST_PART.search(cell)) and any(value.endswith(last[0]) for value in below):
        return True
    pattern = _SERIAL_NUMBER.sub("0", cell)
    if pattern != cell and any(pattern == _SERIAL_NUMBER.sub("0", value) for value in below):
        return True
    ids_below = all(_digits(value) and not is_number(value) and not file_ending(value) for value in below)
    if ids_below and (_digits(cell) >= 2 or cell[0].isdigit()):
        return True
    # Such as mouseA above mouseB and mouseC.
    is_named_alike = all(len(value) == len(cell) > 4 and value[:4] == cell[:4] for value in below)
    return is_named_alike and bool(_digits(cell)) == ids_below


def _are_values(cells: Sequence[str]) -> bool:
    """Whether every cell has a digit or looks like a path. Plain words could be titles too."""
    return all(_digits(cell) or file_ending(cell) or "/" in cell for cell in cells)


def _are_years(numbers: Sequence[str]) -> bool:
    return bool(numbers) and all(int(number) in _YEARS for number in numbers)


def _count_up(numbers: Sequence[str]) -> bool:
    return len(numbers) >= 3 and all(int(one) + 1 == int(other) for one, other in pairwise(numbers))


def _are_long_ids(numbers: Sequence[str]) -> bool:
    lengths = set(map(len, numbers))
    return 2 <= len(numbers) == len(set(numbers)) and len(lengths) == 1 and min(lengths) >= 4


def _has_numbers_as_titles(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row's numbers are years, 1 2 3, or ids of one length, unlike those of most rows below."""
    columns = [position for position, cell in enumerate(first) if is_number(cell)]
    for rule in (_are_years, _count_up, _are_long_ids):
        by_row = ([cell for position, cell in enumerate(row) if position in columns] for row in (first, *rows))
        holds, *holds_below = (all(map(_is_whole_number, numbers)) and rule(numbers) for numbers in by_row)
        if holds and 2 * sum(holds_below) < len(rows):
            return True
    return False


def _is_whole_number(cell: str) -> bool:
    return re.fullmatch("[0-9]{1,18}", cell) is not None


def _compare(first: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """How many cells of `first` are like the values below them, and how many stand out from them."""
    numbers_are_titles = _has_numbers_as_titles(first, rows)
    alike = 0
    unlike = 0
    for position, cell in enumerate(first):
        below = [row[position] for row in rows if position < len(row) and not has_no_value(row[position])]
        if cell in _LEFT_BLANK or (position == 0 and any(cell in row[1:] for row in rows)):
            alike += 1
        elif not below or has_no_value(cell):
            continue
        elif numbers_are_titles and is_number(cell):
            unlike += 1
        elif _is_like(cell, below):
            alike += 1
        elif _are_values(below) and not _are_values([cell]):
            unlike += 1
    return alike, unlike


def _names_a_file(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    pairs = (pair for row in rows for pair in zip(first, row, strict=False))
    return any(file_ending(cell) and file_ending(cell) == file_ending(below) for cell, below in pairs)


def looks_like_data(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row looks like the `rows` below it. False if nothing tells, as in a table of plain words."""
    if not first[0] or (is_item_title(first[0]) and not _names_a_file(first, rows)):
        return False
    alike, unlike = _compare(first, rows)
    return alike > 0 and alike >= unlike


def stands_above_ids(first: str, below: Sequence[str]) -> bool:
    """Whether `first` is a word above paths or long ids."""
    are_ids = all(_digits(value) >= 3 or "/" in value for value in below)
    return len(below) > 1 and are_ids and re.fullmatch("[A-Za-z_]+", first) is not None


def looks_like_a_header(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row stands out from the `rows` below it. False if nothing tells."""
    alike, unlike = _compare(first, rows)
    return is_item_title(first[0]) or (len(first) > 1 and unlike > alike)
