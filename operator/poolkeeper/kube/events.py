"""Sends Kubernetes Events in the background. Conditions say the same, so under load some Events are dropped."""

import asyncio
import logging
import uuid
from collections import OrderedDict

from aiolimiter import AsyncLimiter

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Problem, timestamp
from poolkeeper.clock import Clock
from poolkeeper.controller.cluster import Body, Ref
from poolkeeper.kube.connection import Connection

log = logging.getLogger(__name__)

_BACKLOG = 100
_BURST = 100
_BURST_SECONDS = 5
_MESSAGE_LIMIT = 1024
_REPEAT_AFTER = 120.0


class Events:
    """Logs each Event, and queues it to be sent at a limited rate. It doesn't send a recent Event again."""

    def __init__(self, connection: Connection, clock: Clock) -> None:
        self._connection = connection
        self._clock = clock
        self._queue: asyncio.Queue[Body] = asyncio.Queue(_BACKLOG)
        self._recent: OrderedDict[tuple[str, Cause], float] = OrderedDict()

    def post(self, ref: Ref, cause: Cause, warning: bool) -> None:
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s: %s", cause.reason, cause.message, extra={"object": str(ref)})
        now = self._clock.now()
        while self._recent and next(iter(self._recent.values())) < now - _REPEAT_AFTER:
            self._recent.popitem(last=False)
        if (ref.uid, cause) in self._recent or self._queue.full():
            return
        self._recent[ref.uid, cause] = now
        self._queue.put_nowait(
            {
                "metadata": {"namespace": ref.namespace, "name": f"{ref.uid}.{uuid.uuid4().hex[:16]}"},
                "involvedObject": {"apiVersion": names.API_VERSION, **ref._asdict()},
                "type": "Warning" if warning else "Normal",
                "reason": cause.reason,
                "message": cause.message[:_MESSAGE_LIMIT],
                "source": {"component": "poolkeeper"},
                "firstTimestamp": timestamp(now),
                "lastTimestamp": timestamp(now),
                "count": 1,
            }
        )

    async def send_forever(self) -> None:
        limiter = AsyncLimiter(_BURST, _BURST_SECONDS)
        while True:
            event = await self._queue.get()
            await limiter.acquire()
            involved = event["involvedObject"]
            try:
                await self._connection.request("POST", f"/api/v1/namespaces/{involved['namespace']}/events", event)
            except Problem as problem:
                log.warning(
                    "Event not sent: %s", problem, extra={"object": "{kind}/{namespace}/{name}".format(**involved)}
                )
