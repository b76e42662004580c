"""Defines the interface that buckets, containers and folders share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.storage.modes import PLAIN_MODE

CHUNK_BYTES = 2**20
# A file that is being written has a name that starts like this, until it is whole.
DRAFT_PREFIX = ".poolkeeper-draft-"

Sha256: TypeAlias = "hashlib._Hash"
# A function that is given the length and the hash of the part that is there already, and yields the rest of a file.
ReadRest = Callable[[int, Sha256], AsyncIterable[bytes]]


class WrongStart(Exception):
    """The part that an interrupted copy left is not the start of the file that is being copied now."""


@dataclass(frozen=True)
class Entry:
    """Describes one file of a store, as a listing or a look-up found it."""

    # The path, relative to the storage's folder.
    path: str
    size: int
    # Seconds since the epoch.
    modified: float
    # An object's ETag, or a file's size and times.
    version: str
    # The permission bits. None in a bucket's listing, and for an object that `cp` did not upload.
    mode: int | None = PLAIN_MODE


@dataclass
class Children:
    """What lies directly in one folder. Paths are relative to the storage's folder."""

    files: list[Entry] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)


class Store(ABC):
    """Lists, reads and writes the files of one storage.

    Paths are relative to the storage's folder. Every failure is a `Problem`.
    """

    # Whether a file that has kept its path and its version is sure to have kept its bytes.
    versions_identify_bytes = False

    @abstractmethod
    def url(self, path: str) -> str:
        """Returns the file's address, for use in messages. The address holds no secret."""

    @abstractmethod
    def list(self, prefix: str = "", *, without: str | None = None) -> AsyncGenerator[Entry]:
        """Yields the files at any depth below the folder `prefix`: `a/b` finds `a/b/c`, but not `a/bc`.

        `without` is a folder to leave out.
        """

    @abstractmethod
    async def children(self, folder: str) -> Children:
        """Lists one folder, without reading the folders in it."""

    @abstractmethod
    async def entry(self, path: str) -> Entry | None:
        """Returns the file at `path`, or None if there is nothing there, or a folder."""

    async def size(self, path: str) -> int | None:
        entry = await self.entry(path)
        return entry.size if entry else None

    @abstractmethod
    async def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def read(self, path: str, start: int = 0, *, version: str | None = None) -> AsyncGenerator[bytes]:
        """Yields nothing if `start` is at or past the end. Fails if the file is absent, or is not of `version`."""

    async def read_whole(self, entry: Entry) -> tuple[Entry, bytes]:
        """Reads a small file into memory. The entry comes back with its mode, if the listing had left that out."""
        return entry, b"".join([chunk async for chunk in self.read(entry.path, version=entry.version)])

    async def checksum(self, entry: Entry) -> str:
        """Returns the SHA-256 of the file's bytes, in hex."""
        digest = hashlib.sha256()
        size = 0
        async for chunk in self.read(entry.path, version=entry.version):
            digest.update(chunk)
            size += len(chunk)
        if size != entry.size:
            raise wrong_size(self.url(entry.path), size, entry.size)
        return digest.hexdigest()

    async def real_path(self, path: str) -> str:
        """Returns the path with its links resolved, if the store can do that without a call over the network."""
        return path

    async def change_mode(self, path: str, mode: int) -> Entry | None:
        """Returns the file as it is afterwards, or None if the file must be written again to change its mode.

        Some disks accept the change, but leave the mode as it was.
        """
        return None

    async def require_free_name(self, path: str) -> None:
        """Fails if a new file would share its name with a folder, or lie below a file. A disk's `write` does so too."""
        return

    @abstractmethod
    async def write(
        self, path: str, content: bytes | AsyncIterable[bytes], *, size: int = 0, mode: int = PLAIN_MODE
    ) -> str:
        """The file appears whole or not at all. Give the `size` of a long stream. Returns the new version."""

    @abstractmethod
    async def remove(self, path: str) -> None:
        """Removes one file, if it is there."""

    async def resume(self, path: str, original: Entry, read_rest: ReadRest) -> str:
        """Writes a copy of `original`. A store that can keep an interrupted copy reads only the rest."""
        content = read_rest(0, hashlib.sha256())
        return await self.write(path, content, size=original.size, mode=original.mode or PLAIN_MODE)


def normal_path(path: str) -> str:
    """Returns the path without empty parts and `.`, so a slash in front means the storage's own folder."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in path:
        raise Problem(Reason.INVALID_SPEC, f"a path on a storage may not hold .. or a null character: {path!r}")
    return "/".join(parts)


def raise_problem(problem: Problem) -> None:
    raise problem


def no_such_file(url: str) -> Problem:
    return Problem(Reason.INPUT_NOT_FOUND, f"{url} does not exist")


def changed_meanwhile(url: str) -> Problem:
    return Problem(Reason.STORAGE_UNUSABLE, f"{url} changed while it was being read")


def wrong_size(url: str, size: int, listed_size: int) -> Problem:
    return Problem(Reason.STORAGE_UNUSABLE, f"{url} gave {size:,} bytes, but is listed with {listed_size:,}")
