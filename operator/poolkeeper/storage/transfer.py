"""Copies files from one store to another, several at once, in bounded memory."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.storage.copy_cache import CopyCache
from poolkeeper.storage.modes import guess_mode, is_executable, with_run_bits
from poolkeeper.storage.name_clashes import NameClashes, open_name_clashes
from poolkeeper.storage.store import CHUNK_BYTES, Entry, Sha256, Store, WrongStart, no_such_file, wrong_size

FILES_AT_ONCE = 16
# Each large file holds several parts in memory.
_LARGE_FILES_AT_ONCE = 3
_LISTED_AHEAD = 1000
_FAILURES_KEPT = 10
# An error with one of these reasons would hit every other file too, so it ends the whole copy.
_FATAL = (Reason.INVALID_CREDENTIALS, Reason.CLOUD_UNAVAILABLE)


@dataclass
class CopyTotals:
    """Counts the files and bytes that were copied, skipped or failed. It is kept up to date while a copy runs."""

    copied_files: int = 0
    copied_bytes: int = 0
    skipped_files: int = 0
    # Includes the bytes that an interrupted copy had already written.
    skipped_bytes: int = 0
    failed_files: int = 0
    first_failures: list[str] = field(default_factory=list)
    # None until the whole source has been listed.
    total_bytes: int | None = None
    # Local files that an earlier run downloaded, and that have since left the storage.
    no_longer_on_storage: list[str] = field(default_factory=list)

    def fail(self, problem: Problem) -> None:
        self.failed_files += 1
        if len(self.first_failures) < _FAILURES_KEPT:
            self.first_failures.append(str(problem))


class FileCopy(NamedTuple):
    """Names one file of the source, and the path that it is to have in the target."""

    original: Entry
    target_path: str
    # False if the target is known not to have the file, which saves a look-up.
    may_exist: bool = True


class FileComparison:
    """Decides whether a file of the target already has the bytes of the source's file.

    Only checksums count. Sizes, times and inodes can all stay as they were while a file's bytes change.
    """

    def __init__(self, source: Store, target: Store, notes: CopyCache) -> None:
        self._source = source
        self._target = target
        self._notes = notes

    async def has_same_bytes(self, original: Entry, present: Entry) -> bool:
        """May return False for a large object that was written again with the same bytes."""
        if original.size != present.size:
            return False
        wanted = await self._checksum(self._source, original)
        return wanted is not None and wanted == await self._checksum(self._target, present)

    async def record_copy(self, original: Entry, target_path: str, target_version: str, checksum: str) -> None:
        await self._record_checksum(self._source, original.path, original.version, checksum)
        await self._record_checksum(self._target, target_path, target_version, checksum)

    async def _checksum(self, store: Store, entry: Entry) -> str | None:
        """Returns the file's checksum, or None if the file is not worth reading for it."""
        if store.versions_identify_bytes and (cached := await self._notes.checksum(store.url(entry.path))):
            if cached.version == entry.version:
                return cached.checksum
            if entry.size > CHUNK_BYTES:
                # The object has probably changed, and reading it would take as long as copying it.
                return None
        checksum = await store.checksum(entry)
        await self._record_checksum(store, entry.path, entry.version, checksum)
        return checksum

    async def _record_checksum(self, store: Store, path: str, version: str, checksum: str) -> None:
        if store.versions_identify_bytes and version:
            await self._notes.add_checksum(store.url(path), version, checksum)


class Transfer:
    """Runs one copy between two stores, and skips the files that the target already has.

    `on_done` is called for each file that was copied or skipped.
    """

    def __init__(
        self,
        source: Store,
        target: Store,
        notes: CopyCache,
        totals: CopyTotals,
        on_done: Callable[[FileCopy], Awaitable[None]] | None = None,
    ) -> None:
        self._source = source
        self._target = target
        self._notes = notes
        self._totals = totals
        self._on_done = on_done
        self._comparison = FileComparison(source, target, notes)
        self._large_files = asyncio.Semaphore(_LARGE_FILES_AT_ONCE)
        self._waiting: asyncio.Queue[FileCopy] = asyncio.Queue(_LISTED_AHEAD)

    async def run(self, files: AsyncIterator[FileCopy]) -> None:
        """A file that fails is counted in the totals, and the others go on."""
        async with open_name_clashes() as clashes:
            await self._copy_all(files, clashes)
            # Without a flush, a checksum that was recorded a moment ago might not be found for the check below.
            await self._notes.flush()
            for source_path, target_path in await clashes.suspects():
                await self._check_not_overwritten(source_path, target_path)

    async def _copy_all(self, files: AsyncIterator[FileCopy], clashes: NameClashes) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(self._work(clashes)) for _ in range(FILES_AT_ONCE)]
                listed_bytes = 0
                async for file in files:
                    listed_bytes += file.original.size
                    await self._waiting.put(file)
                self._totals.total_bytes = listed_bytes
                await self._waiting.join()
                for worker in workers:
                    worker.cancel()
        # Not `except*`: Python 3.11.2, which Debian 12 has, wraps what that clause raises in a new group.
        except ExceptionGroup as failures:
            if all(isinstance(failure, Problem) for failure in failures.exceptions):
                raise failures.exceptions[0] from None
            raise

    async def _work(self, clashes: NameClashes) -> None:
        while True:
            file = await self._waiting.get()
            try:
                # The path is resolved before the copy, because the copy replaces a link to a file.
                real_path = await self._target.real_path(file.target_path)
                await self._copy(file)
            except Problem as problem:
                if problem.cause.reason in _FATAL:
                    raise
                self._totals.fail(problem)
            else:
                await clashes.add(file.original.path, file.target_path, real_path)
                if self._on_done:
                    await self._on_done(file)
            self._waiting.task_done()

    async def _copy(self, file: FileCopy) -> None:
        original = file.original
        present = await self._target.entry(file.target_path) if file.may_exist else None
        if file.may_exist and present is None:
            await self._target.require_free_name(file.target_path)
        may_be_same = present is not None and present.size == original.size
        is_large = original.size > CHUNK_BYTES
        # A bucket lists no modes. A small file brings its own when it is read.
        if original.mode is None and (may_be_same or is_large):
            original = await _existing(self._source, original.path)
        if present and await self._keep_if_same(original, present):
            return
        if is_large:
            async with self._large_files:
                await self._copy_large(original, file.target_path)
        else:
            await self._copy_small(original, file.target_path)
        self._totals.copied_files += 1

    async def _keep_if_same(self, original: Entry, present: Entry) -> bool:
        """Keeps the target's file if it has the right bytes, and has or can be given the right run bits."""
        if not await self._comparison.has_same_bytes(original, present):
            return False
        # Both files have the same bytes, so the guess can read the one that is not in the bucket.
        mode = await _guessed_mode(self._source, original) if present.mode is None else present.mode
        if original.mode is None:
            must_run = is_executable(mode) or is_executable(await _guessed_mode(self._target, present))
        else:
            must_run = is_executable(original.mode)
        has_changed = False
        if is_executable(mode) != must_run:
            afterwards = await self._target.change_mode(present.path, with_run_bits(mode, must_run))
            if afterwards is None:
                return False
            has_changed = afterwards.mode != mode
        if has_changed:
            self._totals.copied_files += 1
        else:
            self._totals.skipped_files += 1
        self._totals.skipped_bytes += original.size
        return True

    async def _copy_small(self, original: Entry, path: str) -> None:
        original, content = await self._source.read_whole(original)
        if len(content) != original.size:
            raise wrong_size(self._source.url(original.path), len(content), original.size)
        mode = guess_mode(content) if original.mode is None else original.mode
        version = await self._target.write(path, content, mode=mode)
        self._totals.copied_bytes += original.size
        await self._comparison.record_copy(original, path, version, hashlib.sha256(content).hexdigest())

    async def _copy_large(self, original: Entry, path: str) -> None:
        source = self._source
        totals = self._totals
        checksum = ""

        async def read_rest(start: int, digest: Sha256) -> AsyncIterator[bytes]:
            nonlocal checksum
            totals.skipped_bytes += start
            size = start
            async for chunk in source.read(original.path, start, version=original.version):
                size += len(chunk)
                if size > original.size:
                    break
                digest.update(chunk)
                totals.copied_bytes += len(chunk)
                yield chunk
            if size != original.size:
                raise wrong_size(source.url(original.path), size, original.size)
            checksum = digest.hexdigest()
            if start and not source.versions_identify_bytes and checksum != await source.checksum(original):
                totals.skipped_bytes -= start
                totals.copied_bytes -= size - start
                raise WrongStart

        version = await self._target.resume(path, original, read_rest)
        await self._comparison.record_copy(original, path, version, checksum)

    async def _check_not_overwritten(self, source_path: str, target_path: str) -> None:
        original = await _existing(self._source, source_path)
        present = await _existing(self._target, target_path)
        if not await self._comparison.has_same_bytes(original, present):
            message = (
                f"{self._target.url(target_path)} was overwritten by another file of this copy: "
                "their names lead to one file, through a link or because that disk ignores case"
            )
            self._totals.fail(Problem(Reason.STORAGE_UNUSABLE, message))


async def _existing(store: Store, path: str) -> Entry:
    if entry := await store.entry(path):
        return entry
    raise no_such_file(store.url(path))


async def _guessed_mode(store: Store, entry: Entry) -> int:
    async with contextlib.aclosing(store.read(entry.path)) as chunks:
        return guess_mode(await anext(chunks, b""))
