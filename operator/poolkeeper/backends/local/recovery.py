"""Takes over what an earlier operator process left of each job."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Sequence

from pyroaring import BitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.history import RunHistory
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.backends.local.state_dir import StateDir
from poolkeeper.backends.protocol import Host
from poolkeeper.clock import Clock
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.jobs.task_events import Place, Returned, Started

# While a long journal is replayed, the event loop gets a turn after this many results.
_RESULTS_PER_YIELD = 10_000


class Recovery:
    """Ends a job's leftover processes and replays its journal, before one pool starts any task of that job."""

    def __init__(self, state_dir: StateDir, host: Host, clock: Clock) -> None:
        self._clock = clock
        self._state_dir = state_dir.path
        self._watchers = state_dir.watchers
        self._host = host
        self._cleanup_lock = state_dir.cleanup_lock
        # The folders of the jobs that have been recovered. Only these jobs start tasks.
        self.folders: dict[JobRef, JobFolder] = {}
        # Jobs whose processes have been ended, but whose results wait until their sheet says how many tasks there are.
        self._uncounted: set[JobRef] = set()

    async def recover_jobs(self, snapshots: Sequence[JobSnapshot]) -> None:
        to_recover = []
        for snapshot in snapshots:
            if snapshot.job in self.folders:
                continue
            if not snapshot.task.count and snapshot.job in self._uncounted:
                continue
            folder = self._folder_of(snapshot.job)
            if snapshot.submitted or os.path.exists(folder.path):
                to_recover.append(snapshot)
            else:
                self._watch(snapshot.job, folder)
        if to_recover:
            await self._host.follow(to_recover, self._recover)

    def _folder_of(self, job: JobRef) -> JobFolder:
        return JobFolder(self._state_dir, job.uid, job.rerun, job.began)

    async def check_history(self, job: JobRef) -> RunHistory:
        folder = self._folder_of(job)
        if not os.path.exists(folder.path):
            return RunHistory()
        try:
            await self._end_leftovers(job, folder)
            return RunHistory(await asyncio.to_thread(folder.runs))
        except OSError as error:
            raise _unreadable(folder, error) from None

    async def _recover(self, snapshot: JobSnapshot) -> None:
        job = snapshot.job
        folder = self._folder_of(snapshot.job)
        try:
            if not self.is_watched(job):
                await self._end_leftovers(job, folder)
            if not snapshot.task.count:
                self._uncounted.add(job)
                return
            await self._drop_lost_output(job, folder)
            for count, result in enumerate(folder.results(), 1):
                self._host.report(job, result)
                if count % _RESULTS_PER_YIELD == 0:
                    await asyncio.sleep(0)
            await self._report_stopped_tries(snapshot, folder)
        except OSError as error:
            raise _unreadable(folder, error) from None
        self._host.report(job, Returned(snapshot.submitted))
        self._watch(job, folder)

    async def end_unwatched_tries(self, snapshot: JobSnapshot) -> None:
        """Ends what is left of a job that is withdrawn before this pool has taken it over."""
        folder = self._folder_of(snapshot.job)
        await self._end_leftovers(snapshot.job, folder)
        await self._report_stopped_tries(snapshot, folder)

    async def _report_stopped_tries(self, snapshot: JobSnapshot, folder: JobFolder) -> None:
        """Reports the tries that the earlier operator left without a result, so that they are recorded and paid for."""
        stopped = await asyncio.to_thread(folder.stopped_tries) if snapshot.submitted else {}
        for index, tried in stopped.items():
            if index in snapshot.submitted:
                started = Started(index, tried.started, Place(capacity="Dedicated"))
                self._host.report(snapshot.job, started, Returned(BitMap([index]), tried.ran_until))

    async def _end_leftovers(self, job: JobRef, folder: JobFolder) -> None:
        """Holds the lock, or another pool could start the job's tasks while this one still looks for processes."""
        async with self._cleanup_lock:
            if not self.is_watched(job):
                await asyncio.to_thread(folder.end_leftovers, self._clock.now())

    async def _drop_lost_output(self, job: JobRef, folder: JobFolder) -> None:
        """Does nothing once another pool has taken the job over, since that pool's tasks may be writing output."""
        async with self._cleanup_lock:
            if job.rerun and not self.is_watched(job):
                await asyncio.to_thread(folder.drop_lost_output)

    def _watch(self, job: JobRef, folder: JobFolder) -> None:
        self.folders[job] = folder
        self._watchers.setdefault(job.uid, set()).add(self)

    def is_watched(self, job: JobRef) -> bool:
        """Whether any local pool of this operator has taken the job over."""
        return job.uid in self._watchers

    def forget(self, job: JobRef) -> None:
        if folder := self.folders.pop(job, None):
            other_watchers = self._watchers.pop(job.uid, set()) - {self}
            if other_watchers:
                self._watchers[job.uid] = other_watchers
            with contextlib.suppress(OSError):
                folder.close()

    def keep_only(self, jobs: Collection[JobRef]) -> None:
        self._uncounted = {job for job in self._uncounted if job in jobs}
        for job in [job for job in self.folders if job not in jobs]:
            self.forget(job)


def _unreadable(folder: JobFolder, error: OSError) -> Problem:
    message = (
        f"can't recover the job's earlier tries from {folder.path}: {error.strerror or error}; "
        "check that folder on the operator's host"
    )
    return Problem(Reason.STATE_DIR_UNWRITABLE, message)
