"""Stores every task in SQLite, with the ArrayJobs that are under way.

Each change is one transaction, and is on the disk when its call returns. Polls have a connection and a thread of their
own, so neither a write nor a long list holds them up.
"""

import asyncio
import contextlib
import fcntl
import json
import sqlite3
import zlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.tes.request import TesState, TesTask
from poolkeeper.tes.results import TaskResult

T = TypeVar("T")

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE tasks (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    created REAL NOT NULL,
    name TEXT NOT NULL,
    tags TEXT NOT NULL,
    template TEXT,
    job TEXT,
    job_index INTEGER,
    request BLOB NOT NULL,
    log BLOB
);
CREATE INDEX tasks_by_job ON tasks (job, job_index);
CREATE TABLE jobs (
    name TEXT PRIMARY KEY,
    template TEXT NOT NULL,
    is_created INTEGER NOT NULL DEFAULT 0,
    why_waiting TEXT
);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_UNFINISHED = f"state IN ('{TesState.QUEUED}', '{TesState.RUNNING}')"
_WHOLE = """
SELECT number, id, state, created, job, job_index, why_waiting, request, log
FROM tasks LEFT JOIN jobs ON job = jobs.name"""
_STATE_ALONE = "SELECT number, id, state FROM tasks"
_HAS_TAG = "EXISTS (SELECT 1 FROM json_each(tags) WHERE key = ? AND ? IN ('', value))"
# A page ends early once its tasks are this large, as stored.
_PAGE_BYTES = 2**21


class StoredTask(NamedTuple):
    """One row of the tasks. A row that was read for the view MINIMAL has only the first three fields."""

    number: int
    id: str
    state: str
    created: float = 0.0
    job: str | None = None
    job_index: int | None = None
    why_waiting: str | None = None
    packed_request: bytes = b""
    packed_log: bytes | None = None

    @property
    def request(self) -> dict[str, Any]:
        return dict(json.loads(zlib.decompress(self.packed_request)))

    @property
    def log(self) -> dict[str, Any] | None:
        return json.loads(zlib.decompress(self.packed_log)) if self.packed_log else None


class OpenJob(NamedTuple):
    """An ArrayJob that is still to be created, followed or cleared away."""

    name: str
    template: str
    is_created: bool


class TaskFilter(NamedTuple):
    """Chooses the tasks of one page of a list."""

    name_prefix: str
    state: str | None
    # An empty value matches any.
    tags: Sequence[tuple[str, str]]
    after_number: int
    page_size: int


class _SqliteThread:
    """Runs the work of one connection in a thread, each piece as a transaction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1)
        self._connection: sqlite3.Connection | None = None

    def _in_transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._connection is None:
            self._connection = sqlite3.connect(self._path)
            self._connection.execute("PRAGMA synchronous = FULL")
        with self._connection:
            return work(self._connection)

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._in_transaction, work)
        except sqlite3.Error as error:
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't use {self._path}: {error}") from None

    async def rows(self, statement: str, *values: object) -> list[Any]:
        return await self.run(lambda connection: connection.execute(statement, values).fetchall())

    def close(self) -> None:
        if self._connection:
            self._thread.submit(self._connection.close)
        self._thread.shutdown()


class TaskDatabase:
    """Reads and changes the stored tasks. A task that has ended never changes its state again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = _SqliteThread(path)
        self._polls = _SqliteThread(path)
        self._lists = _SqliteThread(path)

    async def set_up(self) -> None:
        [(stored_format,)] = await self._writer.rows("PRAGMA user_version")
        if stored_format > _FORMAT:
            message = f"{self._path} has format {stored_format}, and this release reads {_FORMAT}; upgrade poolkeeper"
            raise Problem(Reason.STORAGE_UNUSABLE, message)
        if not stored_format:
            await self._writer.rows("PRAGMA journal_mode = WAL")
            await self._writer.run(lambda connection: connection.executescript(_SCHEMA))

    def close(self) -> None:
        for thread in (self._polls, self._lists, self._writer):
            thread.close()

    async def add(
        self, task_id: str, task: TesTask, template: str | None, result: TaskResult | None, now: float
    ) -> None:
        """A task has a template, or else the result with which it was refused."""

        def insert(connection: sqlite3.Connection) -> None:
            request = zlib.compress(task.model_dump_json(exclude_none=True).encode())
            state = result.state if result else TesState.QUEUED
            log = _packed_log(result, now) if result else None
            connection.execute(
                "INSERT INTO tasks (id, state, created, name, tags, template, request, log) VALUES (?,?,?,?,?,?,?,?)",
                (task_id, state, now, task.name or "", json.dumps(task.tags or {}), template, request, log),
            )

        await self._writer.run(insert)

    async def get(self, task_id: str, whole: bool) -> StoredTask | None:
        rows = await self._polls.rows(f"{_WHOLE if whole else _STATE_ALONE} WHERE id = ?", task_id)
        return StoredTask(*rows[0]) if rows else None

    async def page(self, chosen: TaskFilter, whole: bool) -> tuple[list[StoredTask], bool]:
        """The chosen tasks, oldest first, and whether there are more."""
        conditions = ["number > ?", "substr(tasks.name, 1, ?) = ?", "state = coalesce(?, state)"]
        values = [chosen.after_number, len(chosen.name_prefix), chosen.name_prefix, chosen.state]
        for tag in chosen.tags:
            conditions.append(_HAS_TAG)
            values += tag
        statement = f"{_WHOLE if whole else _STATE_ALONE} WHERE {' AND '.join(conditions)} ORDER BY number"

        def read(connection: sqlite3.Connection) -> tuple[list[StoredTask], bool]:
            tasks: list[StoredTask] = []
            size = 0
            with contextlib.closing(connection.execute(statement, values)) as rows:
                for row in rows:
                    if len(tasks) == chosen.page_size or size > _PAGE_BYTES:
                        return tasks, True
                    tasks.append(StoredTask(*row))
                    size += len(tasks[-1].packed_request) + len(tasks[-1].packed_log or b"")
            return tasks, False

        return await self._lists.run(read)

    async def cancel(self, task_id: str, now: float) -> None:
        log = _packed_log(TaskResult(TesState.CANCELED), now)
        statement = f"UPDATE tasks SET state = ?, log = ? WHERE id = ? AND {_UNFINISHED}"
        await self._writer.rows(statement, TesState.CANCELED, log, task_id)

    async def ungathered(self) -> list[tuple[str, str]]:
        """The id and the template of each task that waits for an ArrayJob."""
        return await self._lists.rows(
            f"SELECT id, template FROM tasks WHERE job IS NULL AND {_UNFINISHED} ORDER BY number"
        )

    async def open_job(self, name: str, template: str, task_ids: Sequence[str]) -> int:
        """Gives each of the tasks that is still queued an index in a new job. Returns how many there are."""

        def assign(connection: sqlite3.Connection) -> int:
            count = 0
            statement = f"UPDATE tasks SET job = ?, job_index = ? WHERE id = ? AND job IS NULL AND {_UNFINISHED}"
            for task_id in task_ids:
                count += connection.execute(statement, (name, count, task_id)).rowcount
            if count:
                connection.execute("INSERT INTO jobs (name, template) VALUES (?, ?)", (name, template))
            return count

        return await self._writer.run(assign)

    async def open_jobs(self) -> list[OpenJob]:
        rows = await self._lists.rows("SELECT name, template, is_created FROM jobs")
        return [OpenJob(name, template, bool(is_created)) for name, template, is_created in rows]

    async def states_in(self, job: str) -> list[str]:
        """The state of each of the job's tasks, by index."""
        rows = await self._lists.rows("SELECT state FROM tasks WHERE job = ? ORDER BY job_index", job)
        return [state for (state,) in rows]

    async def request_in(self, job: str, index: int) -> TesTask:
        [(packed,)] = await self._lists.rows("SELECT request FROM tasks WHERE job = ? AND job_index = ?", job, index)
        return TesTask.model_validate_json(zlib.decompress(packed))

    async def mark_created(self, job: str) -> None:
        await self._writer.rows("UPDATE jobs SET is_created = 1 WHERE name = ?", job)

    async def set_why_waiting(self, job: str, reason: str | None) -> None:
        await self._writer.rows("UPDATE jobs SET why_waiting = ? WHERE name = ?", reason, job)

    async def mark_running(self, job: str, indexes: Sequence[int]) -> None:
        statement = f"UPDATE tasks SET state = ? WHERE job = ? AND job_index = ? AND {_UNFINISHED}"
        rows = [(TesState.RUNNING, job, index) for index in indexes]
        await self._writer.run(lambda connection: connection.executemany(statement, rows))

    async def finish(self, job: str, results: Mapping[int, TaskResult], now: float) -> None:
        statement = f"UPDATE tasks SET state = ?, log = ? WHERE job = ? AND job_index = ? AND {_UNFINISHED}"
        rows = ((result.state, _packed_log(result, now), job, index) for index, result in results.items())
        await self._writer.run(lambda connection: connection.executemany(statement, rows))

    async def close_job(self, job: str) -> None:
        await self._writer.rows("DELETE FROM jobs WHERE name = ?", job)


def _packed_log(result: TaskResult, now: float) -> bytes:
    return zlib.compress(json.dumps(result.as_log(now)).encode())


@contextlib.asynccontextmanager
async def open_task_database(folder: Path) -> AsyncIterator[TaskDatabase]:
    """Only one server may use the folder, since two would each submit its waiting tasks."""
    with contextlib.ExitStack() as stack:
        try:
            # The requests may hold secrets.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = folder / "tasks.sqlite"
            path.touch(mode=0o600)
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another poolkeeper tes is using {folder}; use that server, or give this one a --state-dir"
            raise Problem(Reason.STORAGE_UNUSABLE, message) from None
        except OSError as error:
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't use {folder}: {error.strerror}") from None
        database = stack.enter_context(contextlib.closing(TaskDatabase(path)))
        await database.set_up()
        yield database
