"""The loop of one pool name. It runs while the pool exists or a job names it."""

import asyncio
import contextlib
import logging
import time

from poolkeeper import metrics
from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.factory import Backends
from poolkeeper.reconcile import pool_metrics
from poolkeeper.reconcile.driver import Driver, cleanup_blocked
from poolkeeper.reconcile.rests import Rests
from poolkeeper.reconcile.roster import Roster
from poolkeeper.reconcile.secrets import Secrets
from poolkeeper.reconcile.tracked_job import TrackedJob
from poolkeeper.reconcile.tracked_pool import TrackedPool

log = logging.getLogger(__name__)

_IDLE = 30.0
_UNSETTLED = 1.0
# However often it is woken.
_CLOUD_PASSES_A_POLL = 5


class PoolLoop:
    def __init__(self, namespace: str, name: str, backends: Backends, secrets: Secrets, rests: Rests) -> None:
        self.labels = (namespace, name)
        self.pool: TrackedPool | None = None
        self.roster = Roster()
        self.woken = asyncio.Event()
        self.pass_began: float | None = None
        self._backends, self._secrets, self._rests = backends, secrets, rests
        self._driver: Driver | None = None
        self._no_pool = Cause(Reason.POOL_NOT_FOUND, f"ElasticPool {name} does not exist in this namespace; create it")

    def export_metrics(self) -> None:
        if self._driver and not self._driver.tracked.gone:
            pool_metrics.export(self.labels, self._driver.tracked, self.roster.all.values())

    async def run(self) -> None:
        try:
            while self.roster.all or self._driver or (self.pool and not self.pool.gone):
                self.woken.clear()
                began = self.pass_began = time.monotonic()
                await self._guarded_pass()
                worked, self.pass_began = time.monotonic() - began, None
                if self._driver:
                    metrics.RECONCILE.labels(*self.labels).observe(worked)
                elif not self.roster.all and not self.woken.is_set():
                    return
                await self._rest(worked)
        finally:
            await self._drop_driver()

    async def _guarded_pass(self) -> None:
        try:
            await self._pass()
        except Problem as problem:
            log.warning("%s", problem, extra={"object": self._object})
        except Exception as error:
            log.exception("the pass failed", extra={"object": self._object})
            if self._driver:
                metrics.RECONCILE_ERRORS.labels(*self.labels).inc()
                message = f"{type(error).__name__} in the operator; its log has the details"
                self._driver.tracked.report(Cause(Reason.INTERNAL_ERROR, message), time.time())
            await asyncio.sleep(_UNSETTLED)

    @property
    def _object(self) -> str:
        return "/".join((names.POOL_KIND, *self.labels))

    async def _pass(self) -> None:
        await self._follow_pool()
        driver = self._driver
        pool = driver and driver.tracked.pool
        await self.roster.refresh(bool(pool and pool.spec.spot.fallback == "ForDeadlines"), time.time())
        if driver:
            await driver.drive()
        await self._finish_jobs(driver)
        leaving = list(self.roster.leaving.values())
        await asyncio.gather(*(self._see_off(tracked, driver) for tracked in leaving if self._is_due(tracked)))
        if driver and driver.tracked.deleting and await driver.release():
            await driver.tracked.let_go()
            self.woken.set()
        self._report(driver, time.time())

    async def _follow_pool(self) -> None:
        if self._driver and self._driver.tracked.gone:
            await self._drop_driver()
        if self.pool and not self.pool.gone:
            self._driver = self._driver or Driver(self.pool, self.roster, self._backends, self._secrets, self.woken)
            self.pool.refresh()

    async def _drop_driver(self) -> None:
        driver, self._driver = self._driver, None
        if driver and driver.backend:
            await driver.backend.close()
        if driver:
            metrics.forget_pool(*self.labels)

    async def _finish_jobs(self, driver: Driver | None) -> None:
        for job in [job for job in self.roster.live if job.over]:
            if driver and driver.backend:
                stopped = await driver.attempt(driver.backend.stop(job))
            else:
                stopped = not job.ledger.submitted and not job.ledger.waves
            if stopped:
                self.roster.finish(job, time.time())
                self.woken.set()

    def _is_due(self, tracked: TrackedJob) -> bool:
        return tracked.deleting or tracked.gone or (tracked.expires or float("inf")) <= time.time()

    async def _see_off(self, tracked: TrackedJob, driver: Driver | None) -> None:
        try:
            if not (tracked.deleting or tracked.gone):
                tracked.report(self._no_pool, None, time.time())
                await tracked.save()
                await tracked.cluster.delete(tracked.ref, tracked.generation)
            elif await self._erase(tracked, driver) or tracked.abandoned:
                await tracked.let_go()
                self.roster.remove(tracked)
                self.woken.set()
            else:
                tracked.set_trouble(ConditionType.CLEANUP_BLOCKED, None)
        except Problem as problem:
            if tracked.abandoned or tracked.gone:
                await tracked.let_go()
                self.roster.remove(tracked)
            elif tracked.deleting and problem.cause.reason is not Reason.KUBERNETES_UNAVAILABLE:
                tracked.set_trouble(ConditionType.CLEANUP_BLOCKED, cleanup_blocked(problem.cause))

    async def _erase(self, tracked: TrackedJob, driver: Driver | None) -> bool:
        job = tracked.job
        if job is None:
            if tracked.claimed and tracked.problem:
                raise Problem(*tracked.problem)
            return True
        if driver and driver.backend and (tracked.claimed or job.ledger.pool_uid or job.ledger.submitted):
            return await driver.backend.erase(job)
        if driver and driver.backend:
            return await driver.backend.stop(job)
        if tracked.claimed and not await self._backends.erase_local(job) and (job.ledger.submitted or job.ledger.waves):
            raise Problem(*((driver and driver.problem) or self._no_pool))
        return True

    def _report(self, driver: Driver | None, now: float) -> None:
        wait = driver.why_jobs_wait() if driver else self._no_pool
        forecasts = driver.target.forecasts if driver and driver.target else {}
        roster = self.roster
        others, roster.unreported = roster.unreported, set()
        for tracked in others.union(roster.all[job.uid] for job in roster.live):
            if tracked.job and tracked.claimed and driver and driver.backend:
                if tracked.logs is None or tracked.job.spec.rerun:
                    tracked.logs = driver.backend.logs(tracked.job)
                pool_metrics.count_progress(self.labels, tracked)
            tracked.report(wait, forecasts.get(tracked.ref.uid), now)
        if driver and not driver.tracked.gone:
            driver.tracked.report(driver.unreadiness(), now)

    async def _rest(self, worked: float) -> None:
        driver = self._driver
        poll = driver and driver.backend and driver.backend.poll
        until = asyncio.get_running_loop().time() + self._patience(poll or _IDLE, time.time())
        await (asyncio.sleep(poll / _CLOUD_PASSES_A_POLL) if poll else self._rests.after(worked))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self.woken.wait()

    def _patience(self, poll: float, now: float) -> float:
        """How long the loop may sleep if nothing wakes it."""
        driver, roster = self._driver, self.roster
        waits = [poll, *((tracked.expires or now) - now for tracked in roster.leaving.values())]
        waits = [wait if wait > 0 else _UNSETTLED for wait in waits]
        reading = driver and any(job.inputs is None for job in roster.live)
        if roster.unsettled or (driver and driver.backend and reading):
            waits.append(_UNSETTLED)
        if driver and (pool := driver.tracked.pool):
            if pool.spec.local and (driver.problem or pool.deleting):
                waits.append(_UNSETTLED)
            if not driver.problem or driver.problem.reason is Reason.INVALID_RULE:
                waits += [due - now for due in driver.tracked.scaler.due(pool)]
        return min(waits)
