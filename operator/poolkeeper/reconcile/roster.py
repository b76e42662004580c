"""The jobs that name one pool."""

import asyncio
from operator import attrgetter

from poolkeeper.reconcile import inputs
from poolkeeper.reconcile.tracked_job import TrackedJob
from poolkeeper.scheduling.job import Job

_READS_AT_ONCE = 16


class Roster:
    def __init__(self) -> None:
        self.all: dict[str, TrackedJob] = {}
        # Unfinished jobs, in rank order.
        self.live: list[Job] = []
        # Jobs that are being deleted, and finished ones that have a time to live.
        self.leaving: dict[str, TrackedJob] = {}
        # Jobs outside `live` whose status may have to change.
        self.unreported: set[TrackedJob] = set()
        self._changed: set[TrackedJob] = set()
        self._deadlines_first = False

    def changed(self, tracked: TrackedJob) -> None:
        self.all[tracked.ref.uid] = tracked
        self._changed.add(tracked)

    def remove(self, tracked: TrackedJob) -> None:
        tracked.forget()
        self.all.pop(tracked.ref.uid, None)
        self.leaving.pop(tracked.ref.uid, None)
        self._changed.discard(tracked)
        self.unreported.discard(tracked)
        self.live = [job for job in self.live if job is not tracked.job]

    @property
    def unsettled(self) -> bool:
        return bool(self._changed)

    async def refresh(self, deadlines_first: bool, now: float) -> None:
        if deadlines_first != self._deadlines_first:
            self._deadlines_first, self._changed = deadlines_first, set(self.all.values())
        if not self._changed:
            return
        changed, self._changed = self._changed, set()
        fresh = []
        for tracked in changed:
            if (tracked.job is None and now < tracked.retry_at) or not await tracked.refresh(deadlines_first, now):
                self._changed.add(tracked)
            self.unreported.add(tracked)
            if tracked.deleting or tracked.gone or tracked.expires is not None:
                self.leaving[tracked.ref.uid] = tracked
            if tracked.job and tracked.job.ledger.finished_at is None:
                fresh.append(tracked.job)
        touched = {tracked.ref.uid for tracked in changed}
        self.live = sorted([*(job for job in self.live if job.uid not in touched), *fresh], key=attrgetter("rank"))

    async def read_inputs(self, now: float) -> None:
        remote = []
        for job in self.live:
            if job.inputs is None and not job.over:
                if inputs.reads_other_objects(job):
                    remote.append(job)
                else:
                    await self.all[job.uid].read_inputs(job, now)
        for start in range(0, len(remote), _READS_AT_ONCE):
            batch = remote[start : start + _READS_AT_ONCE]
            await asyncio.gather(*(self.all[job.uid].read_inputs(job, now) for job in batch))

    def finish(self, job: Job, now: float) -> None:
        job.finish(now)
        self.live = [other for other in self.live if other is not job]
        tracked = self.all[job.uid]
        self.unreported.add(tracked)
        if tracked.expires is not None:
            self.leaving[job.uid] = tracked
