"""One ElasticPool with its backend open: runs its passes, and reports how they went."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.protocol import Backend
from poolkeeper.controller import pool_metrics, readiness
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.log_tails import LogTails
from poolkeeper.controller.loop_context import LoopContext
from poolkeeper.controller.lost_work import LostWork
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.price_watch import PriceWatch
from poolkeeper.controller.reconciler import PoolReconciler
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.withdrawals import Withdrawals
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs.admission import is_under_way
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.queue_waits import QueueWait, queue_waits

T = TypeVar("T")
# However fast the cloud, a call gets this long before the pass goes on without it.
_MIN_CALL_TIMEOUT = 1.0


class PoolSession:
    """Runs the steps of each pass for one pool, and reports the outcome. It keeps the pool's backend open."""

    def __init__(
        self, tracked: TrackedPool, pool: Pool, pool_queue: PoolQueue, shared: LoopContext, wake: Callable[[], None]
    ) -> None:
        self.tracked = tracked
        self.pool = pool
        self._pool_queue = pool_queue
        self._shared = shared
        context = shared.context
        call_timeout = max(context.pace.poll / 2, _MIN_CALL_TIMEOUT)
        self._work_queue = WorkQueue(context.clock, call_timeout, wake, str(tracked.ref))
        self._host = PoolHost(tracked, pool, pool_queue, self._work_queue, shared.secrets, wake)
        price_source = shared.providers[pool.spec.backend].price_source
        self._prices = PriceWatch(tracked, pool, price_source, self._host.secret, context, wake)
        self.reconciler = PoolReconciler(tracked, pool, pool_queue, self._host, self._work_queue, self._prices, shared)
        self._withdrawals = Withdrawals(pool, shared.table, pool_queue, self._host, self._work_queue)
        self._lost_work = LostWork(pool, shared.table, pool_queue, self._work_queue, context)
        self._log_tails = LogTails(pool, self._work_queue, context)
        self._backend: Backend | None = None
        self.problem: Cause | None = None
        self._failed_passes = 0

    async def run_pass(self) -> bool:
        """Run one pass. Returns True once a deleted pool has been released."""
        self.problem = self.tracked.error
        released = False
        self._prices.update()
        if self._backend is None:
            self._backend = await self._attempt(self._open())
        backend = self._backend
        self._shared.table.set_unavailable(self._pool_queue, None if backend else self.problem)
        if backend:
            await self._attempt(self._lost_work.run(backend))
            problem = await self._attempt(self.reconciler.reconcile(backend))
            self.problem = self.problem or problem
            self._count_progress(backend)
            await self._log_tails.read(backend, self._pool_queue.live)
            closing = self.pool.deleting and (self.tracked.gone or not self._jobs_under_way())
            await self._withdrawals.run(backend, closing)
            if closing:
                self.tracked.record_cleanup_began()
                released = await self._release(backend)
        self._work_queue.end_pass()
        if self.problem:
            self._failed_passes += 1
        else:
            self._failed_passes = 0
        if self.problem or self._work_queue.has_failures:
            pool_metrics.count_error(self.tracked.ref)
        return released

    @property
    def is_unsettled(self) -> bool:
        """Whether another pass should run soon, even if nothing wakes the loop."""
        if self.problem or self._work_queue.has_failures:
            return True
        return self.pool.deleting or self._log_tails.are_awaited or self._lost_work.is_awaited

    async def _open(self) -> Backend:
        provider = self._shared.providers[self.pool.spec.backend]
        return await provider.open(self.pool, self._host, self._shared.context)

    async def _attempt(self, step: Awaitable[T]) -> T | None:
        """Run a step and record its error, so that a step that fails doesn't keep the next from running."""
        try:
            return await step
        except Problem as problem:
            # An object that was deleted during the pass is no fault of the pool.
            if problem.cause.reason is not Reason.DELETING:
                self.problem = self.problem or problem.cause
            return None

    def _jobs_under_way(self) -> list[str]:
        """The jobs that a deleted pool waits for. A job that has stopped at its cap would keep it waiting for ever."""
        return [
            job.ref.name
            for job in self._pool_queue.live
            if is_under_way(job, self.pool.name)
            and not job.is_deleting
            and (job.submitted or not self._pool_queue.all[job.ref.uid].cap_wait)
        ]

    async def _release(self, backend: Backend) -> bool:
        """Release a deleted pool once it holds no job. From here on, only what blocks the release is its problem."""
        self.problem = next((failure.cause for failure in self._work_queue.failures[Step.WITHDRAW].values()), None)
        if self._pool_queue.to_erase or self._withdrawals.uncleared():
            return False
        return bool(await self._attempt(backend.release()))

    def _count_progress(self, backend: Backend) -> None:
        for job in self._pool_queue.live:
            tracked = self._pool_queue.all[job.ref.uid]
            if job.ledger.shares or tracked.needs_cleanup:
                has_been_here = not job.spec.has_several_pools or self.pool.uid in job.ledger.shares
                if has_been_here and (self.pool.name not in tracked.logs or job.ledger.run):
                    tracked.logs[self.pool.name] = backend.logs(job.ref)
                pool_metrics.count_progress(self.tracked.ref, tracked, job)
                self._shared.table.dependencies.update_dependents(tracked)

    def report(self) -> None:
        tracked = self.tracked
        pool_queue = self._pool_queue
        problem = self.problem
        if problem and tracked.holds(ConditionType.READY) and not readiness.is_persistent(problem, self._failed_passes):
            problem = None
        target = self.reconciler.target
        wait = readiness.why_jobs_wait(tracked, self.reconciler.seen, target, problem)
        blocker = problem if problem and problem.reason is not Reason.INVALID_RULE else None
        waits_in_queue = self._waits_in_queue() if wait.reason is Reason.POOL_FULL else {}
        for job in pool_queue.live:
            queue_wait = waits_in_queue.get(job.ref.uid)
            own_wait = readiness.behind_other_job(pool_queue.name, queue_wait) if queue_wait else wait
            pool_queue.all[job.ref.uid].record_wait(pool_queue.name, own_wait, is_usable=blocker is None)
            pool_queue.all[job.ref.uid].report()
        self._report_failures(blocker)
        if tracked.deleting:
            blocked = readiness.cleanup_blocked(blocker) if blocker else None
            tracked.set_error_condition(ConditionType.CLEANUP_BLOCKED, blocked)
            problem = readiness.why_deleting(self._jobs_under_way())
        tracked.report(problem)

    def _waits_in_queue(self) -> dict[str, QueueWait]:
        seen = self.reconciler.seen
        assert seen
        snapshots = [job.snapshot(self.pool) for job in self._pool_queue.live]
        return queue_waits(snapshots, seen, self._shared.context.clock.now())

    def _report_failures(self, blocker: Cause | None) -> None:
        """Show each call that keeps failing on its job, and name those jobs on the pool.

        `blocker` is the error that keeps the whole pool from working, if there is one.
        """
        if not (blocker or self._pool_queue.jobs_with_errors or self._work_queue.has_failures):
            self.tracked.set_error_condition(ConditionType.DEGRADED, None)
            return
        persistent: dict[TrackedJob, Cause] = {}
        for step, failures in self._work_queue.failures.items():
            for uid, failure in failures.items():
                if (tracked := self._pool_queue.all.get(uid)) and readiness.is_persistent(failure.cause, failure.count):
                    persistent[tracked] = failure.cause
                    if step is Step.WITHDRAW:
                        tracked.record_blocked_in(self.pool.name)
        shown = persistent
        if blocker:
            shown = dict.fromkeys(self._pool_queue.to_erase.values(), blocker) | persistent
        for tracked in self._pool_queue.jobs_with_errors - shown.keys():
            tracked.show_pool_error(self.pool.name, None)
        for tracked, cause in shown.items():
            tracked.show_pool_error(self.pool.name, readiness.cleanup_blocked(cause) if tracked.leaving else cause)
        self._pool_queue.jobs_with_errors = set(shown)
        summary = None
        if cause_of_first := next(iter(persistent.values()), None):
            jobs = readiness.abbreviate_names(sorted(tracked.ref.name for tracked in persistent))
            summary = Cause(cause_of_first.reason, f"calls for these jobs keep failing: {jobs}; see their conditions")
        self.tracked.set_error_condition(ConditionType.DEGRADED, summary)

    async def close(self) -> None:
        self._shared.plans.withdraw(self.pool.namespace, self.pool.name)
        self._shared.sharing.of(self.pool.namespace).withdraw(self.pool.name)
        self._prices.close()
        await self._work_queue.close()
        if self._backend:
            await self._backend.close()
