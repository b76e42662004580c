"""Works out which files `cp SOURCE TARGET` means, and copies them."""

import asyncio
import os
import posixpath
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import ON_POOL, OWN_FOLDER
from poolkeeper.storage.copy_cache import CopyCache, Download, open_copy_cache
from poolkeeper.storage.folder import FolderStore
from poolkeeper.storage.store import Entry, Store, no_such_file, normal_path
from poolkeeper.storage.transfer import FILES_AT_ONCE, CopyTotals, FileCopy, Transfer


class CopyRequest(NamedTuple):
    """The parsed arguments of a copy between a local path and a path on a pool's storage."""

    pool: str
    # Both paths are as the user wrote them, since a slash at the end means a folder.
    pool_path: str
    local_path: str
    is_upload: bool

    @classmethod
    def of(cls, source: str, target: str) -> "CopyRequest":
        from_pool = ON_POOL.fullmatch(source)
        to_pool = ON_POOL.fullmatch(target)
        on_pool = from_pool or to_pool
        local_path = source if to_pool else target
        if not on_pool or (from_pool and to_pool) or not local_path:
            advice = "write ./ before a local name that holds a colon"
            raise Problem(Reason.INVALID_SPEC, f"give one local path and one POOL:path; {advice}")
        if on_pool["path"].startswith("//"):
            raise Problem(Reason.INVALID_SPEC, f"{on_pool.string} is a URL; name a pool's storage as POOL:path")
        # Raises for an invalid path.
        normal_path(on_pool["path"])
        return cls(on_pool["pool"], on_pool["path"], local_path, is_upload=bool(to_pool))


class _Side(NamedTuple):
    """The source or the target of a copy."""

    store: Store
    path: str
    as_written: str

    @property
    def must_be_folder(self) -> bool:
        return posixpath.basename(self.as_written) in ("", ".", "..")

    async def file(self) -> Entry | None:
        entry = None if self.must_be_folder else await self.store.entry(self.path)
        # Some tools mark a bucket's folder with an empty object of the same name, and nothing else.
        if entry and not entry.size and await self.store.is_folder(self.path):
            return None
        return entry


async def copy(request: CopyRequest, storage: Store, totals: CopyTotals) -> None:
    on_pool = _Side(storage, normal_path(request.pool_path), request.pool_path)
    real = Path(os.path.realpath(request.local_path))
    disk = FolderStore(real, links_may_leave=request.is_upload, unlistable=totals.fail)
    local = _Side(disk, "", request.local_path)
    source, target = (local, on_pool) if request.is_upload else (on_pool, local)
    if original := await source.file():
        files = _one_file(original, posixpath.basename(source.as_written), target)
    else:
        await _require_folders(source, target)
        # The storage's own folder is left out, unless the path on the pool lies in it.
        files = _contents(source, target, without=None if on_pool.path else OWN_FOLDER)
    async with open_copy_cache() as notes:
        on_done = None if request.is_upload else partial(_record_download, notes, request.pool, disk)
        await Transfer(source.store, target.store, notes, totals, on_done).run(files)
        if not request.is_upload and not original and not totals.failed_files:
            totals.no_longer_on_storage += await _no_longer_on_storage(notes, request.pool, on_pool, local)
    if totals.failed_files:
        unnamed = totals.failed_files - len(totals.first_failures)
        more = f"; and {unnamed} more" if unnamed else ""
        raise Problem(Reason.STORAGE_UNUSABLE, "; ".join(totals.first_failures) + more)


async def _record_download(notes: CopyCache, pool: str, disk: Store, file: FileCopy) -> None:
    await notes.add_download(Download(disk.url(file.target_path), f"{pool}:{file.original.path}"))


async def _no_longer_on_storage(notes: CopyCache, pool: str, on_pool: _Side, local: _Side) -> list[str]:
    """The local files that were downloaded from this folder of the storage, and are no longer there."""
    local_folder = local.store.url("")

    async def name_if_gone(download: Download) -> str | None:
        relative_path = os.path.relpath(download.file, local_folder)
        path = posixpath.join(on_pool.path, relative_path)
        if download.source != f"{pool}:{path}" or not await asyncio.to_thread(os.path.isfile, download.file):
            return None
        # The file may exist though this copy skipped it, as it does those in the storage's own folder.
        if await on_pool.store.entry(path):
            return None
        return os.path.join(local.as_written, relative_path)

    names: list[str] = []
    async for page in notes.earlier_downloads(local_folder, FILES_AT_ONCE):
        names += filter(None, await asyncio.gather(*map(name_if_gone, page)))
    return names


async def _one_file(original: Entry, name: str, target: _Side) -> AsyncIterator[FileCopy]:
    if target.must_be_folder:
        await _require_no_file(target)
    is_into_folder = target.must_be_folder or await target.store.is_folder(target.path)
    yield FileCopy(original, posixpath.join(target.path, name) if is_into_folder else target.path)


async def _contents(source: _Side, target: _Side, without: str | None) -> AsyncIterator[FileCopy]:
    may_exist = await target.store.is_folder(target.path)
    async for original in source.store.list(source.path, without=without):
        relative_path = original.path.removeprefix(source.path).lstrip("/")
        yield FileCopy(original, posixpath.join(target.path, relative_path), may_exist)


async def _require_no_file(side: _Side) -> None:
    if await side.store.entry(side.path) and not await side.store.is_folder(side.path):
        raise Problem(Reason.INVALID_SPEC, f"{side.store.url(side.path)} is a file, not a folder")


async def _require_folders(source: _Side, target: _Side) -> None:
    source_url = source.store.url(source.path)
    target_url = target.store.url(target.path)
    if not await source.store.is_folder(source.path):
        await _require_no_file(source)
        if isinstance(source.store, FolderStore) and os.path.exists(source_url):
            raise Problem(Reason.INVALID_SPEC, f"{source.as_written} is neither a file nor a folder")
        raise no_such_file(source_url)
    await _require_no_file(target)
    are_both_local = isinstance(source.store, FolderStore) and isinstance(target.store, FolderStore)
    if are_both_local and Path(os.path.realpath(target_url)).is_relative_to(os.path.realpath(source_url)):
        raise Problem(Reason.INVALID_SPEC, f"can't copy {source_url} into itself, at {target_url}")
