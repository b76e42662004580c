"""The start of a pass: has the work ended that a job lost with an older backup, or with an abandoned pool."""

from functools import partial

from poolkeeper.backends.kind import Ports
from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.errands import Errands, Step
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.restore_check import RestoreCheck
from poolkeeper.controller.roster import Roster
from poolkeeper.jobs import abandoned
from poolkeeper.jobs.offer import Claim
from poolkeeper.jobs.pool import Pool

# How many polls a job waits for one of its pools that doesn't answer, before it goes on in the others.
_PATIENCE_AFTER_RESTORE, _PATIENCE_AFTER_RESTART = 60, 3


class LostWork:
    def __init__(self, pool: Pool, table: JobTable, roster: Roster, errands: Errands, ports: Ports) -> None:
        self._pool, self._table, self._roster, self._errands = pool, table, roster, errands
        self._clock, self._poll = ports.clock, ports.pace.poll

    @property
    def is_awaited(self) -> bool:
        return any(not check.lets_go_on(self._pool.name) for check in self._roster.checks.values())

    async def run(self, backend: Backend) -> None:
        name = self._pool.name
        due = {uid: check for uid, check in self._roster.checks.items() if check.awaits(name)}
        try:
            if not all(check.is_restored for check in due.values()):
                due = await self._without_idle_jobs(backend, due)
            if due:
                await self._errands.run(Step.CHECK_HISTORY, due, partial(self._ask, backend))
        finally:
            for uid in list(self._roster.checks):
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
        pool, tracked, check = self._pool, self._roster.all.get(uid), self._roster.checks.get(uid)
        if check is None or tracked is None or (job := tracked.job) is None:
            return
        earlier_pools = abandoned.pool_uids(job.ledger, pool.name)
        history = await backend.check_history(job.offer(pool), check.first_run, earlier_pools)
        check.record_runs(history.runs, self._clock.now())
        if history.runs or history.is_ending:
            # The backup may be older than the job's first task here. Its deletion needs a share and the finalizer.
            if pool.uid not in job.ledger.shares:
                job.grant(pool, Claim(job.ref))
            self._table.touch(tracked)
        if history.is_ending:
            check.is_restored = True
        else:
            check.record_answer(pool.name)
            for pool_uid in earlier_pools:
                job.note_abandoned_work_ended(pool_uid)
                self._table.touch(tracked)

    def _conclude(self, uid: str) -> None:
        tracked, check = self._roster.all[uid], self._roster.checks[uid]
        assert tracked.job
        polls = _PATIENCE_AFTER_RESTORE if check.is_restored else _PATIENCE_AFTER_RESTART
        if check.conclude(tracked.job, polls * self._poll, self._clock.now()):
            self._table.touch(tracked)
        if not check.is_needed(tracked.job):
            del self._roster.checks[uid]
