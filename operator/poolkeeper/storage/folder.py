"""Reads and writes a folder of this machine as a store."""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import os
import stat
import threading
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.storage.modes import PLAIN_MODE, PROGRAM_START_BYTES, guess_mode, is_executable, with_run_bits
from poolkeeper.storage.store import (
    CHUNK_BYTES,
    DRAFT_PREFIX,
    Children,
    Entry,
    ReadRest,
    Sha256,
    Store,
    WrongStart,
    changed_meanwhile,
    no_such_file,
    normal_path,
    raise_problem,
)

_ENTRIES_AT_ONCE = 256


class FolderStore(Store):
    """Presents a folder of this machine as a store. A file is written as a draft, and renamed once it is whole.

    Links are followed, since a bucket has none, but out of the folder only if `links_may_leave`. `unlistable` is called
    with the problem for each path that a listing has to leave out.
    """

    def __init__(
        self, root: Path, *, links_may_leave: bool = False, unlistable: Callable[[Problem], None] = raise_problem
    ) -> None:
        self.root = root
        self._links_may_leave = links_may_leave
        self._unlistable = unlistable
        self._old_drafts = _OldDrafts()

    def url(self, path: str) -> str:
        return str(self.root / normal_path(path))

    def _file(self, path: str) -> Path:
        """Returns the path on disk, after checking where its links lead. It blocks, so call it from a thread."""
        file = self.root / normal_path(path)
        if self._links_may_leave or not self._passes_a_link(path):
            return file
        if Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self.root)):
            return file
        raise Problem(Reason.STORAGE_UNUSABLE, f"{file} leads through a link out of {self.root}")

    def _passes_a_link(self, path: str) -> bool:
        """Whether any step of the path below the root is a link.

        This is much cheaper than resolving the whole path, and is asked several times for each file.
        """
        steps = itertools.accumulate(normal_path(path).split("/"), os.path.join)
        return any(os.path.islink(f"{self.root}/{step}") for step in steps if step)

    async def list(self, prefix: str = "", *, without: str | None = None) -> AsyncGenerator[Entry]:
        if not await self.is_folder(prefix):
            return
        walk = self._walk(normal_path(prefix), without, frozenset())
        while batch := await asyncio.to_thread(tuple, itertools.islice(walk, _ENTRIES_AT_ONCE)):
            for found in batch:
                if isinstance(found, Problem):
                    self._unlistable(found)
                else:
                    yield found

    def _walk(self, path: str, without: str | None, ancestors: frozenset[str]) -> Iterator[Entry | Problem]:
        try:
            with _explained("read", self.url(path)):
                file = self._file(path)
                status = file.stat()
                if stat.S_ISREG(status.st_mode):
                    yield _entry(path, status)
                    return
                if not stat.S_ISDIR(status.st_mode):
                    raise Problem(Reason.STORAGE_UNUSABLE, f"{file} is neither a file nor a folder")
                if (real := os.path.realpath(file)) in ancestors:
                    raise Problem(Reason.STORAGE_UNUSABLE, f"{file} is a link to a folder that holds it")
                with os.scandir(file) as children:
                    for child in children:
                        below = normal_path(f"{path}/{child.name}")
                        if below != without and not child.name.startswith(DRAFT_PREFIX):
                            yield from self._walk(below, without, ancestors | {real})
        except Problem as problem:
            yield problem

    async def children(self, folder: str) -> Children:
        children = Children()
        with _explained("read", self.url(folder)):
            names = await asyncio.to_thread(lambda: os.listdir(self._file(folder)))
        paths = [normal_path(f"{folder}/{name}") for name in names if not name.startswith(DRAFT_PREFIX)]
        for path, found in zip(paths, await asyncio.to_thread(tuple, map(self._look_up, paths)), strict=True):
            if isinstance(found, Problem):
                self._unlistable(found)
            elif stat.S_ISDIR(found.st_mode):
                children.folders.add(path)
            elif stat.S_ISREG(found.st_mode):
                children.files.append(_entry(path, found))
            else:
                self._unlistable(Problem(Reason.STORAGE_UNUSABLE, f"{self.url(path)} is neither a file nor a folder"))
        return children

    def _look_up(self, path: str) -> os.stat_result | Problem:
        try:
            with _explained("read", self.url(path)):
                return self._file(path).stat()
        except Problem as problem:
            return problem

    async def _status(self, path: str) -> os.stat_result | None:
        with _explained("read", self.url(path)), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return await asyncio.to_thread(lambda: self._file(path).stat())
        return None

    async def entry(self, path: str) -> Entry | None:
        status = await self._status(path)
        if status and stat.S_ISREG(status.st_mode):
            return _entry(normal_path(path), status)
        return None

    async def remove(self, path: str) -> None:
        with _explained("remove", self.url(path)):
            await asyncio.to_thread(lambda: self._file(path).unlink(missing_ok=True))

    async def is_folder(self, path: str) -> bool:
        status = await self._status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    async def read(self, path: str, start: int = 0, *, version: str | None = None) -> AsyncGenerator[bytes]:
        def next_chunk(opened: BinaryIO, offset: int) -> bytes:
            chunk = os.pread(opened.fileno(), CHUNK_BYTES, offset)
            if version not in (None, _version(os.fstat(opened.fileno()))):
                raise changed_meanwhile(self.url(path))
            return chunk

        with _explained("read", self.url(path)), await asyncio.to_thread(lambda: self._file(path).open("rb")) as opened:
            while chunk := await asyncio.to_thread(next_chunk, opened, start):
                start += len(chunk)
                yield chunk

    async def read_whole(self, entry: Entry) -> tuple[Entry, bytes]:
        def read_at_once() -> bytes:
            with self._file(entry.path).open("rb") as opened:
                # One byte more shows a file that is longer than its listed size.
                content = opened.read(entry.size + 1)
                if _version(os.fstat(opened.fileno())) != entry.version:
                    raise changed_meanwhile(self.url(entry.path))
                return content

        with _explained("read", self.url(entry.path)):
            return entry, await asyncio.to_thread(read_at_once)

    async def checksum(self, entry: Entry) -> str:
        if entry.size > CHUNK_BYTES:
            return await super().checksum(entry)
        _, content = await self.read_whole(entry)
        return hashlib.sha256(content).hexdigest()

    async def real_path(self, path: str) -> str:
        def resolve() -> str:
            if not self._passes_a_link(path):
                return path
            return os.path.relpath(os.path.realpath(self.url(path)), os.path.realpath(self.root))

        return await asyncio.to_thread(resolve)

    async def change_mode(self, path: str, mode: int) -> Entry | None:
        try:
            await asyncio.to_thread(lambda: self._file(path).chmod(mode))
        except OSError:
            return None
        return await self.entry(path)

    async def write(
        self, path: str, content: bytes | AsyncIterable[bytes], *, size: int = 0, mode: int = PLAIN_MODE
    ) -> str:
        def begin() -> _Draft:
            return _Draft(self._file(path), uuid.uuid4().hex, mode)

        def write_at_once(whole: bytes) -> str:
            with begin().discarded_on_failure() as draft:
                draft.opened.write(whole)
                return draft.publish()

        with _explained("write", self.url(path)):
            if isinstance(content, bytes):
                return await asyncio.to_thread(write_at_once, content)
            with (await asyncio.to_thread(begin)).discarded_on_failure() as draft:
                await draft.append(content)
                return await asyncio.to_thread(draft.publish)

    async def resume(self, path: str, original: Entry, read_rest: ReadRest) -> str:
        def begin() -> _Draft:
            draft_id = _digest(f"{original.path} {original.version} {original.mode}")
            draft = _Draft(self._file(path), draft_id, original.mode or PLAIN_MODE)
            self._old_drafts.remove_all_but(draft.path)
            return draft

        with _explained("write", self.url(path)):
            draft = await asyncio.to_thread(begin)
            with draft.opened:
                try:
                    await draft.append(read_rest(*await draft.size_and_hash()))
                except WrongStart:
                    await asyncio.to_thread(draft.opened.truncate, 0)
                    await draft.append(read_rest(0, hashlib.sha256()))
                return await asyncio.to_thread(draft.publish_as_copy_of, original)


class _OldDrafts:
    """Finds the drafts that interrupted copies left. Each folder is listed once, however many files go there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listed_folders: set[Path] = set()
        self._by_stem: dict[Path, list[Path]] = {}

    def remove_all_but(self, draft: Path) -> None:
        """Removes the other drafts of the same file, such as those of an older version of the original."""
        with self._lock:
            if draft.parent not in self._listed_folders:
                self._list(draft.parent)
            drafts_of_file = self._by_stem.pop(_without_draft_id(draft), [])
        for other in drafts_of_file:
            if other != draft:
                other.unlink(missing_ok=True)

    def _list(self, folder: Path) -> None:
        with os.scandir(folder) as children:
            for child in children:
                if child.name.startswith(DRAFT_PREFIX):
                    draft = folder / child.name
                    self._by_stem.setdefault(_without_draft_id(draft), []).append(draft)
        self._listed_folders.add(folder)


def _without_draft_id(draft: Path) -> Path:
    return draft.with_name(draft.name.rpartition("-")[0])


class _Draft:
    """Holds a file that is being written, beside its final name. An old draft with this `draft_id` is continued."""

    def __init__(self, file: Path, draft_id: str, mode: int) -> None:
        # Renaming would replace a device such as /dev/null.
        if file.exists() and not file.is_file():
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't write {file}: it is there already, and is not a file")
        self._file = file
        self.path = file.with_name(f"{DRAFT_PREFIX}{_digest(file.name)}-{draft_id}")
        file.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        self.opened = os.fdopen(os.open(self.path, flags, mode | stat.S_IRUSR | stat.S_IWUSR), "ab")
        try:
            fcntl.flock(self.opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.opened.close()
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't write {file}: another copy is writing it") from None
        except OSError:
            pass  # Some network file systems have no locks.

    @contextlib.contextmanager
    def discarded_on_failure(self) -> Iterator["_Draft"]:
        try:
            with self.opened:
                yield self
        except BaseException:
            self.path.unlink(missing_ok=True)
            raise

    async def size_and_hash(self) -> tuple[int, Sha256]:
        kept = self.opened.tell()
        digest = hashlib.sha256()
        for offset in range(0, kept, CHUNK_BYTES):
            digest.update(await asyncio.to_thread(os.pread, self.opened.fileno(), CHUNK_BYTES, offset))
        return kept, digest

    async def append(self, content: AsyncIterable[bytes]) -> None:
        async for chunk in content:
            await asyncio.to_thread(self.opened.write, chunk)

    def publish_as_copy_of(self, original: Entry) -> str:
        self.opened.flush()
        descriptor = self.opened.fileno()
        status = os.fstat(descriptor)
        # On a file system without locks, two copies can append to one draft.
        if status.st_size != original.size:
            self.path.unlink(missing_ok=True)
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't write {self._file}: another copy is writing it")
        if original.mode is None and is_executable(guess_mode(os.pread(descriptor, PROGRAM_START_BYTES, 0))):
            # A disk that keeps no modes may refuse.
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, with_run_bits(stat.S_IMODE(status.st_mode), executable=True))
        return self.publish()

    def publish(self) -> str:
        self.opened.flush()
        # A network file system reports a full disk only on closing. Closing a duplicate keeps the lock.
        os.close(os.dup(self.opened.fileno()))
        self.path.replace(self._file)
        return _version(os.fstat(self.opened.fileno()))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _version(status: os.stat_result) -> str:
    # The ctime moves even when an editor puts the mtime back.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, status.st_mtime, _version(status), status.st_mode & 0o777)


@contextlib.contextmanager
def _explained(verb: str, file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if verb == "read" and isinstance(error, FileNotFoundError):
            missing = f"the target of the link {file}" if os.path.islink(file) else file
            raise no_such_file(missing) from None
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise Problem(Reason.STORAGE_UNUSABLE, f"can't {verb} {file}: {cause}") from None
