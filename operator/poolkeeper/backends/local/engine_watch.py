"""Looks for podman or docker while a local pool has jobs that name an image."""

import asyncio
from collections.abc import Callable

from poolkeeper.backends.local.engine import ContainerEngine, ContainerError
from poolkeeper.jobs.pool import Pool

_LOOK_AGAIN_AFTER = 5.0


class EngineWatch:
    """Holds a pool's container engine, and keeps `Pool.container_error` up to date.

    It looks in the background, since a client can hang for a while if its daemon is down.
    """

    def __init__(self, pool: Pool, wake: Callable[[], None]) -> None:
        self._pool = pool
        self._wake = wake
        self.engine: ContainerEngine | None = None
        self._search: asyncio.Task[None] | None = None

    def set_wanted(self, is_wanted: bool) -> None:
        if not is_wanted:
            self.close()
            self._pool.container_error = None
        elif self.engine is None and (self._search is None or self._search.done()):
            self._search = asyncio.create_task(self._look_until_found())

    async def _look_until_found(self) -> None:
        while not await self.look():
            await asyncio.sleep(_LOOK_AGAIN_AFTER)

    async def look(self) -> bool:
        """Returns whether an engine works now."""
        try:
            self.engine = await ContainerEngine.find()
            self._pool.container_error = None
        except ContainerError as error:
            self.engine = None
            self._pool.container_error = str(error)
        self._wake()
        return self.engine is not None

    def close(self) -> None:
        if self._search:
            self._search.cancel()
        self._search = None
