"""The controller's entry point: it takes in changes to pools and jobs, and starts and stops what reconciles them."""

import asyncio
import logging
from collections.abc import Iterator

from poolkeeper.api import names
from poolkeeper.backends.provider import Context, PoolName
from poolkeeper.backends.registry import Providers
from poolkeeper.controller import pool_metrics
from poolkeeper.controller.cluster import Body, Cluster
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.loop import PoolLoop
from poolkeeper.controller.loop_context import LoopContext, PassThrottle
from poolkeeper.controller.plans import Plans
from poolkeeper.controller.secrets import Secrets
from poolkeeper.controller.sharing import Sharing
from poolkeeper.controller.status_timer import WriteLimits
from poolkeeper.controller.tracked import Tracked, TrackingContext
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.uid_registry import UidRegistry
from poolkeeper.jobs.pool import Pool

log = logging.getLogger(__name__)

# Every call has a timeout, so a pass that takes this long is stuck for good.
_STUCK_AFTER = 900.0
_FLUSH_TIMEOUT = 5.0
_FORGET_NAMESPACES_EVERY = 600.0


class Manager:
    """Tracks every pool, job and quota in the cluster. Jobs go to the job table, and each pool name gets a loop."""

    def __init__(
        self, cluster: Cluster, context: Context, providers: Providers, limits: WriteLimits | None = None
    ) -> None:
        # The objects in the cluster, by their own uids.
        self.known: dict[str, TrackedPool | TrackedJob | TrackedQuota] = {}
        uids = UidRegistry(self.known)
        limits = limits or WriteLimits()
        self._sharing = Sharing(cluster, context, uids.find, limits.keeps_records)
        self._table = JobTable(context, providers, uids, self._sharing)
        secrets = Secrets(cluster, 2 * context.pace.poll)
        self._plans = Plans(self._table, self._sharing, context)
        self._shared = LoopContext(
            context, providers, self._table, uids, secrets, PassThrottle(), self._plans, self._sharing
        )
        self._tracking = TrackingContext(cluster, context.clock, limits, self._on_change, self._replace)
        self._loops: dict[tuple[str, str], PoolLoop] = {}
        self._running: dict[PoolLoop, asyncio.Task[None]] = {}
        self._starting: asyncio.Task[None] | None = None
        self._started = False

    def start(self) -> None:
        """Call this only once pools and jobs have both been listed in full."""
        self._table.start()
        self._starting = asyncio.create_task(self._start_loops())

    async def _start_loops(self) -> None:
        """Loops start after the ledgers are read, since a loop that didn't see its jobs yet would shrink its pool."""
        await self._table.loaded()
        self._started = True
        for loop in list(self._loops.values()):
            self._wake(loop)
        self._sharing.start()
        while True:
            await asyncio.sleep(_FORGET_NAMESPACES_EVERY)
            for namespace in self._sharing.namespaces:
                if not self._has_objects_in(namespace):
                    await self._sharing.forget(namespace)

    def _has_objects_in(self, namespace: str) -> bool:
        if any(loop.namespace == namespace for loop in self._loops.values()):
            return True
        return any(tracked.ref.namespace == namespace for tracked in self.known.values())

    async def jobs_loaded(self) -> None:
        await self._table.loaded()

    def wake_pool(self, namespace: str, name: str) -> None:
        self._table.wake_pool(namespace, name)

    def changed(self, kind: str, body: Body) -> None:
        meta = body["metadata"]
        try:
            if tracked := self.known.get(meta["uid"]):
                tracked.update(body)
            else:
                self._add(kind, body)
        except Exception:
            about = f"{kind}/{meta['namespace']}/{meta['name']}"
            log.exception("it can't be read, and is left alone", extra={"object": about})

    def deleted(self, uid: str, last: Body | None = None) -> None:
        """`last` is the object's final state, if that is known."""
        if tracked := self.known.pop(uid, None):
            if last:
                tracked.read_spec(last)
            tracked.vanish()

    def _add(self, kind: str, body: Body) -> None:
        tracked: TrackedPool | TrackedJob | TrackedQuota
        if kind == names.JOB_KIND:
            tracked = TrackedJob(body, self._tracking, self._plans.estimate_finish)
        elif kind == names.QUOTA_KIND:
            tracked = TrackedQuota(body, self._tracking)
        else:
            tracked = TrackedPool(body, self._tracking)
            key = (tracked.ref.namespace, tracked.ref.name)
            if key not in self._loops:
                self._table.record_pool(*key, exists=True)
                self._loops[key] = PoolLoop(tracked.ref.namespace, tracked.ref.name, self._shared)
            if (namesake := self._loops[key].latest) and not namesake.gone:
                if namesake.version > tracked.version:
                    # This is a late watch event about a pool that has been deleted.
                    return
                namesake.vanish()
            self._loops[key].latest = tracked
        self.known[tracked.ref.uid] = tracked
        self._on_change(tracked)

    def _replace(self, tracked: Tracked, body: Body) -> None:
        """Track the object afresh. What was started under its old status is cleaned up, as if it had vanished."""
        tracked.vanish()
        self._add(tracked.ref.kind, body)

    def _on_change(self, tracked: Tracked) -> None:
        if isinstance(tracked, TrackedJob):
            self._table.on_change(tracked)
        elif isinstance(tracked, TrackedQuota):
            self._sharing.on_quota_change(tracked)
            self._table.on_quota_change(tracked.ref.namespace)
        elif loop := self._loops.get((tracked.ref.namespace, tracked.ref.name)):
            self._wake(loop)

    def _wake(self, loop: PoolLoop) -> None:
        loop.wake()
        if self._started and loop not in self._running:
            self._running[loop] = asyncio.create_task(self._run(loop))

    async def _run(self, loop: PoolLoop) -> None:
        await loop.run()
        del self._running[loop], self._loops[loop.namespace, loop.name]
        self._table.record_pool(loop.namespace, loop.name, exists=False)

    def pools(self) -> list[Pool]:
        """The pools whose spec and status can be used."""
        return [loop.session.pool for loop in self._loops.values() if loop.session]

    def _pools_and_jobs(self) -> Iterator[TrackedPool | TrackedJob]:
        return (tracked for tracked in self.known.values() if not isinstance(tracked, TrackedQuota))

    def owned_uids(self) -> set[str]:
        """Every uid that may name a cloud object which is still looked after."""
        original = (tracked.original_uid for tracked in self._pools_and_jobs())
        return {*self.known, *original, *self._shared.uids.by_uid}

    def pool_names(self) -> set[PoolName]:
        """Includes pools that can't be used, and pools that have vanished and are still being cleaned up."""
        everything = (*self.known.values(), *self._shared.uids.by_uid.values())
        pools = (tracked for tracked in everything if isinstance(tracked, TrackedPool))
        return {PoolName(pool.ref.namespace, pool.ref.name, pool.original_uid) for pool in pools}

    async def secret(self, namespace: str, name: str) -> dict[str, str]:
        return await self._shared.secrets.read(namespace, name)

    def export_metrics(self) -> None:
        for loop in self._loops.values():
            loop.export_metrics()
        pool_metrics.export_waiting(self._pools_and_jobs())
        self._sharing.export_metrics(self.known.values())

    def stuck_pools(self) -> Iterator[str]:
        now = self._shared.context.clock.steady()
        for loop, task in self._running.items():
            if task.done() or now - (loop.pass_began or now) > _STUCK_AFTER:
                yield f"{loop.namespace}/{loop.name}"

    async def stop(self) -> None:
        self._started = False
        tasks = list(self._running.values())
        if self._starting:
            tasks.append(self._starting)
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._table.stop(), *tasks, return_exceptions=True)
        flushes = [self._sharing.stop(), *(tracked.flush() for tracked in self.known.values())]
        await asyncio.wait([asyncio.create_task(flush) for flush in flushes], timeout=_FLUSH_TIMEOUT)
        await self._shared.context.accounts.close()
