"""A record of each try, in pages that are packed once and then left alone."""

import base64
import itertools
import json
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from poolkeeper.api.job_status import RecordPages

_ROWS_PER_PAGE = 500
_ITEM_CHARACTERS_PER_PAGE = 16 * 1024
_FORMAT = 1
# These columns change little from row to row, so their differences compress far better than their values.
_AS_DIFFERENCES = ("task", "started")


class TryRecord(NamedTuple):
    """Describes one try: where and when it ran, what it used, and how it ended."""

    rerun: int
    task: int
    attempt: int
    outcome: str
    exit_code: int | None = None
    # In whole seconds since 1970, and 0 if unknown.
    started: int = 0
    seconds: float | None = None
    peak_mib: int | None = None
    booked_memory: int | None = None
    pool: str | None = None
    node: str | None = None
    capacity: str | None = None
    # The hourly price of the try's share of the node.
    price_an_hour: float | None = None
    # Stored only for a sheet's item, since a reader of the job may not be allowed to see the sheet, and a reload may
    # change it.
    item: str | None = None


def pack(rows: Iterable[TryRecord]) -> str:
    """Packs records into a page: column by column, as JSON, compressed."""
    columns: dict[str, Any] = dict(zip(TryRecord._fields, zip(*rows, strict=True), strict=True))
    for name in _AS_DIFFERENCES:
        columns[name] = [value - before for before, value in itertools.pairwise((0, *columns[name]))]
    # Each node's name is stored once, since Azure's names are long and random.
    numbers = {name: number for number, name in enumerate(dict.fromkeys(columns["node"]))}
    columns["node"] = [numbers[name] for name in columns["node"]]
    stated = {name: values for name, values in columns.items() if values.count(None) < len(values)}
    text = json.dumps({"format": _FORMAT, "nodes": list(numbers), **stated}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack(page: str) -> list[TryRecord]:
    """Raises ValueError if the page is damaged or too new."""
    try:
        columns = json.loads(zlib.decompress(base64.b64decode(page)))
        if columns["format"] != _FORMAT:
            raise ValueError(f"format {columns['format']} is from a later release")
        for name in _AS_DIFFERENCES:
            columns[name] = list(itertools.accumulate(columns[name]))
        columns["node"] = [columns["nodes"][number] for number in columns["node"]]
        blank = [None] * len(columns["task"])
        return list(map(TryRecord, *(columns.get(name, blank) for name in TryRecord._fields)))
    except (zlib.error, LookupError, TypeError) as error:
        raise ValueError(error) from error


class Records:
    """Collects a job's records of tries: the packed pages that are not archived yet, and the page being filled."""

    __slots__ = ("_item_characters", "_open", "_packed_open", "archives", "first_page", "pages", "tries")

    def __init__(self, stored: RecordPages | None = None) -> None:
        stored = stored or RecordPages()
        self.tries = stored.tries
        self.first_page = stored.first_page
        self.pages = list(stored.pages)
        self.archives = list(stored.archives)
        # The rows of the page that is being filled, which can still be amended.
        self._open: list[TryRecord] = []
        self._packed_open: str | None = None
        self._item_characters = 0

    def add(self, row: TryRecord) -> None:
        if len(self._open) >= _ROWS_PER_PAGE or self._item_characters >= _ITEM_CHARACTERS_PER_PAGE:
            self.close_page()
        self._open.append(row)
        self._packed_open = None
        self._item_characters += len(row.item or "")
        self.tries += 1

    def amend(self, rerun: int, task: int, attempt: int, **fields: Any) -> None:
        """Changes the latest row of that try, if it is in the open page or the one before."""

        def amended(rows: list[TryRecord]) -> bool:
            for position in reversed(range(len(rows))):
                row = rows[position]
                if row.task == task and row.attempt == attempt and row.rerun == rerun:
                    rows[position] = row._replace(**fields)
                    return True
            return False

        if amended(self._open):
            self._packed_open = None
        elif self.pages:
            try:
                rows = unpack(self.pages[-1])
            except ValueError:
                return
            if amended(rows):
                self.pages[-1] = pack(rows)

    def close_page(self) -> None:
        if self._open:
            self.pages.append(self._packed_open or pack(self._open))
            self._open = []
            self._packed_open = None
            self._item_characters = 0

    def take_oldest(self, count: int) -> None:
        """Drops the oldest pages, which have been archived or are given up."""
        del self.pages[:count]
        self.first_page += count

    def stored(self) -> RecordPages:
        if self._open and self._packed_open is None:
            self._packed_open = pack(self._open)
        pages = list(self.pages)
        if self._packed_open:
            pages.append(self._packed_open)
        return RecordPages(tries=self.tries, pages=pages, first_page=self.first_page, archives=list(self.archives))
