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
    async def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)


class Accounts:
    """Objects shared by key, each closed when its last user moves on."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}
        self._keys: dict[Hashable, Hashable] = {}

    async def use(self, user: Hashable, key: Hashable, create: Callable[[], C]) -> C:
        if key not in self._shared:
            self._shared[key] = create()
        shared: C = self._shared[key]
        previous, self._keys[user] = self._keys.get(user), key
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
    """One read at a time, whose answer or failure serves every caller until it is too old."""

    def __init__(self) -> None:
        self._read: asyncio.Future[T] | None = None
        # By the steady clock.
        self.started = 0.0

    async def get(self, read: Callable[[], Awaitable[T]], max_age: float, keep_failure: float | None = None) -> T:
        now = asyncio.get_running_loop().time()
        if keep_failure is not None and self._failed():
            max_age = min(max_age, keep_failure)
        if self._read is None or (self._read.done() and now - self.started >= max_age):
            self._read, self.started = asyncio.ensure_future(read()), now
            # Marks a failure as seen, in case every caller has been cancelled.
            self._read.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._read)

    def _failed(self) -> bool:
        return self._read is not None and self._read.done() and self._read.exception() is not None


def require_identity_grant(settings: Settings, pool: Pool, account: str) -> None:
    grant = f"{pool.namespace}/{pool.spec.backend}/{account}"
    if grant not in settings.identity_grants:
        raise Problem(
            Reason.IDENTITY_NOT_ALLOWED,
            f"set credentialsSecret, or have {grant} added to the operator's identity grants",
        )


@contextlib.contextmanager
def measured(pool: Pool, call: str) -> Iterator[None]:
    labels = (pool.namespace, pool.name, pool.spec.backend)
    errors = metrics.CLOUD_ERRORS.labels(*labels)
    with metrics.CLOUD_CALLS.labels(*labels, call).time(), errors.count_exceptions(Problem):
        yield


async def run_concurrently(steps: Iterable[Awaitable[object]]) -> None:
    """Run all of them, a few at a time, and only then raise the first failure."""
    queue = deque(enumerate(steps))
    failures: dict[int, Exception] = {}
    helpers: list[asyncio.Task[None]] = []

    async def work() -> None:
        while queue:
            place, step = queue.popleft()
            try:
                await step
            except Exception as error:
                failures[place] = error

    def hire() -> None:
        helpers.extend(asyncio.create_task(work()) for _ in range(min(CALLS_AT_ONCE - 1, len(queue))))

    # Tasks are made only once a step has to wait. Many steps never do, and a task costs more than they.
    hiring = asyncio.get_running_loop().call_soon(hire)
    try:
        await work()
        if helpers:
            await asyncio.gather(*helpers)
    finally:
        hiring.cancel()
        for helper in helpers:
            helper.cancel()
        for _, unstarted in queue:
            asyncio.ensure_future(unstarted).cancel()
    if failures:
        raise failures[min(failures)]
