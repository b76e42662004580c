"""A pool's connection to Google, and the reads that the pool shares with other pools."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import SharedRead, require_identity_grant
from poolkeeper.backends.google.client import ConnectGoogle, GoogleClient
from poolkeeper.backends.google.log_quota import LogQuota
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.pool_quota import PoolQuota
from poolkeeper.backends.google.quota import ProjectQuota
from poolkeeper.backends.google.states import BatchJob
from poolkeeper.backends.provider import Context, SecretReader
from poolkeeper.jobs.pool import Pool
from poolkeeper.storage import Store, open_store


class GoogleLogin(NamedTuple):
    """The project, region and key that a pool signs in with. Pools with equal logins see the same objects."""

    project: str
    region: str
    # None for the operator's own identity.
    key: str | None

    @classmethod
    def of(cls, pool: Pool, secret: dict[str, str] | None) -> "GoogleLogin":
        google = google_of(pool.spec)
        key = None if secret is None else secret.get("key.json", "")
        return cls(google.project, google.region, key)


async def read_secret(pool: Pool, secret: SecretReader, context: Context) -> dict[str, str] | None:
    """The pool's credentials Secret, or None if the pool uses the operator's identity and is allowed to."""
    google = google_of(pool.spec)
    if google.credentials_secret is None:
        require_identity_grant(context.settings, pool, google.project)
        return None
    return await secret(google.credentials_secret)


class RegionReads:
    """The reads that all pools with one login share, so that more pools don't mean more calls."""

    def __init__(self) -> None:
        self.jobs: SharedRead[dict[str, BatchJob]] = SharedRead()
        # The uids of the ArrayJobs that have a wave which has not ended.
        self.active_jobs: SharedRead[set[str]] = SharedRead()
        self.quotas: SharedRead[None] = SharedRead()

    async def close(self) -> None:
        pass


class GoogleConnection:
    """Holds a pool's client, and replaces the client when the pool's login changes."""

    def __init__(
        self, pool: Pool, secret: SecretReader, context: Context, connect: ConnectGoogle, quota: PoolQuota
    ) -> None:
        self._pool = pool
        self._secret = secret
        self._context = context
        self._connect = connect
        self._quota = quota
        self.reads = RegionReads()
        self.log_quota = LogQuota(context.pace)
        self._client: GoogleClient | None = None
        self._login: GoogleLogin | None = None

    async def client(self) -> GoogleClient:
        pool = self._pool
        accounts = self._context.accounts
        secret = await read_secret(pool, self._secret, self._context)
        login = GoogleLogin.of(pool, secret)
        if self._client and login == self._login:
            return self._client
        client = await self._connect(pool, secret, self._context)
        self.reads = await accounts.use(self, (RegionReads, login), RegionReads)
        self._quota.join(await accounts.use(self._quota, (ProjectQuota, login.project), ProjectQuota))
        self.log_quota = await accounts.use(
            (self, LogQuota), (LogQuota, login.project), lambda: LogQuota(self._context.pace)
        )
        if self._client and login == self._login:
            # Several jobs are withdrawn at once, and the call for another job has connected meanwhile.
            await client.close()
            return self._client
        previous = self._client
        self._client = client
        self._login = login
        if previous:
            await previous.close()
        return client

    @contextlib.asynccontextmanager
    async def store(self) -> AsyncIterator[Store]:
        pool = self._pool
        storage = self._pool.spec.storage
        if storage is None:
            raise Problem(Reason.INPUT_NOT_FOUND, f"pool {pool.name} no longer has the storage that the output is on")
        secret: dict[str, str] | None
        if storage.credentials_secret:
            secret = await self._secret(storage.credentials_secret)
        else:
            secret = await read_secret(pool, self._secret, self._context)
        async with open_store(storage.address, secret, self._context.settings) as store:
            yield store

    async def close(self) -> None:
        self._quota.leave()
        await self._context.accounts.leave((self, LogQuota))
        await self._context.accounts.leave(self)
        await self._context.accounts.leave(self._quota)
        if self._client:
            await self._client.close()
