"""The first step of a pass: ends work in the pool that a job's ledger doesn't know of.

Such work is left by a restore from an older backup, or by an abandoned pool.
"""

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
_TIMEOUT_POLLS_AFTER_RESTORE = 60
_TIMEOUT_POLLS_AFTER_RESTART = 3


class LostWork:
    """Asks one pool's backend which runs it holds of each job that has a `RestoreCheck`, and records the answers."""

    def __init__(
        self, pool: Pool, table: JobTable, pool_queue: PoolQueue, work_queue: WorkQueue, context: Context
    ) -> None:
        self._pool = pool
        self._table = table
        self._pool_queue = pool_queue
        self._work_queue = work_queue
        self._clock = context.clock
        self._poll = context.pace.poll

    @property
    def is_awaited(self) -> bool:
        return any(not check.can_proceed_in(self._pool.name) for check in self._pool_queue.checks.values())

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
        """Answer the checks of jobs that aren't active in the pool, and return the other checks.

        A restart then costs one call, and not one for each job that is queued or has finished.
        """
        active = await backend.active_jobs()
        remaining = {}
        for uid, check in due.items():
            if check.is_restored or uid in active:
                remaining[uid] = check
            else:
                check.record_answer(self._pool.name)
        return remaining

    async def _ask(self, backend: Backend, uid: str) -> None:
        pool = self._pool
        tracked = self._pool_queue.all.get(uid)
        check = self._pool_queue.checks.get(uid)
        if check is None or tracked is None or (job := tracked.job) is None:
            return
        earlier_pools = abandoned.pool_uids(job.ledger, pool.name)
        history = await backend.check_history(job.snapshot(pool), check.first_run, earlier_pools)
        check.record_runs(history.runs, self._clock.now())
        if history.runs or history.is_ending:
            # The backup may be older than the job's first task here. To be cleaned up when it is deleted, the job needs
            # a `PoolShare` and the finalizer.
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
        tracked = self._pool_queue.all[uid]
        check = self._pool_queue.checks[uid]
        assert tracked.job
        polls = _TIMEOUT_POLLS_AFTER_RESTORE if check.is_restored else _TIMEOUT_POLLS_AFTER_RESTART
        if check.conclude(tracked.job, polls * self._poll, self._clock.now()):
            self._table.touch(tracked)
        if not check.is_needed(tracked.job):
            del self._pool_queue.checks[uid]
