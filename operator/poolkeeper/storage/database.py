"""Runs SQLite in a thread, off the event loop."""

import asyncio
import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Value = bytes | str | int
_ROWS_PER_WRITE = 256


class Database:
    """Runs one SQLite connection's statements in that connection's thread, and batches the writes.

    `on_error` is called with every error. If it returns, the statement counts as done, with no rows.
    """

    def __init__(
        self, thread: ThreadPoolExecutor, connection: sqlite3.Connection, on_error: Callable[[sqlite3.Error], None]
    ) -> None:
        self._thread = thread
        self._connection = connection
        self._on_error = on_error
        self._unwritten: defaultdict[str, list[tuple[Value, ...]]] = defaultdict(list)

    async def _run(self, work: Callable[[], list[Any]]) -> list[Any]:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            self._on_error(error)
            return []

    async def rows(self, query: str, *values: Value) -> list[Any]:
        return await self._run(lambda: self._connection.execute(query, values).fetchall())

    async def write(self, statement: str, *values: Value) -> None:
        """Rows are written in batches, so call `flush` before a query that must see them."""
        self._unwritten[statement].append(values)
        if len(self._unwritten[statement]) >= _ROWS_PER_WRITE:
            await self.flush()

    async def flush(self) -> None:
        batches = self._unwritten
        self._unwritten = defaultdict(list)

        def write_batches() -> list[Any]:
            with self._connection:
                for statement, rows in batches.items():
                    self._connection.executemany(statement, rows)
            return []

        await self._run(write_batches)


@contextlib.asynccontextmanager
async def open_database(
    connect: Callable[[], sqlite3.Connection], on_error: Callable[[sqlite3.Error], None]
) -> AsyncIterator[Database]:
    run = asyncio.get_running_loop().run_in_executor
    with ThreadPoolExecutor(1) as thread:
        connection = await run(thread, connect)
        database = Database(thread, connection, on_error)
        try:
            yield database
        finally:
            await database.flush()
            await run(thread, connection.close)
