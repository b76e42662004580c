"""The folder of the storage through which the server and the tasks of one ArrayJob talk.

INDEX.sh            the task's script, from the server
INDEX.cancelled     from the server: the task is to stop
started/INDEX       from the task, while it runs
INDEX.publishing    from the task: the new files that it is publishing
INDEX.result        from the task, once its outputs are published
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.storage import Store
from poolkeeper.tes.results import TaskResult, read_result

T = TypeVar("T")
R = TypeVar("R")

_CALLS_AT_ONCE = 8


async def for_each(work: Callable[[T], Awaitable[R]], values: Iterable[T]) -> dict[T, R]:
    """Runs `work` on a few values at once. After a `Problem` the calls under way end, and no more begin."""
    remaining = iter(values)
    results: dict[T, R] = {}
    problems: list[Problem] = []

    async def worker() -> None:
        for value in remaining:
            try:
                results[value] = await work(value)
            except Problem as problem:
                problems.append(problem)
            if problems:
                return

    await asyncio.gather(*(worker() for _ in range(_CALLS_AT_ONCE)))
    if problems:
        raise problems[0]
    return results


async def read_if_there(store: Store, path: str) -> bytes | None:
    try:
        return b"".join([chunk async for chunk in store.read(path)])
    except Problem as problem:
        if problem.cause.reason is Reason.INPUT_NOT_FOUND:
            return None
        raise


class JobFolderOnStorage:
    """Writes and reads the files of one ArrayJob's tasks, through the storage's API."""

    def __init__(self, store: Store, job_name: str) -> None:
        self._store = store
        self.path = f"{OWN_FOLDER}/tes/{job_name}"

    async def create(self) -> None:
        """On a claim, the server could not empty a folder that a task had made."""
        await self._store.write(f"{self.path}/started/.keep", b"")

    async def write_script(self, index: int, text: str) -> None:
        await self._store.write(f"{self.path}/{index}.sh", text.encode())

    async def mark_cancelled(self, index: int) -> None:
        await self._store.write(f"{self.path}/{index}.cancelled", b"")

    async def started(self) -> set[int]:
        return {int(name) for path in await self._files("started") if (name := path.rpartition("/")[2]).isdecimal()}

    async def result(self, index: int) -> TaskResult | None:
        content = await read_if_there(self._store, f"{self.path}/{index}.result")
        return None if content is None else read_result(content)

    async def remove(self) -> None:
        """The scripts hold the tasks' variables, which may be secret."""
        await for_each(self._store.remove, [*await self._files("started"), *await self._files("")])

    async def _files(self, subfolder: str) -> list[str]:
        folder = f"{self.path}/{subfolder}".rstrip("/")
        if not await self._store.is_folder(folder):
            return []
        return [entry.path for entry in (await self._store.children(folder)).files]
