"""What the pools of one cloud account share: a connection, and reads that serve them all."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from poolkeeper import metrics
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.jobs.pool import Pool
from poolkeeper.settings import Settings

CALLS_AT_ONCE = 8


class Closable(Protocol):
    """An object that `Accounts` can share, and close once nobody uses it."""

    async def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)


class Accounts:
    """Shares objects by key. An object is closed when its last user leaves, or switches to another key."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}
        # The key that each user currently uses.
        self._keys: dict[Hashable, Hashable] = {}

    async def use(self, user: Hashable, key: Hashable, create: Callable[[], C]) -> C:
        if key not in self._shared:
            self._shared[key] = create()
        shared: C = self._shared[key]
        previous = self._keys.get(user)
        self._keys[user] = key
        if previous not in (None, key):
            await self._close_unused(previous)
        return shared

    async def leave(self, user: Hashable) -> None:
        if user in self._keys:
            await self._close_unused(self._keys.pop(user))

    async def _close_unused(self, key: Hashable) -> None:
        if key not in self._keys.values():
            await self._shared.pop(key).close()

    async def close(self) -> None:
        for user in list(self._keys):
            await self.leave(user)


class SharedRead(Generic[T]):
    """Runs one read at a time, and gives its answer or error to every caller until the read is too old."""

    def __init__(self) -> None:
        self._read: asyncio.Future[T] | None = None
        # When the latest read began, by the steady clock.
        self.started = 0.0

    async def get(self, read: Callable[[], Awaitable[T]], max_age: float, keep_failure: float | None = None) -> T:
        now = asyncio.get_running_loop().time()
        if keep_failure is not None and self._failed():
            max_age = min(max_age, keep_failure)
        if self._read is None or (self._read.done() and now - self.started >= max_age):
            self._read = asyncio.ensure_future(read())
            self.started = now
            # Marks a failure as seen, in case every caller has been cancelled.
            self._read.add_done_callback(_retrieve_exception)
        return await asyncio.shield(self._read)

    def _failed(self) -> bool:
        return self._read is not None and self._read.done() and self._read.exception() is not None


def _retrieve_exception(read: asyncio.Future[Any]) -> None:
    if not read.cancelled():
        read.exception()


def require_identity_grant(settings: Settings, pool: Pool, account: str) -> None:
    grant = f"{pool.namespace}/{pool.spec.backend}/{account}"
    if not settings.grants(grant):
        raise Problem(
            Reason.IDENTITY_NOT_ALLOWED,
            f"set credentialsSecret, or have {grant} added to the operator's identity grants",
        )


@contextlib.contextmanager
def measured(pool: Pool, call: str) -> Iterator[None]:
    """Record the duration of a cloud call, and any `Problem` that it raises, in the pool's metrics."""
    labels = (pool.namespace, pool.name, pool.spec.backend)
    errors = metrics.CLOUD_ERRORS.labels(*labels)
    with metrics.CLOUD_CALLS.labels(*labels, call).time(), errors.count_exceptions(Problem):
        yield


async def run_concurrently(steps: Iterable[Awaitable[object]]) -> None:
    """Run all the steps, a few at a time, and only then raise the first failure."""
    queue = deque(enumerate(steps))
    failures: dict[int, Exception] = {}
    workers: list[asyncio.Task[None]] = []

    async def work() -> None:
        while queue:
            position, step = queue.popleft()
            try:
                await step
            except Exception as error:
                failures[position] = error

    def spawn_workers() -> None:
        workers.extend(asyncio.create_task(work()) for _ in range(min(CALLS_AT_ONCE - 1, len(queue))))

    # Workers are spawned only once a step has to wait. Many steps never wait, and cost less than an asyncio task.
    spawning = asyncio.get_running_loop().call_soon(spawn_workers)
    try:
        await work()
        if workers:
            await asyncio.gather(*workers)
    finally:
        spawning.cancel()
        for worker in workers:
            worker.cancel()
        for _, unstarted in queue:
            asyncio.ensure_future(unstarted).cancel()
    if failures:
        raise failures[min(failures)]
