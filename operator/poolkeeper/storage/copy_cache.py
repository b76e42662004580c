"""Stores what `cp` remembers between runs: the checksums of objects in buckets, and which files it downloaded."""

import contextlib
import os
import sqlite3
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from poolkeeper.storage.database import Database, open_database

_SET_UP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS checksums (url BLOB PRIMARY KEY, version TEXT, checksum TEXT, noted TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS downloads (file BLOB PRIMARY KEY, source BLOB, run BLOB, noted TEXT) WITHOUT ROWID;
DELETE FROM checksums WHERE noted < date('now', '-1 year');
DELETE FROM downloads WHERE noted < date('now', '-1 year');
"""
_EARLIER_DOWNLOADS = "SELECT file, source FROM downloads WHERE file > ? AND file < ? AND run != ? ORDER BY file LIMIT ?"


class CachedChecksum(NamedTuple):
    """An object had this checksum when it was at this version."""

    version: str
    checksum: str


class Download(NamedTuple):
    """Records that `cp` downloaded a file, and from where."""

    # An absolute path on this machine.
    file: str
    # Where the file came from, as POOL:path.
    source: str


class CopyCache:
    """Caches checksums and the list of downloads in an SQLite database in the user's cache folder.

    A missing entry never makes a copy wrong, so a database that can't be used counts as empty.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._run = uuid.uuid4().bytes

    async def flush(self) -> None:
        """Writes the pending entries. Until then, a query may miss the latest ones."""
        await self._database.flush()

    async def add_checksum(self, url: str, version: str, checksum: str) -> None:
        statement = "REPLACE INTO checksums VALUES (?, ?, ?, date('now'))"
        await self._database.write(statement, os.fsencode(url), version, checksum)

    async def checksum(self, url: str) -> CachedChecksum | None:
        rows = await self._database.rows("SELECT version, checksum FROM checksums WHERE url = ?", os.fsencode(url))
        return CachedChecksum(*rows[0]) if rows else None

    async def add_download(self, download: Download) -> None:
        statement = "REPLACE INTO downloads VALUES (?, ?, ?, date('now'))"
        await self._database.write(statement, os.fsencode(download.file), os.fsencode(download.source), self._run)

    async def earlier_downloads(self, folder: str, page_size: int) -> AsyncIterator[list[Download]]:
        """Yields, in pages, the files below `folder` that another run downloaded and this one did not."""
        await self.flush()
        prefix = os.fsencode(folder).rstrip(b"/")
        after = prefix + b"/"
        # "0" is the character after "/".
        end = prefix + b"0"
        while rows := await self._database.rows(_EARLIER_DOWNLOADS, after, end, self._run, page_size):
            yield [Download(os.fsdecode(file), os.fsdecode(source)) for file, source in rows]
            after = rows[-1][0]


def _connect() -> sqlite3.Connection:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "poolkeeper"
        folder.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(folder / "cp.sqlite")
        connection.executescript(_SET_UP)
    except (OSError, RuntimeError, sqlite3.Error):
        # This database has no tables, so nothing is kept or found.
        return sqlite3.connect(":memory:")
    return connection


@contextlib.asynccontextmanager
async def open_copy_cache() -> AsyncIterator[CopyCache]:
    async with open_database(_connect, on_error=lambda _: None) as database:
        yield CopyCache(database)
