"""Whether a job's pools hold more than its ledger knows, as they do after a restore from an older backup. No I/O.

A restore of etcd keeps every uid and leaves no sign, so each job that comes with a ledger is checked.
"""

from collections.abc import Mapping

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.backends.history import RunId
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.task_events import Ended

# The local backend and the kubelet round a try's start to a second.
_ROUNDING = 1.0


class RestoreCheck:
    """Collects what a job's pools report of runs that its ledger doesn't know.

    All of the job's pools share one check. A pool starts and reads none of the job's tasks until `can_proceed_in` is
    true for that pool.
    """

    def __init__(self, job: Job, saved_run: int, is_restored: bool, now: float) -> None:
        """`saved_run` is the run in the job's status. A rerun may have begun since the status was read."""
        # True if the job's uid differs from its ledger's, or a pool has shown work that the ledger doesn't know.
        self.is_restored = is_restored
        self.first_run = min(saved_run + 1, job.ledger.run)
        self._own_runs = {RunId.of(job.ref)}
        # The tasks of lost runs up to this number were marked before a restart, and may have been redone since.
        self._marked_up_to = job.ledger.highest_run
        self._lost_runs: dict[RunId, BitMap] = {}
        self._has_new_runs = False
        self._began_at = now
        self._heard_at = now
        self._unanswered: set[str] = set()
        self._waits_for_all = False

    def ask(self, pool_name: str, now: float) -> None:
        self._unanswered.add(pool_name)
        self._waits_for_all = True
        self._heard_at = now

    def awaits(self, pool_name: str) -> bool:
        return pool_name in self._unanswered

    def can_proceed_in(self, pool_name: str) -> bool:
        return not (self._waits_for_all or self.awaits(pool_name))

    def seconds_unanswered(self, now: float) -> float:
        return now - self._began_at

    def is_needed(self, job: Job) -> bool:
        return bool(self._unanswered or self._waits_for_all or (self._lost_runs and not job.finished))

    def record_own_run(self, job: Job) -> None:
        self._own_runs.add(RunId.of(job.ref))

    def record_runs(self, runs: Mapping[RunId, AbstractBitMap], now: float) -> None:
        self._heard_at = now
        for run, tasks in runs.items():
            if run.number >= self.first_run and run not in self._own_runs:
                self._lost_runs.setdefault(run, BitMap()).update(tasks)
                self._has_new_runs = True

    def record_answer(self, pool_name: str) -> None:
        """Record that nothing runs in that pool that the ledger doesn't know."""
        self._unanswered.discard(pool_name)

    def conclude(self, job: Job, timeout: float, now: float) -> bool:
        """Tell the job of its lost runs, once all pools have answered or the rest are silent for too long.

        True if the job needs another look. The answers are recorded together, so that a restart finds all of them in
        the ledger or none.
        """
        if self._waits_for_all and self._unanswered and now - self._heard_at < timeout:
            return False
        has_changed = self._has_new_runs or (self._waits_for_all and job.spec.has_several_pools)
        if self._has_new_runs:
            unmarked = (tasks for run, tasks in self._lost_runs.items() if run.number > self._marked_up_to)
            job.record_lost_runs(max(run.number for run in self._lost_runs), BitMap().union(*unmarked))
        self._waits_for_all = False
        self._has_new_runs = False
        return has_changed

    def check_success(self, job: Job, ended: Ended) -> None:
        """A try can have succeeded after the backup was made, and before a lost run redid its task."""
        for run, tasks in self._lost_runs.items():
            if ended.task in tasks and self._came_before(run, RunId.of(job.ref), ended.place.started):
                job.record_lost_runs(run.number, BitMap([ended.task]))

    def _came_before(self, lost: RunId, present: RunId, started: float | None) -> bool:
        if present.began > lost.began:
            return False
        # A run that an earlier release stored has no start time.
        lost_began = lost.began / 1000 or self._began_at
        return started is None or started < lost_began + _ROUNDING
