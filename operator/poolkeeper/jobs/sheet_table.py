"""Turns the rows of a CSV or TSV sheet into columns and tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.matrix import variable_for
from poolkeeper.jobs import sheet_checks
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheet_cells import file_ending, is_item_title, is_number, looks_like_a_header
from poolkeeper.jobs.sheet_checks import HEADER, NO_HEADER, Ambiguity
from poolkeeper.jobs.sheet_header import Table, find_table
from poolkeeper.jobs.sheet_rows import SAMPLE_ROWS, Row, Rows, invalid, name_rows
from poolkeeper.jobs.stray_rows import find_stray_rows

MAX_COLUMNS = 512
_ROW_NAMES = "TASK_ITEM_ROW_NAME"
_KEEP_ALL_ROWS = "set itemsFrom.keepAllRows to run every row"
_MOST_AMBIGUITIES = 100


class _Notice(NamedTuple):
    reason: Reason
    # A format string, whose {} is replaced by the rows' numbers.
    text: str


_COMMENT = _Notice(Reason.ROWS_SKIPPED, f"skipped {{}}, for starting with #; {_KEEP_ALL_ROWS}")
_OUTSIDE = _Notice(Reason.ROWS_SKIPPED, f"skipped {{}}, as a title or section outside the table; {_KEEP_ALL_ROWS}")
_HASH_HEADER = _Notice(
    Reason.DOUBTFUL_ROWS, "took {} as the header, though it may be a comment; start a comment with ##"
)
_SHORT = _Notice(Reason.DOUBTFUL_ROWS, "fewer cells than the header in {}; the missing ones are empty")
_NO_ITEM = _Notice(Reason.DOUBTFUL_ROWS, "an empty first cell in {}, so TASK_ITEM is empty there")


class _Body:
    """Iterates over the rows of a table that are tasks, and records in `notices` the rows that it skips."""

    def __init__(self, rows: Rows, table: Table, keep_all_rows: bool) -> None:
        self._rows = rows
        self._table = table
        self._keep_all_rows = keep_all_rows
        self.notices: defaultdict[_Notice, BitMap] = defaultdict(BitMap)

    def __iter__(self) -> Iterator[Row]:
        header = self._table.header.number
        for row in self._rows:
            if row.number == header:
                continue
            if row.is_comment and not self._keep_all_rows:
                self.notices[_COMMENT].add(row.number)
            elif header < row.number < self._table.end:
                yield row
            else:
                self.notices[_OUTSIDE].add(row.number)


def read_table(rows: Rows, keep_all_rows: bool, has_header: bool | None, is_of_earlier_release: bool) -> Items:
    """`has_header` is None if the user has not said whether the sheet has a header."""
    table = _table_in(rows, keep_all_rows, has_header)
    if table is None:
        return Items(())
    header = table.header
    body = _Body(rows, table, keep_all_rows)
    head = list(islice(body, SAMPLE_ROWS))
    if has_header is not False and _lacks_a_title_for_row_names(header, body, rows):
        header = header._replace(cells=["", *header.cells])
    ambiguities = _about_the_header(header, head, has_header)
    try:
        items = _items_of(header, body, _item_column(header, body, is_of_earlier_release), bool(has_header))
    except Problem:
        # A doubtful header may well be the cause of this error, so report the header.
        if ambiguities:
            raise Problem(Reason.INVALID_ITEMS, ambiguities[0].message) from None
        raise
    ambiguities += sheet_checks.in_quotes(rows.text, rows.delimiter)
    if not keep_all_rows:
        own_header = None if has_header is False else table.header
        ambiguities += islice(find_stray_rows(own_header, body.__iter__, items.item_column), _MOST_AMBIGUITIES)
    if table.is_doubtful:
        body.notices[_HASH_HEADER].add(header.number)
    items.notices = [
        Cause(notice.reason, notice.text.format(name_rows(numbers))) for notice, numbers in body.notices.items()
    ]
    items.ambiguities = ambiguities
    shows_a_header = (
        not header.cells[0] or header.is_comment or looks_like_a_header(header.cells, [row.cells for row in head])
    )
    items.header_is_assumed = has_header is None and not shows_a_header
    return items


def _table_in(rows: Rows, keep_all_rows: bool, has_header: bool | None) -> Table | None:
    if has_header is False:
        width = max((row.width for row in rows if keep_all_rows or not row.is_comment), default=1)
        return Table(Row(0, [str(number) for number in range(1, width + 1)]))
    if keep_all_rows:
        return next(map(Table, rows), None)
    return find_table(rows)


def _about_the_header(header: Row, head: Sequence[Row], has_header: bool | None) -> list[Ambiguity]:
    if has_header or not head:
        return []
    if has_header is False:
        return list(sheet_checks.in_one_column(head[0], head[1:])) if header.width == 1 else []
    delimiters = sheet_checks.in_one_column(header, head) if header.width == 1 else ()
    return [*delimiters, *sheet_checks.in_header(header, head)]


def _lacks_a_title_for_row_names(header: Row, body: _Body, rows: Rows) -> bool:
    """R's write.table starts each row with its name, and leaves the header one cell short."""
    head = list(islice(body, SAMPLE_ROWS))
    width = len(header.cells) + 1
    if not any(row.width == width for row in head) or not all(len(row.cells) == width for row in body):
        return False
    names = [row.cells[0] for row in head]
    if not all(names) or len(set(names)) < len(names) or not all(header.cells):
        return False
    if rows.text.startswith('"'):
        return True
    # Without R's quotes, other causes are as likely: a comma in a cell, a title above the header, or a last column
    # that has no title.
    has_commas_in_cells = rows.delimiter == "," and (width == 2 or len(head) == 1 or ", " in rows.text)
    is_a_title = looks_like_a_header(head[0].cells, [row.cells for row in head[1:]])
    first_cells = [row.cells[1] for row in head]
    has_no_items_there = all(is_number(cell) or file_ending(cell) for cell in first_cells)
    would_shift = is_item_title(header.cells[0]) and has_no_items_there and not all(map(str.isdigit, names))
    return not (has_commas_in_cells or is_a_title or would_shift)


def _item_column(header: Row, body: _Body, is_of_earlier_release: bool) -> int:
    """R and pandas write each row's number or name first, under no title. A row's number is no item."""
    if header.width == 1 or header.cells[0] not in ("", "#") or not all(row.cells[0].isdigit() for row in body):
        return 0
    head = list(islice(body, SAMPLE_ROWS))
    counts_from_the_start = any(row.cells[0] in ("0", "1") for row in head)
    # Numbers under no title can be items too, such as genes' ids beside their counts.
    are_names = not counts_from_the_start and all(any(map(is_number, row.cells[1:2])) for row in head)
    if are_names and not is_of_earlier_release:
        return 0
    return 1


def _items_of(header: Row, body: _Body, item_column: int, header_is_stated: bool) -> Items:
    columns = _columns(header, body, header_is_stated)
    numbers = BitMap()
    width = len(columns)

    def misfit(row: Row) -> Problem:
        cause = f"has {len(row.cells)} cells, but the header in row {header.number} has {width}"
        advice = f"quote cells that hold a delimiter, start notes with #, and title each column or pass {NO_HEADER}"
        return invalid(row.number, f"{cause}; {advice}")

    if width > 1 and all(len(row.cells) == 1 for row in body) and (first := next(iter(body), None)):
        # The rows have another delimiter than the header.
        raise misfit(first)

    def cells() -> Iterator[str]:
        for row in body:
            if any(row.cells[width:]):
                raise misfit(row)
            own = row.cells[:width] + [""] * (width - len(row.cells))
            if len(row.cells) < width:
                body.notices[_SHORT].add(row.number)
            if not own[item_column]:
                body.notices[_NO_ITEM].add(row.number)
            numbers.add(row.number)
            yield from own

    return Items(cells(), columns, numbers, item_column)


def _columns(header: Row, body: _Body, header_is_stated: bool) -> list[str]:
    if header.width > MAX_COLUMNS:
        raise invalid(header.number or 1, f"has {header.width} columns; the limit is {MAX_COLUMNS}")
    titles = header.cells[: header.width]
    untitled = [position for position, title in enumerate(titles) if not title]
    filled = {position for row in body for position in untitled if any(row.cells[position : position + 1])}
    has_latin_titles = any(map(variable_for, titles))
    variables = []
    for position, title in enumerate(titles):
        if variable := variable_for(title):
            variables.append(variable)
        elif position == 0 and title in ("", "#"):
            variables.append(_ROW_NAMES)
        elif header_is_stated or (title and has_latin_titles) or (not title and position not in filled):
            variables.append(f"TASK_ITEM_{position + 1}")
        else:
            cause = f"is the header, and column {position + 1} has no name with a Latin letter or digit"
            raise invalid(header.number, f"{cause}; give it one, or number it with {HEADER}, or pass {NO_HEADER}")
    return _numbered(variables, titles)


def _numbered(variables: Sequence[str], titles: Sequence[str]) -> list[str]:
    """Makes the variables' names unique. The second column of a name gets _2, unless another column is called that.

    A title that loses no letter goes first, so that Ct keeps TASK_ITEM_CT beside ΔCt.
    """
    columns = list(variables)
    taken: set[str] = set()
    own_names = set(variables)
    for position in sorted(range(len(titles)), key=lambda position: not titles[position].isascii()):
        if columns[position] in taken:
            others = (f"{variables[position]}_{number}" for number in count(2))
            columns[position] = next(name for name in others if name not in taken and name not in own_names)
        taken.add(columns[position])
    return columns
