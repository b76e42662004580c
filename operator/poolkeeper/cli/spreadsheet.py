"""Prints CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
import sys
from collections.abc import Iterable

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def print_csv(rows: Iterable[Iterable[object]]) -> None:
    for row in rows:
        # The writer quotes only the line breaks that occur in its line terminator, so that must have both CR and LF.
        line = io.StringIO()
        csv.writer(line, lineterminator="\r\n").writerow(map(_as_spreadsheet_text, row))
        sys.stdout.write(line.getvalue().removesuffix("\r\n") + "\n")


def _as_spreadsheet_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
