"""Sample sheets: one task for each row."""

import hashlib
import io
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple
from weakref import WeakValueDictionary

from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.job import ItemsFrom, SheetFormat
from poolkeeper.api.matrix import MAX_ITEM_LENGTH, MAX_TASKS
from poolkeeper.jobs import sheet_checks
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.sheet_rows import Rows, check_text, invalid, trim
from poolkeeper.jobs.sheet_table import read_table

# R pipelines write text with tabs under the name .xls. CSV takes its delimiter from the header.
_FORMATS: dict[str, SheetFormat] = {".csv": "CSV", ".tsv": "TSV", ".tab": "TSV", ".xls": "CSV"}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook; save it as CSV (UTF-8)",
    (b"\x1f\x8b",): "is compressed; unpack it",
}


def format_by_name(name: str) -> SheetFormat | None:
    return _FORMATS.get(PurePath(name).suffix.lower())


class SheetOptions(NamedTuple):
    """Says how a sheet is read. None stands for an option that the user has not set."""

    format: SheetFormat | None = None
    keep_all_rows: bool = False
    header: bool | None = None
    # The job was created by an earlier release, and its rows must not change. So zero-width spaces stay in them, and
    # numbers under no title are never items.
    is_of_earlier_release: bool = False

    @classmethod
    def of(cls, source: ItemsFrom) -> "SheetOptions":
        sheet_format = source.format or format_by_name(source.config_map_key_ref.key)
        return cls(sheet_format, bool(source.keep_all_rows), source.header)


_in_use: WeakValueDictionary[tuple[bytes, SheetOptions], Items] = WeakValueDictionary()


def read_sheet(content: bytes, options: SheetOptions) -> Items:
    """Parses a sheet. Equal sheets give the same object, for as long as anything holds a reference to it."""
    key = (hashlib.sha256(content).digest(), options)
    return _in_use.get(key) or _in_use.setdefault(key, _parse(content, options))


def refuse_ambiguity(items: Items, pinned: Items | None = None, is_reload: bool = False) -> None:
    """Raises `Problem` if a sheet that a job is about to take has an ambiguity that its `pinned` sheet doesn't."""
    known = [ambiguity.about for ambiguity in pinned.ambiguities] if pinned else []
    for ambiguity in items.ambiguities:
        if ambiguity.about not in known:
            message = ambiguity.message
            if is_reload:
                message += (
                    ". A rerun can't change how the sheet is read, so correct the sheet, "
                    "or submit a new job with the flag"
                )
            raise Problem(Reason.INVALID_ITEMS, message)


def _parse(content: bytes, options: SheetOptions) -> Items:
    text = _as_text(content)
    trim_cell = str.strip if options.is_of_earlier_release else trim
    if options.format == "Lines" or (options.format is None and options.header is None):
        items = _read_lines(text, trim_cell)
        if options.format is None:
            items.ambiguities = list(sheet_checks.in_lines(items.items))
    else:
        rows = Rows(text, options.format or "CSV", options.keep_all_rows, trim_cell)
        items = read_table(rows, options.keep_all_rows, options.header, options.is_of_earlier_release)
    if not 0 < len(items.items) <= MAX_TASKS:
        besides = "".join(f"; {notice.message}" for notice in items.notices)
        if items.columns and not items.items and not besides:
            besides = f"; if its only row is no header, pass {sheet_checks.NO_HEADER}"
        raise Problem(
            Reason.INVALID_ITEMS, f"the sheet has {len(items.items)} items; it needs 1 to {MAX_TASKS}{besides}"
        )
    return items


def _as_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        for starts, cause in _NOT_TEXT.items():
            if content.startswith(starts):
                raise Problem(Reason.INVALID_ITEMS, f"the sheet {cause}") from None
        raise invalid(content.count(b"\n", 0, error.start) + 1, "is not UTF-8; save the sheet as UTF-8") from None


def _read_lines(text: str, trim_line: Callable[[str], str]) -> Items:
    numbers = BitMap()

    def lines() -> Iterator[str]:
        for row, raw in enumerate(io.StringIO(text, newline=None), 1):
            if line := trim_line(raw):
                check_text(row, line, MAX_ITEM_LENGTH)
                numbers.add(row)
                yield line

    return Items(lines(), rows=numbers)
