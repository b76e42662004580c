"""Stores buckets as folders, and their objects as files."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import shutil
import stat
import uuid
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from poolkeeper.sandbox.storage.wire import StorageError

_OPEN_LISTINGS = 64


@dataclass(frozen=True)
class StoredObject:
    """An object in a bucket, with the file that holds it.

    A folder is shown as the empty object that a mount leaves for it, whose name ends in a slash.
    """

    name: str
    file: Path
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def size(self) -> int:
        return 0 if self.is_folder else self.status.st_size

    @property
    def generation(self) -> str:
        """The version of the object. It survives a rename or a chmod, and changes with every upload."""
        return f"{self.status.st_mtime_ns:X}{self.status.st_ino:X}{self.size:X}"

    @property
    def content_hash(self) -> str:
        """ETags include this hash, since a real ETag changes with the bytes even if a writer restores the mtime."""
        if not stat.S_ISREG(self.status.st_mode):
            return ""
        return _content_hash(str(self.file), self.generation, self.status.st_ctime_ns)


@functools.lru_cache(maxsize=200_000)
def _content_hash(file: str, _generation: str, _changed: int) -> str:
    try:
        with open(file, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()[:32]
    except OSError:
        return ""


class Buckets:
    """Reads and writes the objects under `root`, where every valid bucket name counts as existing.

    An upload is kept in a folder beside `root` until it is complete.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._uploads = root.with_name(f"{root.name}-uploads")
        # Metadata is keyed by generation, so a file that a task writes through a mount has no metadata.
        self._metadata: dict[str, Mapping[str, str]] = {}
        # Unfinished listings, by bucket, prefix and the last name sent. Starting afresh would read a large folder
        # again for every page.
        self._open_listings: dict[tuple[str, str, str], Iterator[StoredObject]] = {}

    def _file(self, bucket: str, name: str) -> Path:
        parts = name.split("/") if name else []
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]+", bucket) or {"", ".", ".."} & set(parts) or "\0" in name:
            raise StorageError(400, "InvalidResourceName")
        file = self._root.joinpath(bucket, *parts)
        # A container can leave a link here, which must not lead the server to the host's files.
        if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self._root / bucket)):
            raise StorageError(400, "InvalidResourceName")
        return file

    def find(self, bucket: str, name: str) -> StoredObject | None:
        file = self._file(bucket, name)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return StoredObject(name, file, file.stat())
        return None

    def page(self, bucket: str, prefix: str, after: str, count: int) -> list[StoredObject]:
        """Return up to `count` objects whose names have the prefix and sort later than `after`, in name order."""
        walk = self._open_listings.pop((bucket, prefix, after), None)
        if walk is None:
            walk = _walk(self._file(bucket, ""), "", prefix, after)
        page = list(itertools.islice(walk, count))
        if len(page) == count:
            if len(self._open_listings) >= _OPEN_LISTINGS:
                self._open_listings.clear()
            self._open_listings[bucket, prefix, page[-1].name] = walk
        return page

    def metadata(self, stored: StoredObject) -> Mapping[str, str]:
        return self._metadata.get(stored.generation, {})

    async def put(
        self, bucket: str, name: str, content: AsyncIterable[bytes], metadata: Mapping[str, str]
    ) -> StoredObject:
        upload = uuid.uuid4().hex
        try:
            await self.put_part(upload, "whole", content)
            return self._publish(bucket, name, self._part(upload, "whole"), metadata)
        finally:
            self.abort(upload)

    def delete(self, bucket: str, name: str) -> bool:
        """Return False if there is no such object. A folder counts as none, since it is only a prefix of names."""
        stored = self.find(bucket, name)
        if not stored or stored.is_folder:
            return False
        stored.file.unlink()
        return True

    def _part(self, upload: str, part: str) -> Path:
        return self._parts(upload) / f"part-{part.encode().hex()}"

    def _parts(self, upload: str) -> Path:
        return self._uploads / uuid.uuid5(uuid.NAMESPACE_URL, upload).hex

    async def put_part(self, upload: str, part: str, content: AsyncIterable[bytes]) -> None:
        self._parts(upload).mkdir(parents=True, exist_ok=True)
        with self._part(upload, part).open("wb") as file:
            async for chunk in content:
                file.write(chunk)

    def join(
        self, bucket: str, name: str, upload: str, parts: Sequence[str], metadata: Mapping[str, str]
    ) -> StoredObject:
        files = [self._part(upload, part) for part in parts]
        if not all(file.exists() for file in files):
            raise StorageError(400, "InvalidPart")
        self._parts(upload).mkdir(parents=True, exist_ok=True)
        joined = self._parts(upload) / "joined"
        try:
            with joined.open("wb") as whole:
                for file in files:
                    with file.open("rb") as opened:
                        shutil.copyfileobj(opened, whole, 2**20)
                    file.unlink()
            return self._publish(bucket, name, joined, metadata)
        finally:
            self.abort(upload)

    def abort(self, upload: str) -> None:
        shutil.rmtree(self._parts(upload), ignore_errors=True)

    def _publish(self, bucket: str, name: str, draft: Path, metadata: Mapping[str, str]) -> StoredObject:
        """Move a finished upload into place, with modes that let a container's user, who has another uid, write."""
        file = self._file(bucket, name)
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in reversed(file.relative_to(self._root).parents):
            with contextlib.suppress(FileExistsError):
                (self._root / folder).mkdir()
                (self._root / folder).chmod(0o777)
        draft.chmod(0o777)
        try:
            draft.replace(file)
        except (IsADirectoryError, NotADirectoryError):
            raise StorageError(409, "PathConflict") from None
        stored = StoredObject(name, file, file.stat())
        self._metadata[stored.generation] = metadata
        return stored


def _walk(folder: Path, folder_name: str, prefix: str, after: str) -> Iterator[StoredObject]:
    try:
        with os.scandir(folder) as listing:
            children = {}
            for entry in listing:
                if not entry.is_symlink():
                    slash = "/" if entry.is_dir() else ""
                    children[folder_name + entry.name + slash] = entry
    except (FileNotFoundError, NotADirectoryError):
        return
    for name, child in sorted(children.items()):
        is_wanted = name.startswith(prefix) and name > after
        if is_wanted:
            with contextlib.suppress(FileNotFoundError):
                yield StoredObject(name, Path(child.path), child.stat())
        if name.endswith("/") and (is_wanted or prefix.startswith(name) or after.startswith(name)):
            yield from _walk(Path(child.path), name, prefix, after)


def common_prefix(name: str, prefix: str, delimiter: str) -> str | None:
    """What a listing with this delimiter shows in place of the object, or None if it shows the object itself."""
    if not delimiter:
        return None
    first_part, found, _ = name.removeprefix(prefix).partition(delimiter)
    return prefix + first_part + delimiter if found else None
