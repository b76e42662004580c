"""The rows of a CSV or TSV sheet, numbered as a spreadsheet shows them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.jobs.indexes import runs

MAX_ROW_LENGTH = 16384
_DELIMITERS = ",;\t"
_MOST_NAMED = 10
# How far into a sheet its header is looked for.
HEAD_ROWS = 500
# How many rows below a header are looked at to see what its table is like.
SAMPLE_ROWS = 20
# Zero-width spaces, marks of direction and the like, which come along with pasted text.
_INVISIBLE = r"\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_AT_THE_START = re.compile(rf"[\s{_INVISIBLE}]*")
# Matches quoted words with spaces between them, which is how R's write.table writes a header by default.
_QUOTED_WORDS = re.compile(r'"[^"\r\n]*"(( "[^"\r\n]*")+[\r\n]|\r?\n"[^"\r\n]*" \S)')


class Row(NamedTuple):
    """Holds the cells of one row, with its number as a spreadsheet shows it."""

    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last one that isn't empty."""
        return max(position for position, cell in enumerate(self.cells, 1) if cell)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")


def trim(text: str) -> str:
    """Strips the spaces around the text, including invisible characters."""
    if text.isascii():
        return text.strip()
    for _ in ("start", "end"):
        text = _AT_THE_START.sub("", text, count=1)[::-1]
    return text


def invalid(row: int, cause: str) -> Problem:
    return Problem(Reason.INVALID_ITEMS, f"row {row} {cause}")


def check_text(row: int, text: str, limit: int) -> None:
    if "\0" in text:
        raise invalid(row, "holds a NUL character; save the sheet as UTF-8")
    if len(text) > limit:
        raise invalid(row, f"is longer than the limit of {limit} characters")


def name_rows(numbers: BitMap) -> str:
    """Names rows in a message, as in "rows 1-2, 7"."""
    spans = list(islice(runs(numbers), _MOST_NAMED))
    more = len(numbers) - sum(last - first + 1 for first, last in spans)
    named = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    noun = "rows" if len(numbers) > 1 else "row"
    if more:
        return f"{noun} {named} and {more} more"
    return f"{noun} {named}"


class Rows:
    """Iterates over a sheet's rows that aren't blank. It parses them anew each time, since a list would be large."""

    def __init__(self, text: str, sheet_format: str, header_is_first: bool, trim_cell: Callable[[str], str]) -> None:
        # Excel reads, and some exporters write, a first line that names the delimiter.
        if hint := re.match(r"sep=(?P<delimiter>[,;\t|])\r?\n", text):
            self.delimiter = hint["delimiter"]
            text = text[hint.end() :]
        elif _QUOTED_WORDS.match(text):
            self.delimiter = " "
        elif sheet_format == "TSV":
            self.delimiter = "\t"
        else:
            self.delimiter = _delimiter(text, header_is_first)
        self.text = text
        self._format = sheet_format
        self._trim_cell = trim_cell

    def __iter__(self) -> Iterator[Row]:
        lines = io.StringIO(self.text, newline=None)
        number = 0
        try:
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            for number, raw in enumerate(reader, 1):
                cells = list(map(self._trim_cell, raw))
                if any(cells):
                    check_text(number, "".join(cells), MAX_ROW_LENGTH)
                    yield Row(number, cells)
        except csv.Error as error:
            advice = "a cell that starts with a quote must end with one, and have those inside it doubled"
            raise invalid(number + 1, f"is not valid {self._format} ({error}); {advice}") from None


def _delimiters_in(line: str) -> list[str]:
    unquoted = re.sub(r'"[^"]*"', "", line)
    return [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]


def _is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + ' "')


def _delimiter(text: str, header_is_first: bool) -> str:
    lines = (part for line in io.StringIO(text, newline=None) for part in line.splitlines())
    first = next((line for line in lines if not _is_blank(line)), "")
    header = first if header_is_first else _likely_header([first, *islice(lines, HEAD_ROWS)])
    found = _delimiters_in(header)
    if "\t" in found and not re.search("[,;] *\t", header):
        # Titles hold commas, but never tabs.
        return "\t"
    if len(found) > 1:
        both = " and ".join(map(repr, found))
        raise Problem(Reason.INVALID_ITEMS, f"the header row has both {both}; quote the names that contain one")
    return found[0] if found else ","


def _likely_header(lines: list[str]) -> str:
    """The header, or any line with only the table's delimiter. Comments and titles are prose, and may hold any."""
    comments = []
    for position, line in enumerate(lines):
        found = _delimiters_in(line)
        following = lines[position + 1 : position + 3]
        stands_apart = following and _is_blank(following[0])
        heads_a_table = " " in line.strip() and len(following) == 2 and all(map(_delimiters_in, following))
        if line.lstrip(' "').startswith("#"):
            comments.append(line)
        elif not _is_blank(line) and (found or not (stands_apart or heads_a_table or line.startswith("["))):
            if len(found) <= 1:
                return line
            # Below a header that starts with #, this is a row of data, whose cells may hold another delimiter.
            for comment in comments:
                in_comment = _delimiters_in(comment)
                if len(in_comment) == 1 and in_comment[0] in found:
                    return comment
            return line
    return lines[0]
