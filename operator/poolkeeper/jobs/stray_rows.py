"""Rows of a table that look like no task: units, totals, notes and headers."""

import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from poolkeeper.jobs.sheet_cells import (
    file_ending,
    has_no_value,
    is_item_title,
    is_number,
)
from poolkeeper.jobs.sheet_checks import Ambiguity
from poolkeeper.jobs.sheet_rows import SAMPLE_ROWS, Row

_MOST_SUMMARY_ROWS = 3
_TOTAL = re.compile(
    r"(grand |sub-? ?)?(total[est]?|totaal|gesamt(ergebnis)?|summe|итого|合计|合計)( ?\(.*\)| [a-z]{4,}s)?:?",
    re.IGNORECASE,
)
# These words are also names of methods and groups, so such a row is a total only if its numbers add up.
_MAYBE_A_TOTAL = re.compile(r"(sum|suma|somme|all|overall|mean|average|avg|median|sd|std|stdev):?|", re.IGNORECASE)
_UNIT = re.compile(
    r"[^0-9]*[/%°µ$€^\[(].*|1/.*|[kmgtcdnpu]?(m|g|l|s|b|bp|hz|pa|j|w|wh|v|mol|da)[23]?|[xhdkc]|ppm|rpm|usd|eur|fold"
    r"|(sec|second|min|minute|hour|hr|day|week|month|year|read|cell|count|unit|degree|meter|metre|gram|percent)s?"
    r"|int(eger)?|float|double|real|num(ber|eric)?",
    re.IGNORECASE,
)
_IN_BRACKETS = re.compile(r"\[.*\]|\(.*\)")


def find_stray_rows(header: Row | None, rows: Callable[[], Iterator[Row]], item_column: int) -> Iterator[Ambiguity]:
    """Yields the rows that look like no task. Each call of `rows` starts again from the first task's row."""
    head = list(islice(rows(), SAMPLE_ROWS))
    widest = max((row.width for row in head), default=0)
    previous = header
    last_rows: deque[Row] = deque(maxlen=_MOST_SUMMARY_ROWS)
    for position, row in enumerate(rows()):
        follows_a_gap = previous is not None and row.number > previous.number + 1
        is_on_top = previous is None
        previous = row
        last_rows.append(row)
        if header and row.cells == header.cells:
            what = "the header again"
        elif header and position == 0 and _are_units(row, head[1:], item_column):
            what = "a row of units"
        elif follows_a_gap and position < SAMPLE_ROWS and _is_the_real_header(row, header):
            what = "the header, and the rows above it like notes"
        elif row.width == 1 < widest and _is_a_note(row.cells[0], stands_apart=follows_a_gap or is_on_top):
            what = "a note"
        elif _is_called_a_total(row, item_column):
            what = "a total"
        else:
            continue
        yield _no_task(row, what)
    for row in last_rows:
        if _could_be_a_total(row, item_column) and _adds_up(row, rows()):
            yield _no_task(row, "a total")


def _no_task(row: Row, what: str) -> Ambiguity:
    advice = "delete such rows, start them with #, or run every row with --keep-all-rows (itemsFrom.keepAllRows)"
    return Ambiguity(f"row {row.number} looks like {what}; {advice}", row.cells)


def _is_a_note(cell: str, stands_apart: bool) -> bool:
    return " " in cell and (stands_apart or _IN_BRACKETS.fullmatch(cell) is not None)


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _are_units(row: Row, below: Sequence[Row], item_column: int) -> bool:
    """Whether the row holds units: all in brackets, words above numbers, or no item where all other rows have one."""
    if not below:
        return False
    cells = list(filter(None, row.cells))
    if all(map(_IN_BRACKETS.fullmatch, cells)):
        return not any(_IN_BRACKETS.fullmatch(cell) for other in below for cell in other.cells)
    if any(is_number(cell) or file_ending(cell) for cell in cells):
        return False
    if not _cell(row, item_column):
        return all(_cell(other, item_column) for other in below)
    words = [cell for column, cell in enumerate(row.cells) if _holds_numbers(below, column) and not has_no_value(cell)]
    has_units = len(words) > 2 or any(map(_UNIT.fullmatch, words))
    return has_units and len(row.cells) > 1


def _holds_numbers(rows: Sequence[Row], column: int) -> bool:
    values = [cell for row in rows if not has_no_value(cell := _cell(row, column))]
    return bool(values) and all(map(is_number, values))


def _is_the_real_header(row: Row, header: Row | None) -> bool:
    return header is not None and row.width > 1 and is_item_title(row.cells[0]) and not is_item_title(header.cells[0])


def _label(row: Row, item_column: int) -> str:
    return _cell(row, item_column) or next((cell for cell in row.cells if _TOTAL.fullmatch(cell)), "")


def _beside_the_label(row: Row, item_column: int) -> list[str]:
    label = _label(row, item_column)
    return [cell for cell in row.cells[item_column:] if cell != label and not has_no_value(cell)]


def _is_called_a_total(row: Row, item_column: int) -> bool:
    """A sample may be called total too, but it has a file, or no number."""
    if not _TOTAL.fullmatch(_label(row, item_column)):
        return False
    others = _beside_the_label(row, item_column)
    has_numbers = any(re.search("[0-9]", cell) for cell in others)
    return not others or (has_numbers and not any(map(file_ending, others)))


def _could_be_a_total(row: Row, item_column: int) -> bool:
    is_named_so = _MAYBE_A_TOTAL.fullmatch(_label(row, item_column)) is not None
    return is_named_so and all(map(is_number, _beside_the_label(row, item_column)))


def _adds_up(total: Row, rows: Iterator[Row]) -> bool:
    """Whether one of the row's numbers is the sum, mean, median or standard deviation of the numbers above it."""
    above: dict[int, list[float]] = {column: [] for column, cell in enumerate(total.cells) if is_number(cell)}
    for row in rows:
        if row.number >= total.number:
            break
        for column, numbers in above.items():
            numbers.append(_as_number(_cell(row, column)))
    return any(
        _rounds_to(summary(numbers), total.cells[column])
        for column, numbers in above.items()
        if len(set(numbers)) > 1
        for summary in (sum, statistics.fmean, statistics.median, statistics.stdev)
    )


def _rounds_to(number: float, cell: str) -> bool:
    decimals = len(re.split("[.,]", cell.rstrip("%") + ".")[1])
    return abs(number - _as_number(cell)) <= 0.5 * 10.0**-decimals


def _as_number(cell: str) -> float:
    try:
        number = float(cell.rstrip("%").replace(",", "."))
    except ValueError:
        return 0.0
    return number if abs(number) < 1e100 else 0.0
