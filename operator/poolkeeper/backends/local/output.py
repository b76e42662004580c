"""Reads tasks' output from a job's folder, which is on this machine or in the operator's pod."""

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator
from pathlib import Path

from poolkeeper.backends.local.folder import output_pattern
from poolkeeper.backends.output import Chunk, OperatorShell, TryAddress
from poolkeeper.jobs.snapshot import JobRef

_CHUNK_BYTES = 2**18


class _FolderHere:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def names(self, pattern: str) -> list[str]:
        return [file.name for file in await asyncio.to_thread(list, self._path.glob(pattern))]

    async def read(self, name: str, offset: int) -> AsyncIterator[bytes]:
        with await asyncio.to_thread((self._path / name).open, "rb") as file:
            # A try that was interrupted starts its file afresh.
            file.seek(min(offset, os.fstat(file.fileno()).st_size))
            while content := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                yield content


class _FolderInPod:
    def __init__(self, path: Path, shell: OperatorShell) -> None:
        self._path = path
        self._shell = shell

    async def names(self, pattern: str) -> list[str]:
        script = f'for file in {shlex.quote(str(self._path))}/{pattern}; do basename "$file"; done'
        return b"".join([content async for content in self._shell(["sh", "-c", script])]).decode().split()

    def read(self, name: str, offset: int) -> AsyncIterator[bytes]:
        return self._shell(["tail", "-c", f"+{offset + 1}", str(self._path / name)])


class FileOutput:
    """Follows the log file of one try. Each read yields only the bytes that are new."""

    # A file never lags, so it is whole once its try is known to have ended.
    is_complete = True

    def __init__(self, folder: _FolderHere | _FolderInPod, address: TryAddress) -> None:
        self._folder = folder
        self.address = address
        self._offset = 0

    async def read_new(self) -> AsyncIterator[Chunk]:
        name = output_pattern(self.address.job.rerun, self.address.task, self.address.attempt)
        async for content in self._folder.read(name, self._offset):
            self._offset += len(content)
            yield Chunk(content)


class FolderReader:
    """Finds a try's log file in a job's folder, on this machine if it is readable, and else in the operator's pod."""

    def __init__(self, path: Path, shell: OperatorShell) -> None:
        self._folder: _FolderHere | _FolderInPod
        if os.access(path, os.R_OK | os.X_OK):
            self._folder = _FolderHere(path)
        else:
            self._folder = _FolderInPod(path, shell)

    async def find(self, job: JobRef, task: int, attempt: int | None) -> FileOutput | None:
        names = await self._folder.names(output_pattern(job.rerun, task, None))
        begun = [
            int(found["attempt"]) for name in names if (found := re.fullmatch(r"\d+\.(?P<attempt>\d+)\.log", name))
        ]
        wanted = [number for number in begun if attempt in (None, number)]
        if not wanted:
            return None
        return FileOutput(self._folder, TryAddress(job, task, max(wanted)))

    async def close(self) -> None:
        """Does nothing, since the reader holds no file open."""
