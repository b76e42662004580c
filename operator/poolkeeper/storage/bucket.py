"""Reads and writes a folder of a Google bucket or an Azure container, through obstore."""

import asyncio
import contextlib
import dataclasses
import ipaddress
import itertools
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import AzureStore, GCSStore

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import StorageAddress
from poolkeeper.settings import Settings
from poolkeeper.storage import failures
from poolkeeper.storage.modes import EXECUTABLE_MODE, PLAIN_MODE, is_executable
from poolkeeper.storage.store import CHUNK_BYTES, Children, Entry, Store, normal_path

T = TypeVar("T")
# A credential as obstore takes it: `token`, `access_key` or `sas_token`, and `expires_at`, which may be None.
Token = dict[str, Any]

# A token is renewed this long before it expires.
_RENEWAL_MARGIN = timedelta(minutes=4)
_CALL_SECONDS = 60.0
# The time to upload one part, over a slow line that other uploads share.
_PART_SECONDS = 900.0
_WHOLE_FOLDER_SECONDS = 600.0
_ABORT_SECONDS = 5.0
_PART_BYTES = 8 * 2**20
# Cloud Storage takes 10,000 parts, and Blob Storage more.
_MOST_PARTS = 9_000
_PARTS_AT_ONCE = 4
_PAGE_ENTRIES = 64
# The metadata key that says whether an object is executable, as "true" or "false". Azure takes no hyphen in a key.
_EXECUTABLE = "poolkeeper_executable"
# obstore refuses control characters, and a surrogate stands for a byte that isn't UTF-8.
_UNNAMEABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


async def library_options(endpoint: str, settings: Settings) -> dict[str, Any]:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
        raise Problem(Reason.STORAGE_UNUSABLE, f"the storage endpoint {endpoint} is not an http or https URL")
    # The library's timeout would cut off a long download, so `BucketStore` times each step itself.
    client: dict[str, Any] = {"timeout": timedelta(days=7), "allow_http": endpoint.startswith("http://")}
    if settings.cloud_ca_file:
        try:
            client["root_certificate"] = await asyncio.to_thread(settings.cloud_ca_file.read_bytes)
        except OSError as error:
            raise Problem(Reason.STORAGE_UNUSABLE, f"can't read {settings.cloud_ca_file}: {error.strerror}") from None
    pause = timedelta(seconds=max(0.5 / settings.cloud_speedup, 0.001))
    backoff = {"init_backoff": pause, "max_backoff": 16 * pause, "base": 2}
    retries = {"max_retries": 5, "backoff": backoff, "retry_timeout": timedelta(seconds=_PART_SECONDS)}
    return {"client_options": client, "retry_config": retries}


def refuse_own_login_on_loopback(endpoint: str) -> None:
    """Refuses to use this process's own cloud login for an endpoint on loopback.

    Looking for a login can reach metadata servers, and the login's tokens are not for a server on this machine.
    """
    host = urlsplit(endpoint).hostname or ""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if is_loopback:
        message = f"your own cloud login is never sent to {endpoint}; set storage.credentialsSecret"
        raise Problem(Reason.INVALID_CREDENTIALS, message)


class Tokens:
    """Caches the credential for a bucket or a container, and renews it before it expires."""

    def __init__(self, fetch: Callable[[], Awaitable[Token]]) -> None:
        self._fetch = fetch
        self._token: Token = {}
        self._fetching = asyncio.Lock()

    async def renew(self) -> None:
        """Fetches a new token unless the cached one has time left. Call this before each request."""
        async with self._fetching:
            expiry = self._token.get("expires_at")
            if not self._token or (expiry and expiry - _RENEWAL_MARGIN < datetime.now(UTC)):
                self._token = await self._fetch()

    def latest(self) -> Any:
        """obstore calls this from threads that have no event loop, so it can't wait for a new token."""
        return self._token


class BucketStore(Store):
    """Presents the objects below one prefix of a bucket or a container as files."""

    versions_identify_bytes = True

    def __init__(self, objects: AzureStore | GCSStore, address: StorageAddress, tokens: Tokens) -> None:
        self._objects = objects
        self._address = address
        self._tokens = tokens
        self._known_not_to_be_files: set[str] = set()

    def url(self, path: str) -> str:
        address = self._address
        host = f"{address.account}.blob.core.windows.net/" if address.account else ""
        return f"{address.scheme}://{host}{address.bucket}/{address.key(normal_path(path))}".rstrip("/")

    def _key(self, path: str) -> str:
        if _UNNAMEABLE.search(path):
            raise Problem(Reason.INVALID_SPEC, f"a name in a bucket must be UTF-8 without control characters: {path!r}")
        if "\\" in path and self._address.account:
            raise Problem(Reason.INVALID_SPEC, f"Blob Storage would turn the backslash into a slash in {path}")
        return self._address.key(normal_path(path)).rstrip("/")

    async def _call(self, verb: str, path: str, call: Callable[[], Awaitable[T]], seconds: float | None) -> T:
        try:
            async with asyncio.timeout(seconds):
                await self._tokens.renew()
                return await call()
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise failures.explain(error, verb, self.url(path)) from None

    async def list(self, prefix: str = "", *, without: str | None = None) -> AsyncGenerator[Entry]:
        async for page in self._pages(prefix):
            wanted = (entry for entry in page if entry.path != normal_path(prefix))
            if without:
                wanted = (entry for entry in wanted if not entry.path.startswith(f"{without}/"))
            for entry in await asyncio.gather(*map(self._unless_folder_marker, wanted)):
                if entry:
                    yield entry

    async def children(self, folder: str) -> Children:
        prefix = self._key(folder) or None
        listing = await self._call(
            "list", folder, lambda: obstore.list_with_delimiter_async(self._objects, prefix), _WHOLE_FOLDER_SECONDS
        )
        children = Children(folders=set(map(self._path, listing["common_prefixes"])))
        listed = (entry for entry in map(self._entry, listing["objects"]) if entry.path != normal_path(folder))
        while batch := tuple(itertools.islice(listed, _PAGE_ENTRIES)):
            files = await asyncio.gather(*map(self._unless_folder_marker, batch))
            for entry, file in zip(batch, files, strict=True):
                if file is None:
                    children.folders.add(entry.path)
                elif file.size or file.path not in children.folders:
                    children.files.append(file)
        return children

    async def _pages(self, prefix: str) -> AsyncIterator[tuple[Entry, ...]]:
        pages = obstore.list(self._objects, self._key(prefix) or None, chunk_size=_PAGE_ENTRIES)
        while page := await self._call("list", prefix, lambda: anext(pages, None), _CALL_SECONDS):
            yield tuple(map(self._entry, page))

    def _entry(self, meta: "obstore.ObjectMeta", mode: int | None = None) -> Entry:
        modified = meta["last_modified"].timestamp()
        return Entry(self._path(meta["path"]), meta["size"], modified, _version(meta["e_tag"]), mode)

    def _path(self, key: str) -> str:
        return key.removeprefix(self._address.folder).strip("/")

    async def _unless_folder_marker(self, entry: Entry) -> Entry | None:
        """Returns None for an empty object with which a mount marks a folder. A listing shows it like an empty file.

        The name of gcsfuse's marker ends in a slash, which obstore drops, so a look-up doesn't find the marker again.
        blobfuse's marker is known by its metadata.
        """
        if entry.size:
            return entry
        return await self.entry(entry.path)

    async def _head(self, path: str) -> "obstore.GetResult | None":
        key = self._key(path)

        async def look() -> "obstore.GetResult | None":
            with contextlib.suppress(FileNotFoundError):
                return await obstore.get_async(self._objects, key, options={"head": True})
            return None

        if not normal_path(path):
            return None
        return await self._call("read", path, look, _CALL_SECONDS)

    async def entry(self, path: str) -> Entry | None:
        found = await self._head(path)
        if found is None or _marks_folder(found):
            return None
        return self._entry(found.meta, _mode(found))

    async def remove(self, path: str) -> None:
        async def delete() -> None:
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._objects, self._key(path))

        await self._call("remove", path, delete, _CALL_SECONDS)

    async def is_folder(self, path: str) -> bool:
        if await anext(self._pages(path), None) or not normal_path(path):
            return True
        found = await self._head(path)
        return found is not None and _marks_folder(found)

    async def read(self, path: str, start: int = 0, *, version: str | None = None) -> AsyncGenerator[bytes]:
        # Servers differ over a range that begins at the very end of a file, so the range begins a byte early.
        surplus = min(start, 1)
        options: obstore.GetOptions = {}
        if start:
            options["range"] = {"offset": start - surplus}
        try:
            found = await self._get(path, version, options)
        except failures.PastTheEnd:
            return
        async for chunk in self._chunks(path, found):
            if wanted := chunk[surplus:]:
                yield wanted
            surplus = 0

    async def read_whole(self, entry: Entry) -> tuple[Entry, bytes]:
        found = await self._get(entry.path, entry.version, {})
        entry = dataclasses.replace(entry, mode=_mode(found))
        return entry, b"".join([chunk async for chunk in self._chunks(entry.path, found)])

    async def _get(self, path: str, version: str | None, options: "obstore.GetOptions") -> "obstore.GetResult":
        key = self._key(path)
        if version:
            options["if_match"] = f'"{version}"'
        return await self._call(
            "read", path, lambda: obstore.get_async(self._objects, key, options=options), _CALL_SECONDS
        )

    async def _chunks(self, path: str, found: "obstore.GetResult") -> AsyncIterator[bytes]:
        chunks = found.stream(min_chunk_size=CHUNK_BYTES)
        while chunk := await self._call("read", path, lambda: anext(chunks, None), _CALL_SECONDS):
            yield bytes(chunk)

    async def require_free_name(self, path: str) -> None:
        """The service would take the file, but a mount shows only one thing under a name."""
        failed = f"can't write {self.url(path)}"
        if await anext(self._pages(path), None):
            raise Problem(Reason.STORAGE_UNUSABLE, f"{failed}: a folder has that name")
        for folder in map(str, PurePosixPath(normal_path(path)).parents):
            if folder in self._known_not_to_be_files:
                continue
            # An empty object may be a folder's marker.
            if await self.size(folder):
                raise Problem(Reason.STORAGE_UNUSABLE, f"{failed}: {self.url(folder)} is not a folder")
            self._known_not_to_be_files.add(folder)

    async def write(
        self, path: str, content: bytes | AsyncIterable[bytes], *, size: int = 0, mode: int = PLAIN_MODE
    ) -> str:
        if not normal_path(path):
            raise Problem(Reason.INVALID_SPEC, f"{self.url(path)} is a folder")
        key = self._key(path)
        metadata = {_EXECUTABLE: "true" if is_executable(mode) else "false"}
        if isinstance(content, bytes):
            put = await self._call(
                "write",
                path,
                lambda: obstore.put_async(self._objects, key, content, attributes=metadata),
                _PART_SECONDS,
            )
            return _version(put["e_tag"])
        return await self._call("write", path, lambda: self._write_parts(key, content, size, metadata), None)

    async def _write_parts(self, key: str, content: AsyncIterable[bytes], size: int, metadata: dict[str, str]) -> str:
        failure: BaseException | None = None

        async def chunks(deadline: asyncio.Timeout) -> AsyncIterator[bytes]:
            nonlocal failure
            try:
                async for chunk in content:
                    if failure:
                        break
                    deadline.reschedule(asyncio.get_running_loop().time() + _PART_SECONDS)
                    await self._tokens.renew()
                    yield chunk
            except Exception as error:
                failure = error
            if failure:
                # When its input fails, the library aborts the upload. Google bills for parts that are left.
                raise OSError("the upload was given up")

        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        deadline = asyncio.timeout(_PART_SECONDS)
        upload = asyncio.ensure_future(
            obstore.put_async(
                self._objects,
                key,
                chunks(deadline),
                attributes=metadata,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )
        )
        try:
            async with deadline:
                return _version((await asyncio.shield(upload))["e_tag"])
        except BaseException as error:
            if not failure:
                failure = error
            with contextlib.suppress(Exception):
                await asyncio.wait_for(upload, _ABORT_SECONDS)
            if isinstance(error, asyncio.CancelledError):
                raise error from None
            raise failure from None


def _version(e_tag: str | None) -> str:
    # Azure quotes an ETag in a header, but not in a listing.
    return (e_tag or "").strip('"')


def _mode(found: "obstore.GetResult") -> int | None:
    return {"true": EXECUTABLE_MODE, "false": PLAIN_MODE}.get(found.attributes.get(_EXECUTABLE, ""))


def _marks_folder(found: "obstore.GetResult") -> bool:
    return found.attributes.get("hdi_isfolder") == "true"
