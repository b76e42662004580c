"""The jobs that name one pool. The job table keeps this queue up to date, and the pool's loop reads it."""

from collections.abc import Callable

from poolkeeper.api.conditions import Cause, ConditionType
from poolkeeper.controller.restore_check import RestoreCheck
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import abandoned
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool

_LONGEST_WAIT_FOR_CHECK = 600.0


class PoolQueue:
    """Holds the jobs that name one pool, in rank order. It exists even while the pool doesn't."""

    def __init__(self, name: str, no_pool: Cause) -> None:
        self.name = name
        # The cause that jobs show while no pool has this name.
        self.no_pool = no_pool
        # `all`, `_live` and `to_erase` hold only jobs whose ledger has been read, by the uid in that ledger.
        self.all: dict[str, TrackedJob] = {}
        self._live: dict[str, Job] = {}
        # Deleted jobs of which the pool may still hold something.
        self.to_erase: dict[str, TrackedJob] = {}
        # The checks of jobs that may come from an older backup, each for as long as it is needed.
        self.checks: dict[str, RestoreCheck] = {}
        # The jobs that show a failing call in their conditions.
        self.jobs_with_errors: set[TrackedJob] = set()
        # The pool, once it can be used.
        self.pool: Pool | None = None
        # Wakes the pool's loop. None while there is no loop.
        self.wake: Callable[[], None] | None = None
        # Why the pool has no backend that could end or erase these jobs. None if it has one.
        self.unavailable: Cause | None = self.no_pool
        # Set when a ledger was replaced, so that what the backend remembers of the job no longer holds.
        self.replaced = False
        self._ranked: list[Job] = []
        self._needs_ranking = False

    @property
    def live(self) -> list[Job]:
        """The unfinished jobs in rank order. A list that was handed out never changes."""
        if self._needs_ranking:
            name = self.name
            self._needs_ranking = False
            self._ranked = sorted(self._live.values(), key=lambda job: job.pool_states[name].rank)
            # Sorting is quick when the jobs are nearly in order already.
            self._live = {job.ref.uid: job for job in self._ranked}
        return self._ranked

    def attach_pool(self, pool: Pool) -> None:
        self.pool = pool
        for tracked in self.all.values():
            if tracked.job:
                tracked.job.attach_pool(pool)
                self._look_for_abandoned_work(tracked.job)

    def _look_for_abandoned_work(self, job: Job) -> None:
        """If an abandoned pool of this name held work of the job, the job starts nothing until that is ended."""
        check = self.checks.get(job.ref.uid)
        is_asked = check is not None and check.is_restored and check.awaits(self.name)
        if abandoned.pool_uids(job.ledger, self.name) and not is_asked:
            self.suspect_restore(job)

    def detach_pool(self, pool: Pool) -> None:
        """Call this when the pool has gone for good."""
        self.pool = None
        for tracked in self.all.values():
            if job := tracked.job:
                job.abandon_work(pool)
                job.pool_states[pool.name].pool = None

    def rank_again(self) -> None:
        self._needs_ranking = True

    def put(self, tracked: TrackedJob, job: Job) -> None:
        uid = job.ref.uid
        self.replaced |= self.all.get(uid, tracked) is not tracked
        if self.pool:
            job.attach_pool(self.pool)
        if self.all.get(uid) is not tracked:
            self.checks.pop(uid, None)
            if tracked.store.text:
                self._start_check(tracked, job)
        if check := self.checks.get(uid):
            check.record_own_run(job)
        self.all[uid] = tracked
        if self.pool and job.ledger.abandoned:
            self._look_for_abandoned_work(job)
        if tracked.holds(ConditionType.DEGRADED):
            self.jobs_with_errors.add(tracked)
        if not tracked.leaving:
            self.to_erase.pop(uid, None)
        if job.finished:
            self._remove_from_live(uid)
        else:
            self._live[uid] = job
            self._needs_ranking = True

    def _start_check(self, tracked: TrackedJob, job: Job) -> RestoreCheck:
        check = tracked.restore_check(job)
        check.ask(self.name, tracked.clock.now())
        self.checks[job.ref.uid] = check
        return check

    def suspect_restore(self, job: Job) -> None:
        check = self._start_check(self.all[job.ref.uid], job)
        check.is_restored = True

    def is_being_checked(self, uid: str) -> bool:
        check = self.checks.get(uid)
        return check is not None and not check.can_proceed_in(self.name)

    def may_hold_lost_work(self, uid: str, now: float) -> bool:
        """Whether the pool has yet to say what it holds of the job. A restore may bring the pool after its jobs."""
        check = self.checks.get(uid)
        if check is None or not check.awaits(self.name) or check.seconds_unanswered(now) > _LONGEST_WAIT_FOR_CHECK:
            return False
        return check.is_restored or not self.unavailable

    def remove(self, tracked: TrackedJob, job: Job) -> None:
        if self.all.get(job.ref.uid) is tracked:
            del self.all[job.ref.uid]
            self.to_erase.pop(job.ref.uid, None)
            self.checks.pop(job.ref.uid, None)
            self._remove_from_live(job.ref.uid)

    def _remove_from_live(self, uid: str) -> None:
        if gone := self._live.pop(uid, None):
            self._ranked = [job for job in self._ranked if job is not gone]
