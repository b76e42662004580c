"""Decides whether a file of the target already has the bytes of the source's."""

from poolkeeper.storage.notes import Notes
from poolkeeper.storage.store import CHUNK_BYTES, Entry, Store


class FileComparison:
    """Only checksums count. Sizes, times and inodes can all stay as they were while a file's bytes change."""

    def __init__(self, source: Store, target: Store, notes: Notes) -> None:
        self._source = source
        self._target = target
        self._notes = notes

    async def has_same_bytes(self, original: Entry, present: Entry) -> bool:
        """It may say no about a large object that was written again with the same bytes."""
        if original.size != present.size:
            return False
        wanted = await self._checksum(self._source, original)
        return wanted is not None and wanted == await self._checksum(self._target, present)

    async def record_copy(self, original: Entry, target_path: str, target_version: str, checksum: str) -> None:
        await self._note(self._source, original.path, original.version, checksum)
        await self._note(self._target, target_path, target_version, checksum)

    async def _checksum(self, store: Store, entry: Entry) -> str | None:
        if store.versions_identify_bytes and (noted := await self._notes.checksum(store.url(entry.path))):
            if noted.version == entry.version:
                return noted.checksum
            if entry.size > CHUNK_BYTES:
                # It has probably changed, and reading it would take as long as copying it.
                return None
        checksum = await store.checksum(entry)
        await self._note(store, entry.path, entry.version, checksum)
        return checksum

    async def _note(self, store: Store, path: str, version: str, checksum: str) -> None:
        if store.versions_identify_bytes and version:
            await self._notes.add_checksum(store.url(path), version, checksum)
