"""A pool's way into its Batch account, and the listings that it shares with the account's other pools."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.backends.accounts import SharedRead, require_identity_grant
from poolkeeper.backends.azure.client import AzureClient, Connect, JobSummary, Login, Snapshot
from poolkeeper.backends.azure.job_quota import JobQuota
from poolkeeper.backends.provider import Context, SecretReader
from poolkeeper.jobs.pool import Pool

# In polls: how old a shared listing may be, and how old while a Batch job is about to change its state.
USUAL_AGE, SHORT_AGE = 0.9, 0.15


@dataclass(frozen=True)
class PoolListing:
    snapshot: Snapshot
    # By the steady clock, and by the time of day.
    asked_at: float
    asked_at_time: float


@dataclass(frozen=True)
class JobListing:
    """The jobs that have not completed."""

    by_id: Mapping[str, JobSummary]
    active_by_pool: Mapping[str, Sequence[JobSummary]]
    # By the steady clock.
    asked_at: float


class BatchAccount:
    """Shared by the pools that use the same credentials."""

    def __init__(self, context: Context) -> None:
        self.pools: SharedRead[PoolListing] = SharedRead()
        self.jobs: SharedRead[JobListing] = SharedRead()
        self.job_quota = JobQuota(context.pace)

    async def close(self) -> None:
        """It holds no connection."""


class Api:
    def __init__(self, client: AzureClient, login: Login, account: BatchAccount, context: Context) -> None:
        self.client, self.login, self.job_quota = client, login, account.job_quota
        self._account, self._clock, self._poll = account, context.clock, context.pace.poll

    async def pools(self) -> PoolListing:
        return await self._account.pools.get(self._list_pools, USUAL_AGE * self._poll)

    async def _list_pools(self) -> PoolListing:
        asked_at, asked_at_time = self._clock.steady(), self._clock.now()
        return PoolListing(await self.client.snapshot(), asked_at, asked_at_time)

    async def jobs(self, age: float) -> JobListing:
        return await self._account.jobs.get(self._list_jobs, age * self._poll)

    async def _list_jobs(self) -> JobListing:
        asked_at = self._clock.steady()
        jobs, active = await self.client.list_live_jobs(), defaultdict(list)
        for job in jobs.values():
            if job.state == "active":
                active[job.pool_id].append(job)
        return JobListing(jobs, active, asked_at)


async def read_credentials(pool: Pool, secret: SecretReader, context: Context) -> dict[str, str] | None:
    """None if the pool uses the operator's own identity, and may."""
    azure = pool.spec.azure
    assert azure
    if azure.credentials_secret:
        return await secret(azure.credentials_secret)
    require_identity_grant(context.settings, pool, ".".join(azure.host.split(".")[:2]))
    return None


@contextlib.asynccontextmanager
async def _open_api(login: Login, connect: Connect, context: Context) -> AsyncIterator[Api]:
    async with connect(login, context) as client:
        user = object()
        account = await context.accounts.use(user, (BatchAccount, login.key), lambda: BatchAccount(context))
        try:
            yield Api(client, login, account, context)
        finally:
            await context.accounts.leave(user)


class AccountAccess:
    """Connects at first use, and again when the pool's credentials change."""

    def __init__(self, pool: Pool, secret: SecretReader, connect: Connect, context: Context) -> None:
        self._pool, self._secret, self._connect, self._context = pool, secret, connect, context
        self._api: Api | None = None
        self._exits = contextlib.AsyncExitStack()
        self._connecting = asyncio.Lock()

    async def api(self) -> Api:
        secret = await read_credentials(self._pool, self._secret, self._context)
        if self._api and self._api.login.secret == secret:
            return self._api
        async with self._connecting:
            if self._api is None or self._api.login.secret != secret:
                await self.close()
                opening = _open_api(Login(self._pool, secret), self._connect, self._context)
                self._api = await self._exits.enter_async_context(opening)
            return self._api

    async def close(self) -> None:
        self._api = None
        await self._exits.aclose()
