"""One ElasticPool with its backend open: runs its passes, and reports how they went."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.protocol import Backend
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import Providers
from poolkeeper.controller import pool_metrics, readiness
from poolkeeper.controller.balancer import Balancer
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.log_tails import LogTails
from poolkeeper.controller.lost_work import LostWork
from poolkeeper.controller.owners import Owners
from poolkeeper.controller.plans import Plans
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.rests import Rests
from poolkeeper.controller.secrets import Secrets
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.withdrawals import Withdrawals
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs.admission import is_under_way
from poolkeeper.jobs.pool import Pool

T = TypeVar("T")
# However fast the cloud, a call gets this long before the pass goes on without it.
_LEAST_PATIENCE = 1.0


@dataclass(frozen=True)
class Services:
    """What all pools' loops share."""

    context: Context
    providers: Providers
    table: JobTable
    owners: Owners
    secrets: Secrets
    rests: Rests
    plans: Plans


class PoolSession:
    def __init__(
        self, tracked: TrackedPool, pool: Pool, pool_queue: PoolQueue, services: Services, wake: Callable[[], None]
    ) -> None:
        self.tracked, self.pool, self._pool_queue, self._services = tracked, pool, pool_queue, services
        context = services.context
        self._work_queue = WorkQueue(context.clock, max(context.pace.poll / 2, _LEAST_PATIENCE), wake, str(tracked.ref))
        self._host = PoolHost(tracked, pool, pool_queue, self._work_queue, services.secrets, wake)
        self.balancer = Balancer(tracked, pool, pool_queue, self._host, self._work_queue, services.plans, context)
        self._withdrawals = Withdrawals(pool, services.table, pool_queue, self._host, self._work_queue)
        self._lost_work = LostWork(pool, services.table, pool_queue, self._work_queue, context)
        self._log_tails = LogTails(pool, self._work_queue, context)
        self._backend: Backend | None = None
        self.problem: Cause | None = None
        self._failed_passes = 0

    async def run_pass(self) -> bool:
        """True once a deleted pool has been released."""
        self.problem, released = self.tracked.error, False
        backend = self._backend = self._backend or await self._attempt(self._open())
        self._services.table.set_obstacle(self._pool_queue, None if backend else self.problem)
        if backend:
            await self._attempt(self._lost_work.run(backend))
            problem = await self._attempt(self.balancer.balance(backend))
            self.problem = self.problem or problem
            self._count_progress(backend)
            await self._log_tails.read(backend, self._pool_queue.live)
            closing = self.pool.deleting and (self.tracked.gone or not self._jobs_under_way())
            await self._withdrawals.run(backend, closing)
            if closing:
                self.tracked.record_cleanup_began()
                released = await self._release(backend)
        self._work_queue.end_pass()
        self._failed_passes = self._failed_passes + 1 if self.problem else 0
        if self.problem or any(self._work_queue.troubles.values()):
            pool_metrics.count_error(self.tracked.ref)
        return released

    @property
    def is_unsettled(self) -> bool:
        """Whether another pass is worth it soon, though nothing wakes the loop."""
        troubled = self.problem or any(self._work_queue.troubles.values())
        return bool(troubled or self.pool.deleting or self._log_tails.are_awaited or self._lost_work.is_awaited)

    async def _open(self) -> Backend:
        return await self._services.providers[self.pool.spec.backend].open(
            self.pool, self._host, self._services.context
        )

    async def _attempt(self, step: Awaitable[T]) -> T | None:
        """A step that fails doesn't keep the next from running."""
        try:
            return await step
        except Problem as problem:
            # An object that went in mid-pass is no fault of the pool.
            if problem.cause.reason is not Reason.DELETING:
                self.problem = self.problem or problem.cause
            return None

    def _jobs_under_way(self) -> list[str]:
        return [
            job.ref.name for job in self._pool_queue.live if is_under_way(job, self.pool.name) and not job.dismissed
        ]

    async def _release(self, backend: Backend) -> bool:
        """Only what blocks the release counts as the pool's problem by now."""
        self.problem = next((trouble.cause for trouble in self._work_queue.troubles[Step.WITHDRAW].values()), None)
        if self._pool_queue.to_erase or self._withdrawals.uncleared():
            return False
        return bool(await self._attempt(backend.release()))

    def _count_progress(self, backend: Backend) -> None:
        for job in self._pool_queue.live:
            tracked = self._pool_queue.all[job.ref.uid]
            if job.ledger.shares or tracked.needs_cleanup:
                has_been_here = not job.spec.is_spread or self.pool.uid in job.ledger.shares
                if has_been_here and (self.pool.name not in tracked.logs or job.ledger.run):
                    tracked.logs[self.pool.name] = backend.logs(job.ref)
                pool_metrics.count_progress(self.tracked.ref, tracked, job)
                self._services.table.dependencies.tell_dependents(tracked)

    def report(self) -> None:
        tracked, pool_queue, problem = self.tracked, self._pool_queue, self.problem
        if problem and tracked.holds(ConditionType.READY) and not readiness.is_lasting(problem, self._failed_passes):
            problem = None
        target = self.balancer.target
        wait = readiness.why_jobs_wait(tracked, self.balancer.seen, target, problem)
        blocker = problem if problem and problem.reason is not Reason.INVALID_RULE else None
        for job in pool_queue.live:
            pool_queue.all[job.ref.uid].hear_from(pool_queue.name, wait, is_usable=blocker is None)
            pool_queue.all[job.ref.uid].report()
        self._report_troubles(blocker)
        if tracked.deleting:
            tracked.set_trouble(ConditionType.CLEANUP_BLOCKED, blocker and readiness.cleanup_blocked(blocker))
            problem = readiness.why_deleting(self._jobs_under_way())
        tracked.report(problem)

    def _report_troubles(self, blocker: Cause | None) -> None:
        """A call that keeps failing shows on its job, and the pool names the job. `blocker` is the pool's own."""
        if not (blocker or self._pool_queue.troubled or any(self._work_queue.troubles.values())):
            self.tracked.set_trouble(ConditionType.DEGRADED, None)
            return
        lasting: dict[TrackedJob, Cause] = {}
        for step, troubles in self._work_queue.troubles.items():
            for uid, trouble in troubles.items():
                if (tracked := self._pool_queue.all.get(uid)) and readiness.is_lasting(trouble.cause, trouble.times):
                    lasting[tracked] = trouble.cause
                    if step is Step.WITHDRAW:
                        tracked.record_blocked_in(self.pool.name)
        shown = dict.fromkeys(self._pool_queue.to_erase.values(), blocker) | lasting if blocker else lasting
        for tracked in self._pool_queue.troubled - shown.keys():
            tracked.show_trouble(self.pool.name, None)
        for tracked, cause in shown.items():
            tracked.show_trouble(self.pool.name, readiness.cleanup_blocked(cause) if tracked.leaving else cause)
        self._pool_queue.troubled = set(shown)
        summary = None
        if cause_of_first := next(iter(lasting.values()), None):
            jobs = readiness.some_of(sorted(tracked.ref.name for tracked in lasting))
            summary = Cause(cause_of_first.reason, f"calls for these jobs keep failing: {jobs}; see their conditions")
        self.tracked.set_trouble(ConditionType.DEGRADED, summary)

    async def close(self) -> None:
        self._services.plans.withdraw(self.pool.namespace, self.pool.name)
        await self._work_queue.close()
        if self._backend:
            await self._backend.close()
