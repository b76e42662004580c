"""A pool's connection to its Batch account, and the listings and job quota that the account's pools share."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from poolkeeper.backends.accounts import SharedRead, require_identity_grant
from poolkeeper.backends.azure.client import AccountPools, AzureClient, Connect, JobSummary, Login
from poolkeeper.backends.provider import Context, SecretReader
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.pace import Pace

# How old a shared listing may be, in poll intervals.
USUAL_AGE = 0.9
# The limit on a listing's age while a Batch job is about to change its state.
SHORT_AGE = 0.15
# A job that waits for the quota keeps retrying. After this many retry intervals without a refusal, no job is waiting.
_FORGET_AFTER_TRIES = 5


@dataclass(frozen=True)
class PoolListing:
    """The account's pools and their node counts, with the time of the request."""

    snapshot: AccountPools
    # By the steady clock.
    asked_at: float
    # By the wall clock.
    asked_at_time: float


@dataclass(frozen=True)
class JobListing:
    """The account's Batch jobs that have not completed."""

    by_id: Mapping[str, JobSummary]
    active_by_pool: Mapping[str, Sequence[JobSummary]]
    # By the steady clock.
    asked_at: float


class JobQuota:
    """Tracks whether an account is at its limit of active Batch jobs. Only a refused request shows that limit."""

    def __init__(self, pace: Pace) -> None:
        self._spacing = max(pace.reaction, pace.poll)
        self._refused_at = self._next_try = -math.inf

    def is_full(self, now: float) -> bool:
        return now - self._refused_at < _FORGET_AFTER_TRIES * self._spacing

    def may_try(self, now: float) -> bool:
        """Other clients' jobs end unseen, so creating a Batch job is worth retrying now and then."""
        return now >= self._next_try

    def record_refusal(self, now: float) -> None:
        self._refused_at = now
        self._next_try = now + self._spacing

    def record_job_ended(self) -> None:
        self._next_try = -math.inf

    def record_all_created(self) -> None:
        self._refused_at = -math.inf


class BatchAccount:
    """Holds the cached listings and the job quota of all pools that use the same account and credentials."""

    def __init__(self, context: Context) -> None:
        self.pools: SharedRead[PoolListing] = SharedRead()
        self.jobs: SharedRead[JobListing] = SharedRead()
        self.job_quota = JobQuota(context.pace)

    async def close(self) -> None:
        """There is nothing to close: the connection belongs to the client."""


class Api:
    """Gives one pool its client, and the account's shared listings."""

    def __init__(self, client: AzureClient, login: Login, account: BatchAccount, context: Context) -> None:
        self.client = client
        self.login = login
        self.job_quota = account.job_quota
        self._account = account
        self._clock = context.clock
        self._poll = context.pace.poll

    async def pools(self) -> PoolListing:
        return await self._account.pools.get(self._list_pools, USUAL_AGE * self._poll)

    async def _list_pools(self) -> PoolListing:
        asked_at = self._clock.steady()
        asked_at_time = self._clock.now()
        return PoolListing(await self.client.snapshot(), asked_at, asked_at_time)

    async def jobs(self, age: float) -> JobListing:
        return await self._account.jobs.get(self._list_jobs, age * self._poll)

    async def _list_jobs(self) -> JobListing:
        asked_at = self._clock.steady()
        jobs = await self.client.list_live_jobs()
        active = defaultdict(list)
        for job in jobs.values():
            if job.state == "active":
                active[job.pool_id].append(job)
        return JobListing(jobs, active, asked_at)


async def read_credentials(pool: Pool, secret: SecretReader, context: Context) -> dict[str, str] | None:
    """Return the pool's credentials Secret, or None if the pool is allowed to use the operator's own identity."""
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
    """Opens a pool's `Api` at first use, and again when the pool's credentials change."""

    def __init__(self, pool: Pool, secret: SecretReader, connect: Connect, context: Context) -> None:
        self._pool = pool
        self._secret = secret
        self._connect = connect
        self._context = context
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
