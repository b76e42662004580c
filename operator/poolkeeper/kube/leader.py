"""One replica leads at a time, through a Lease."""

import asyncio
import contextlib
import logging
import os
import socket
import uuid
from datetime import UTC, datetime

import aiohttp
from kubernetes.aio.client import ApiException, V1Lease, V1ObjectMeta
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from poolkeeper.api.conditions import Problem
from poolkeeper.clock import Clock
from poolkeeper.kube.connection import Connection

log = logging.getLogger(__name__)

# Other replicas wait this long after the last renewal that they saw. The leader gives up well before.
LEASE_SECONDS = 15
_GIVE_UP_AFTER = 10.0
_RENEW_EVERY = 2.0
_RETRY_EVERY = 0.5
_CALL_TIMEOUT = 3.0
# `Problem` is among these because logging in again can fail too.
_CALL_ERRORS = (aiohttp.ClientError, TimeoutError, ApiException, Problem)
LOST_EXIT_STATUS = 3


def _stop_acting() -> None:
    # An orderly shutdown would still write, and another replica may be leading by now.
    log.error("lost the lease; exiting")
    os._exit(LOST_EXIT_STATUS)


class Leadership:
    """Acquires, renews and releases the Lease. The process exits at once if it loses the Lease."""

    def __init__(self, connection: Connection, lease: str, clock: Clock) -> None:
        self._clock = clock
        self._namespace, self._name = lease.split("/")
        self._identity = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._lock = LeaseLock(self._name, self._namespace, self._identity, connection.api)
        self._acquired_at = ""
        self._last_seen: object = None
        self._changed_at = 0.0
        self._deadline: asyncio.TimerHandle | None = None

    async def acquire(self) -> None:
        log.info("waiting to lead, as %s", self._identity)
        while not await self._try_to_hold():
            await asyncio.sleep(_RETRY_EVERY)
        log.info("leading")

    async def renew_forever(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY if await self._try_to_hold() else _RETRY_EVERY)

    async def _try_to_hold(self) -> bool:
        loop = asyncio.get_running_loop()
        asked = loop.time()
        try:
            async with asyncio.timeout(_CALL_TIMEOUT):
                held = await self._write()
        except _CALL_ERRORS as error:
            log.warning("can't write the lease: %s", getattr(error, "reason", type(error).__name__))
            return False
        if held:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = loop.call_at(asked + _GIVE_UP_AFTER, _stop_acting)
        return held

    async def _write(self) -> bool:
        found, current = await self._lock.get(self._name, self._namespace)
        if isinstance(current, ApiException) and current.status != 404:
            log.warning("can't read the lease: %s", current.reason)
            return False
        if isinstance(current, LeaderElectionRecord) and current.holder_identity not in (None, self._identity):
            if self._deadline:
                _stop_acting()
            if not self._has_lapsed(current):
                return False
        now = f"{datetime.fromtimestamp(self._clock.now(), UTC):%Y-%m-%d %H:%M:%S.%f}"
        if not self._deadline:
            self._acquired_at = now
        record = LeaderElectionRecord(self._identity, str(LEASE_SECONDS), self._acquired_at, now)
        if found:
            return await self._lock.update(self._name, self._namespace, record)
        # The lock's own create passes an argument that the client refuses.
        lease = V1Lease(metadata=V1ObjectMeta(name=self._name), spec=self._lock.update_lease(record))
        await self._lock.api_instance.create_namespaced_lease(self._namespace, lease)
        return True

    def _has_lapsed(self, record: LeaderElectionRecord) -> bool:
        """Whether the holder has stopped renewing, by this replica's clock, since the holder's clock may differ."""
        state = (record.holder_identity, record.renew_time)
        if state != self._last_seen:
            self._last_seen = state
            self._changed_at = self._clock.steady()
        return self._clock.steady() - self._changed_at > LEASE_SECONDS

    async def release(self) -> None:
        if self._deadline is None:
            return
        self._deadline.cancel()
        with contextlib.suppress(*_CALL_ERRORS):
            async with asyncio.timeout(_CALL_TIMEOUT):
                found, _ = await self._lock.get(self._name, self._namespace)
                lease = self._lock.lease_reference
                if found and lease and lease.spec and lease.spec.holder_identity == self._identity:
                    lease.spec.holder_identity = None
                    await self._lock.api_instance.replace_namespaced_lease(self._name, self._namespace, lease)
