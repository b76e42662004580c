"""The start of a pass: has the work ended that a job lost with an older backup, or with an abandoned pool."""

from functools import partial

from poolkeeper.backends.protocol import Backend
from poolkeeper.backends.provider import Context
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.restore_check import RestoreCheck
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs import abandoned
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment

# How many polls a job waits for one of its pools that doesn't answer, before it goes on in the others.
_PATIENCE_AFTER_RESTORE, _PATIENCE_AFTER_RESTART = 60, 3


class LostWork:
    def __init__(
        self, pool: Pool, table: JobTable, pool_queue: PoolQueue, work_queue: WorkQueue, context: Context
    ) -> None:
        self._pool, self._table, self._pool_queue, self._work_queue = pool, table, pool_queue, work_queue
        self._clock, self._poll = context.clock, context.pace.poll

    @property
    def is_awaited(self) -> bool:
        return any(not check.lets_go_on(self._pool.name) for check in self._pool_queue.checks.values())

    async def run(self, backend: Backend) -> None:
        name = self._pool.name
        due = {uid: check for uid, check in self._pool_queue.checks.items() if check.awaits(name)}
        try:
            if not all(check.is_restored for check in due.values()):
                due = await self._without_idle_jobs(backend, due)
            if due:
                await self._work_queue.run(Step.CHECK_HISTORY, due, partial(self._ask, backend))
        finally:
            for uid in list(self._pool_queue.checks):
                self._conclude(uid)

    async def _without_idle_jobs(self, backend: Backend, due: dict[str, RestoreCheck]) -> dict[str, RestoreCheck]:
        """So that a restart costs one call, and not one for each job that is queued or has finished."""
        active = await backend.active_jobs()
        rest = {}
        for uid, check in due.items():
            if check.is_restored or uid in active:
                rest[uid] = check
            else:
                check.record_answer(self._pool.name)
        return rest

    async def _ask(self, backend: Backend, uid: str) -> None:
        pool, tracked, check = self._pool, self._pool_queue.all.get(uid), self._pool_queue.checks.get(uid)
        if check is None or tracked is None or (job := tracked.job) is None:
            return
        earlier_pools = abandoned.pool_uids(job.ledger, pool.name)
        history = await backend.check_history(job.snapshot(pool), check.first_run, earlier_pools)
        check.record_runs(history.runs, self._clock.now())
        if history.runs or history.is_ending:
            # The backup may be older than the job's first task here. Its deletion needs a share and the finalizer.
            if pool.uid not in job.ledger.shares:
                job.assign(pool, Assignment(job.ref))
            self._table.touch(tracked)
        if history.is_ending:
            check.is_restored = True
        else:
            check.record_answer(pool.name)
            for pool_uid in earlier_pools:
                job.record_abandoned_work_ended(pool_uid)
                self._table.touch(tracked)

    def _conclude(self, uid: str) -> None:
        tracked, check = self._pool_queue.all[uid], self._pool_queue.checks[uid]
        assert tracked.job
        polls = _PATIENCE_AFTER_RESTORE if check.is_restored else _PATIENCE_AFTER_RESTART
        if check.conclude(tracked.job, polls * self._poll, self._clock.now()):
            self._table.touch(tracked)
        if not check.is_needed(tracked.job):
            del self._pool_queue.checks[uid]
