"""The loop of one pool name: which ElasticPool has that name just now, and when its next pass is."""

import asyncio
import contextlib
import logging

from poolkeeper import metrics
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.controller import pool_metrics, readiness, restores
from poolkeeper.controller.plans import needs_plan
from poolkeeper.controller.session import PoolSession, Services
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.work_queue import internal_error

log = logging.getLogger(__name__)

_IDLE = 30.0
_UNSETTLED = 1.0
# However often it is woken, a polled pool makes at most this many passes a poll.
_PASSES_A_POLL = 5
_EARLIER_POOL = Cause(Reason.EARLIER_POOL_REMAINS, "an earlier pool of this name vanished, and is being cleaned up")


class PoolLoop:
    def __init__(self, namespace: str, name: str, services: Services) -> None:
        self.namespace, self.name = namespace, name
        self._services, self._clock, self._table = services, services.context.clock, services.table
        self._woken = asyncio.Event()
        self._pool_queue = services.table.pool_queue(namespace, name)
        self._pool_queue.wake, self._pool_queue.obstacle = self.wake, None
        # The pool in the cluster, and the one that is being worked on. They differ after the latter has vanished.
        self.latest: TrackedPool | None = None
        self._current: TrackedPool | None = None
        self.session: PoolSession | None = None
        self.pass_began: float | None = None

    def wake(self) -> None:
        self._woken.set()

    def export_metrics(self) -> None:
        if self._current and not self._current.gone:
            pool_metrics.export(self._current, self._pool_queue.all.values())

    async def run(self) -> None:
        """Until no pool has this name, and none that had it is left to clean up."""
        try:
            while self._current or (self.latest and not self.latest.gone):
                self._woken.clear()
                began = self.pass_began = self._clock.steady()
                await self._guarded_pass()
                worked, self.pass_began = self._clock.steady() - began, None
                if self._current:
                    metrics.RECONCILE.labels(self.namespace, self.name).observe(worked)
                if self._current or (self.latest and not self.latest.gone):
                    await self._rest(worked)
        finally:
            await self._close_session()
        self._pool_queue.wake = None
        self._table.set_obstacle(self._pool_queue, self._pool_queue.no_pool)
        self._table.drop_if_unused(self.namespace, self.name)

    async def _guarded_pass(self) -> None:
        about = {"object": f"ElasticPool/{self.namespace}/{self.name}"}
        try:
            await self._pass()
        except Problem as problem:
            log.warning("%s", problem, extra=about)
        except Exception as error:
            log.exception("the pass failed", extra=about)
            if self._current:
                pool_metrics.count_error(self._current.ref)
                self._current.report(internal_error(error))
            await asyncio.sleep(_UNSETTLED)

    async def _pass(self) -> None:
        await self._choose_pool()
        tracked = self._current
        if tracked is None:
            self._report_jobs(None)
            return
        if tracked.needs_cleanup and not tracked.leaving:
            # Someone may have taken the finalizer off. If this fails, the pass says why when it needs it.
            with contextlib.suppress(Problem):
                await tracked.add_finalizer()
        tracked.apply_edits(self._services.providers)
        if tracked.deleting and (tracked.given_up or not tracked.needs_cleanup):
            await tracked.remove_finalizer()
        elif tracked.pool is None:
            self._report_unusable(tracked)
        else:
            if self._pool_queue.replaced:
                await self._close_session()
            if self.session is None:
                self._pool_queue.replaced = False
                self._pool_queue.attach_pool(tracked.pool)
                self.session = PoolSession(tracked, tracked.pool, self._pool_queue, self._services, self.wake)
            if await self.session.run_pass():
                await tracked.remove_finalizer()
            self.session.report()

    async def _choose_pool(self) -> None:
        latest = self.latest if self.latest and not self.latest.gone else None
        if latest and self._awaits_status(latest):
            latest = None
        if latest and self._services.owners.by_uid.get(latest.original_uid) is not latest:
            self._take_ownership(latest)
        if (old := self._current) and old.gone and (old.given_up or not old.needs_cleanup or old.pool is None):
            await self._drop(old, latest)
        if self._current is None:
            self._current = latest
        elif latest and latest is not self._current:
            latest.apply_edits(self._services.providers)
            latest.report(_EARLIER_POOL)

    def _awaits_status(self, tracked: TrackedPool) -> bool:
        """A new pool whose jobs already have tasks in one may be a restored copy too."""
        is_new = self._current is None and not tracked.stored and not tracked.status_due
        if is_new and any(job.held_in(self.name) for job in self._pool_queue.live):
            tracked.status_due = self._clock.steady() + restores.STATUS_WAIT
        return self._clock.steady() < tracked.status_due and not tracked.deleting

    def _take_ownership(self, tracked: TrackedPool) -> None:
        owners = self._services.owners
        if not owners.take(tracked.original_uid, tracked):
            tracked.branch_off()
            owners.take(tracked.original_uid, tracked)
            tracked.event(Cause(Reason.RESTORED, "the original pool still exists, so this copy starts afresh"), True)

    async def _drop(self, old: TrackedPool, successor: TrackedPool | None) -> None:
        await self._close_session()
        self._current = None
        self._services.owners.release(old.original_uid, old)
        metrics.forget_pool(self.namespace, self.name)
        for tracked in self._pool_queue.troubled:
            tracked.show_trouble(self.name, None)
        self._pool_queue.troubled = set()
        if old.pool and not (successor and successor.original_uid == old.original_uid):
            self._pool_queue.detach_pool(old.pool)

    async def _close_session(self) -> None:
        session, self.session = self.session, None
        if session:
            await session.close()

    def _report_unusable(self, tracked: TrackedPool) -> None:
        self._table.set_obstacle(self._pool_queue, tracked.error)
        pool_metrics.count_error(tracked.ref)
        if tracked.deleting and tracked.error:
            tracked.set_trouble(ConditionType.CLEANUP_BLOCKED, readiness.cleanup_blocked(tracked.error))
        tracked.report(tracked.error)
        self._report_jobs(tracked.error)

    def _report_jobs(self, problem: Cause | None) -> None:
        if self.latest and not self.latest.gone:
            for job in self._pool_queue.live:
                tracked = self._pool_queue.all[job.ref.uid]
                tracked.hear_from(self.name, readiness.not_ready(self.name, problem), is_usable=False)
                tracked.report()

    async def _rest(self, worked: float) -> None:
        poll = self._services.context.pace.poll if self.session and self.session.pool.traits.polled else None
        began = self._clock.steady()
        until = began + self._longest_sleep(poll)
        if self._current and self._current.gone and not self._current.needs_cleanup:
            return
        if not poll:
            await self._services.rests.after(worked)
        alarm = asyncio.get_running_loop().call_at(until, self.wake)
        try:
            await self._woken.wait()
        finally:
            alarm.cancel()
        if poll and (too_early := began + poll / _PASSES_A_POLL - self._clock.steady()) > 0:
            await asyncio.sleep(too_early)

    def _longest_sleep(self, poll: float | None) -> float:
        """If nothing wakes the loop."""
        session = self.session
        if session is None:
            return _IDLE if self._current else _UNSETTLED
        waits = [poll or (_UNSETTLED if session.is_unsettled else _IDLE)]
        if any(map(needs_plan, self._pool_queue.live)):
            waits.append(self._services.context.pace.poll)
        if not session.problem or session.problem.reason is Reason.INVALID_RULE:
            waits += [due - self._clock.now() for due in session.balancer.scaler.due(session.pool)]
        return min(waits)
