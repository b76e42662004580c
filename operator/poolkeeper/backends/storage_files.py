"""The files that the operator keeps on a pool's bucket, through its API, for tasks to find in their mount."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs import launcher
from poolkeeper.jobs.pool import Pool
from poolkeeper.storage import Store

WriteFile = Callable[[AbstractAsyncContextManager[Store], str, bytes], Awaitable[None]]
OpenStore = Callable[[], AbstractAsyncContextManager[Store]]

# After the storage has refused a write, the next write waits for this many polls.
_POLLS_AFTER_REFUSAL = 30


async def write_if_missing(opening: AbstractAsyncContextManager[Store], path: str, content: bytes) -> None:
    async with opening as store:
        if await store.size(path) != len(content):
            await store.write(path, content)


async def write_nowhere(opening: AbstractAsyncContextManager[Store], path: str, content: bytes) -> None:
    """A `WriteFile` for a simulated cloud, which has no storage."""


class StorageFiles:
    """Writes the operator's files to a pool's storage, including the marker by which tasks verify their mount."""

    def __init__(
        self, pool: Pool, host: Host, context: Context, write: WriteFile, fallback_proof: str = launcher.ANY_FUSE_MOUNT
    ) -> None:
        """`fallback_proof` becomes the pool's `storage_proof` if the marker can't be written."""
        self._fallback_proof = fallback_proof
        self._pool = pool
        self._host = host
        self._context = context
        self._write = write
        self._marker = ""
        self._next_check = 0.0

    async def keep(self, open_store: OpenStore, path: str, content: bytes) -> None:
        """Make sure that the storage has this file. Raises `Problem`."""
        try:
            async with asyncio.timeout(self._context.pace.call_timeout):
                await self._write(open_store(), path, content)
        except TimeoutError:
            raise Problem(Reason.CLOUD_UNAVAILABLE, f"the storage gave no answer for {path}") from None

    async def mark(self, open_store: OpenStore) -> None:
        """Write the marker, and set the pool's `storage_proof`.

        Call this repeatedly while the pool has tasks, since anyone may delete the marker.
        """
        pool = self._pool
        now = self._context.clock.steady()
        marker = launcher.marker_path(pool.spec.storage.url or "") if pool.spec.storage else ""
        if not marker:
            self.forget_marker()
            return
        is_new = marker != self._marker
        if not is_new and now < self._next_check:
            return
        self._marker = marker
        self._next_check = now + self._context.pace.poll
        try:
            await self.keep(open_store, marker, launcher.MARKER_TEXT)
            pool.storage_proof = marker
        except Problem as problem:
            self._record_failure(problem.cause, is_new)

    def forget_marker(self) -> None:
        self._marker = ""
        self._pool.storage_proof = ""

    def _record_failure(self, cause: Cause, is_new: bool) -> None:
        if cause.reason is not Reason.CLOUD_UNAVAILABLE:
            self._next_check = self._context.clock.steady() + _POLLS_AFTER_REFUSAL * self._context.pace.poll
        if is_new:
            self._pool.storage_proof = self._fallback_proof
            message = f"can't write the storage's marker, so tasks can't tell it from another mount: {cause.message}"
            self._host.event(Cause(Reason.STORAGE_UNUSABLE, message))
