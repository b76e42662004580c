"""Reads the output that nodes have uploaded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure import uploads
from poolkeeper.backends.azure.uploads import Archive
from poolkeeper.backends.output import TryAddress
from poolkeeper.backends.provider import SecretReader
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.settings import Settings
from poolkeeper.storage import Store, open_store


async def storage_credentials(
    field: str, secret_name: str | None, secret: SecretReader, batch_secret: Mapping[str, str] | None
) -> dict[str, str] | None:
    """Return the credentials for the storage that the pool's `field` names, or None to use this process's identity."""
    if secret_name:
        return await secret(secret_name)
    if batch_secret is None:
        return None
    # The key of a Batch account opens no storage, but a service principal may.
    if "clientSecret" in batch_secret:
        return {key: value for key, value in batch_secret.items() if key != "accountKey"}
    raise Problem(Reason.INVALID_CREDENTIALS, f"{field} has no credentialsSecret to read it with")


class ArchivedFile(NamedTuple):
    """A try's standard output or standard error, as uploaded to Blob Storage."""

    store: Store
    path: str
    size: int

    async def read(self, start: int) -> AsyncIterator[bytes]:
        if start < self.size:
            async with contextlib.aclosing(self.store.read(self.path, start)) as chunks:
                async for chunk in chunks:
                    yield chunk


class ArchiveReader:
    """Finds uploaded output in a pool's archives, each of which is opened at first use.

    An error from one archive is raised only if no other archive has the answer.
    """

    def __init__(
        self, pool: Pool, secret: SecretReader, batch_secret: Mapping[str, str] | None, settings: Settings
    ) -> None:
        """`batch_secret` is the pool's credentials Secret, or None to use this process's identity."""
        self.archives = uploads.archives(pool.spec)
        self._secret = secret
        self._batch_secret = batch_secret
        self._settings = settings
        self._stores: dict[Archive, Store] = {}
        self._exits = contextlib.AsyncExitStack()
        self._opening = asyncio.Lock()

    async def aclose(self) -> None:
        await self._exits.aclose()

    async def _store(self, archive: Archive) -> Store:
        async with self._opening:
            if archive not in self._stores:
                credentials = await storage_credentials(
                    archive.field, archive.credentials_secret, self._secret, self._batch_secret
                )
                opening = open_store(archive.address, credentials, self._settings)
                self._stores[archive] = await self._exits.enter_async_context(opening)
        return self._stores[archive]

    async def find(self, tried: TryAddress, stream: str) -> ArchivedFile | None:
        failure = None
        for archive in self.archives:
            try:
                store = await self._store(archive)
                path = archive.path(tried, stream)
                if (size := await store.size(path)) is not None:
                    return ArchivedFile(store, path, size)
            except Problem as problem:
                failure = failure or problem
        if failure:
            raise failure
        return None

    async def attempts(self, job: JobRef, task: int) -> set[int]:
        failure = None
        found: set[int] = set()
        for archive in self.archives:
            folder = archive.task_folder(job, task)
            try:
                async for entry in (await self._store(archive)).list(folder):
                    attempt, _, _ = entry.path.removeprefix(f"{folder}/").partition("/")
                    if attempt.isdecimal():
                        found.add(int(attempt))
            except Problem as problem:
                failure = failure or problem
        if failure and not found:
            raise failure
        return found
