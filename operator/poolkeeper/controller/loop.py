"""The reconcile loop for one pool name: which ElasticPool has that name just now, and when its next pass is."""

import asyncio
import contextlib
import logging

from poolkeeper import metrics
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.controller import pool_metrics, readiness, restores
from poolkeeper.controller.loop_context import LoopContext
from poolkeeper.controller.plans import needs_plan
from poolkeeper.controller.session import PoolSession
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.work_queue import internal_error

log = logging.getLogger(__name__)

_IDLE_INTERVAL = 30.0
_RETRY_INTERVAL = 1.0
# However often it is woken, a polled pool makes at most this many passes per poll interval.
_PASSES_PER_POLL = 5
_EARLIER_POOL = Cause(Reason.EARLIER_POOL_REMAINS, "an earlier pool of this name vanished, and is being cleaned up")


class PoolLoop:
    """Runs passes for the pool of one name. It cleans up after a pool that has vanished before it serves the next."""

    def __init__(self, namespace: str, name: str, shared: LoopContext) -> None:
        self.namespace = namespace
        self.name = name
        self._shared = shared
        self._clock = shared.context.clock
        self._table = shared.table
        self._woken = asyncio.Event()
        self._pool_queue = shared.table.pool_queue(namespace, name)
        self._pool_queue.wake = self.wake
        self._pool_queue.unavailable = None
        # The pool of this name that was last seen in the cluster.
        self.latest: TrackedPool | None = None
        # The pool that is being worked on. It differs from `latest` while a vanished pool is cleaned up.
        self._current: TrackedPool | None = None
        self.session: PoolSession | None = None
        self.pass_began: float | None = None

    def wake(self) -> None:
        self._woken.set()

    def export_metrics(self) -> None:
        if self._current and not self._current.gone:
            pool_metrics.export(self._current, self._pool_queue.all.values())

    @property
    def _has_pool(self) -> bool:
        return self._current is not None or (self.latest is not None and not self.latest.gone)

    async def run(self) -> None:
        """Run passes until no pool has this name, and no pool that had the name is left to clean up."""
        try:
            while self._has_pool:
                self._woken.clear()
                began = self._clock.steady()
                self.pass_began = began
                await self._guarded_pass()
                worked = self._clock.steady() - began
                self.pass_began = None
                if self._current:
                    metrics.RECONCILE.labels(self.namespace, self.name).observe(worked)
                if self._has_pool:
                    await self._wait_for_next_pass(worked)
        finally:
            await self._close_session()
        self._pool_queue.wake = None
        self._table.set_unavailable(self._pool_queue, self._pool_queue.no_pool)
        self._table.drop_if_unused(self.namespace, self.name)

    async def _guarded_pass(self) -> None:
        log_context = {"object": f"ElasticPool/{self.namespace}/{self.name}"}
        try:
            await self._pass()
        except Problem as problem:
            log.warning("%s", problem, extra=log_context)
        except Exception as error:
            log.exception("the pass failed", extra=log_context)
            if self._current:
                pool_metrics.count_error(self._current.ref)
                self._current.report(internal_error(error))
            await asyncio.sleep(_RETRY_INTERVAL)

    async def _pass(self) -> None:
        await self._choose_pool()
        tracked = self._current
        if tracked is None:
            self._report_jobs(None)
            return
        if tracked.needs_cleanup and not tracked.leaving:
            # Someone may have removed the finalizer. If adding it fails, the step that needs it reports why.
            with contextlib.suppress(Problem):
                await tracked.add_finalizer()
        tracked.apply_edits(self._shared.providers)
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
                self.session = PoolSession(tracked, tracked.pool, self._pool_queue, self._shared, self.wake)
            if await self.session.run_pass():
                await tracked.remove_finalizer()
            self.session.report()

    async def _choose_pool(self) -> None:
        latest = self.latest if self.latest and not self.latest.gone else None
        if latest and self._awaits_status(latest):
            latest = None
        if latest and self._shared.uids.by_uid.get(latest.original_uid) is not latest:
            self._take_ownership(latest)
        if (old := self._current) and old.gone and (old.given_up or not old.needs_cleanup or old.pool is None):
            await self._drop(old, latest)
        if self._current is None:
            self._current = latest
        elif latest and latest is not self._current:
            latest.apply_edits(self._shared.providers)
            latest.report(_EARLIER_POOL)

    def _awaits_status(self, tracked: TrackedPool) -> bool:
        """Whether to wait for a restore to write the pool's status.

        A new pool whose jobs already have tasks in a pool of its name may be a restored copy, even if it has no
        finalizer.
        """
        is_new = self._current is None and not tracked.stored and not tracked.status_due
        if is_new and any(job.held_in(self.name) for job in self._pool_queue.live):
            tracked.status_due = self._clock.steady() + restores.STATUS_WAIT
        return self._clock.steady() < tracked.status_due and not tracked.deleting

    def _take_ownership(self, tracked: TrackedPool) -> None:
        uids = self._shared.uids
        if not uids.take(tracked.original_uid, tracked):
            tracked.branch_off()
            uids.take(tracked.original_uid, tracked)
            tracked.event(Cause(Reason.RESTORED, "the original pool still exists, so this copy starts afresh"), True)

    async def _drop(self, old: TrackedPool, successor: TrackedPool | None) -> None:
        await self._close_session()
        self._current = None
        self._shared.uids.release(old.original_uid, old)
        metrics.forget_pool(self.namespace, self.name)
        for tracked in self._pool_queue.jobs_with_errors:
            tracked.show_pool_error(self.name, None)
        self._pool_queue.jobs_with_errors = set()
        if old.pool and not (successor and successor.original_uid == old.original_uid):
            self._pool_queue.detach_pool(old.pool)

    async def _close_session(self) -> None:
        session = self.session
        self.session = None
        if session:
            await session.close()

    def _report_unusable(self, tracked: TrackedPool) -> None:
        self._table.set_unavailable(self._pool_queue, tracked.error)
        pool_metrics.count_error(tracked.ref)
        if tracked.deleting and tracked.error:
            tracked.set_error_condition(ConditionType.CLEANUP_BLOCKED, readiness.cleanup_blocked(tracked.error))
        tracked.report(tracked.error)
        self._report_jobs(tracked.error)

    def _report_jobs(self, problem: Cause | None) -> None:
        if self.latest and not self.latest.gone:
            for job in self._pool_queue.live:
                tracked = self._pool_queue.all[job.ref.uid]
                tracked.record_wait(self.name, readiness.not_ready(self.name, problem), is_usable=False)
                tracked.report()

    async def _wait_for_next_pass(self, worked: float) -> None:
        poll = None
        if self.session and self.session.pool.traits.polled:
            poll = self._shared.context.pace.poll
        began = self._clock.steady()
        until = began + self._longest_sleep(poll)
        if self._current and self._current.gone and not self._current.needs_cleanup:
            return
        if not poll:
            await self._shared.throttle.pause(worked)
        timer = asyncio.get_running_loop().call_at(until, self.wake)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
        if poll and (too_early := began + poll / _PASSES_PER_POLL - self._clock.steady()) > 0:
            await asyncio.sleep(too_early)

    def _longest_sleep(self, poll: float | None) -> float:
        """The seconds until the next pass, if nothing wakes the loop."""
        session = self.session
        if session is None:
            return _IDLE_INTERVAL if self._current else _RETRY_INTERVAL
        pace = self._shared.context.pace
        if poll:
            waits = [poll if session.is_unsettled else max(poll, pace.quiet_poll)]
        else:
            waits = [_RETRY_INTERVAL if session.is_unsettled else _IDLE_INTERVAL]
            if any(map(needs_plan, self._pool_queue.live)):
                waits.append(pace.poll)
        if not session.problem or session.problem.reason is Reason.INVALID_RULE:
            waits += [due - self._clock.now() for due in session.reconciler.scaler.due(session.pool)]
        return min(waits)
