"""Makes requests fail the ways that real ones do."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Literal

from aiohttp import web

from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.wire import ServiceError

Fault = Literal["throttle", "error", "hang", "lose_reply", "conflict"]

_RETRY_AFTER_SECONDS = 10


class Faults:
    """Injects faults into requests: first those planned for a route, and then random ones at the set rates."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.planned: defaultdict[str, deque[Fault]] = defaultdict(deque)
        # Faults have their own random generator, so that their sequence depends only on the requests.
        self._chance = random.Random(0)
        self._released = asyncio.Event()

    def reset(self) -> None:
        self.planned.clear()
        self._chance.seed(0)
        self._released.set()
        self._released = asyncio.Event()

    async def around(
        self, route: str, request: web.Request, serve: Callable[[], Awaitable[web.Response]]
    ) -> web.Response:
        """Serve the request, or fail it with the next fault. `hang` and `lose_reply` drop the connection."""
        fault = self.planned[route].popleft() if self.planned[route] else self._draw()
        if fault is None:
            return await serve()
        if fault == "throttle":
            raise ServiceError(429, "TooManyRequests", "Slow down.", self._account.real(_RETRY_AFTER_SECONDS))
        if fault == "conflict":
            raise ServiceError(412, "ConditionNotMet", "Another client changed it first.")
        if fault == "error":
            raise ServiceError(500, "InternalError", "The server failed; try again.")
        try:
            if fault == "hang":
                await self._released.wait()
            else:
                await serve()
        finally:
            if request.transport:
                request.transport.abort()
        return web.Response()

    def _draw(self) -> Fault | None:
        behaviour = self._account.behaviour
        rates: dict[Fault, float] = {
            "throttle": behaviour.throttle_rate,
            "error": behaviour.error_rate,
            "hang": behaviour.hang_rate,
            "lose_reply": behaviour.lose_reply_rate,
        }
        return next((fault for fault, rate in rates.items() if self._chance.random() < rate), None)
