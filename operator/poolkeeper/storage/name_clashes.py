"""Finds the files of one copy that may have overwritten each other.

Two names are one file on a disk that ignores case or Unicode forms, as a Mac's does, or when a link joins them.
"""

import contextlib
import os
import sqlite3
import unicodedata
from collections.abc import AsyncIterator

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.storage.database import Database, open_database

_CLASHES = """
SELECT source, target FROM files WHERE folded IN (SELECT folded FROM files GROUP BY folded HAVING count(*) > 1)
"""


class NameClashes:
    """Collects the target paths of one copy, and finds those that may be the same file.

    The paths are kept in a temporary file, so that memory stays flat.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, source_path: str, target_path: str, real_target_path: str) -> None:
        folded = unicodedata.normalize("NFD", real_target_path).casefold()
        values = map(os.fsencode, (source_path, target_path, folded))
        await self._database.write("INSERT INTO files VALUES (?, ?, ?)", *values)

    async def suspects(self) -> list[tuple[str, str]]:
        """Returns the source path and the target path of each file whose name may clash with another's."""
        await self._database.flush()
        return [(os.fsdecode(source), os.fsdecode(target)) for source, target in await self._database.rows(_CLASHES)]


def _connect() -> sqlite3.Connection:
    connection = sqlite3.connect("")
    connection.execute("CREATE TABLE files (source BLOB, target BLOB, folded BLOB)")
    return connection


def _give_up(error: sqlite3.Error) -> None:
    raise Problem(Reason.STORAGE_UNUSABLE, f"can't keep the list of copied files in a temporary folder: {error}")


@contextlib.asynccontextmanager
async def open_name_clashes() -> AsyncIterator[NameClashes]:
    async with open_database(_connect, on_error=_give_up) as database:
        yield NameClashes(database)
