"""Shares one download of a price list among the pools that need it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from poolkeeper.backends.provider import Context

T = TypeVar("T")
_KEPT_SECONDS = 3600.0


class PriceCache(Generic[T]):
    """Keeps what was downloaded for an hour. It keeps no failure, since that may be due to one pool's credentials."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, T]] = {}
        self._locks: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: Hashable, download: Callable[[], Awaitable[T]], context: Context) -> T:
        async with self._locks[key]:
            now = context.clock.now()
            if key not in self._kept or now - self._kept[key][0] > _KEPT_SECONDS / context.settings.cloud_speedup:
                self._kept[key] = (now, await download())
            return self._kept[key][1]
