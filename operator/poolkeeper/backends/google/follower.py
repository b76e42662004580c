"""Follows one wave's Batch job, and reads only the tasks that its counts show to have changed."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.results import Histories, WaveResults
from poolkeeper.backends.google.states import (
    ENDED,
    BatchJob,
    BatchJobState,
    BatchTaskCounts,
    BatchTaskState,
    TaskHistory,
)
from poolkeeper.backends.google.vm_time import VmTimes
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task_events import Billed

# Tasks can be listed minutes after their job. After this many looks, those still missing go again.
_PATIENCE = 60
# So many results are reported at a time, which keeps the event loop free.
_BATCH = 500
_STOPPING = (BatchJobState.STOPPING, BatchJobState.CANCELLED)


class Reporter(Protocol):
    def report(self) -> None:
        """Pass on the job's facts so far."""

    def close(self, state: WaveState, failed_start: Cause | None = None) -> None: ...

    def close_taken(self, state: WaveState) -> None:
        """The wave's id is that of a Batch job with other tasks."""


class Follower:
    def __init__(self, job: JobWaves, state: WaveState, reporter: Reporter, pool: Pool, context: Context) -> None:
        self.state, self._job, self._reporter, self._clock = state, job, reporter, context.clock
        self._pool, self._pace = pool, context.pace
        self._vm_times = VmTimes(state.wave.nodes, state.per_node)
        self._results = WaveResults(job, state, pool)
        self.id = self._results.id
        self._digest = job.digest_of(state.wave)
        # The job as it was when its tasks were last read in full.
        self._read_up_to: BatchJob | None = None
        self._counts: BatchTaskCounts | None = None
        # Positions of the tasks that were listed in each state.
        self._succeeded, self._failed, self._running = BitMap(), BitMap(), BitMap()
        self._looks_since_end = 0

    def is_unchanged(self, found: BatchJob | None, now: float) -> bool:
        """If so, there is nothing to read."""
        if found is None or found != self._read_up_to:
            return False
        if not self.state.nodes_missing:
            self.state.full_at = now
        self._bill(found, now)
        return True

    def _bill(self, found: BatchJob, now: float, is_final: bool = False) -> None:
        """Only from what has just been read, so that an outage adds nothing by itself."""
        wave, counts = self.state.wave, found.counts
        if found.state not in ENDED:
            has_queued_tasks = counts is not None and sum(counts) < len(wave.indexes)
            self._vm_times.record_running(self._running, has_queued_tasks, now)
        seconds = self._vm_times.node_seconds(found, self._pace.boot_in(self._pool.status), now)
        self._job.task_events.append(Billed(wave.number, seconds, not wave.dedicated, is_final))

    async def read(self, client: GoogleClient, listed: BatchJob | None) -> None:
        found, state = listed or await client.get_job(self.id), self.state
        if found is None:
            if state.wave.seen or state.wave.cancelled:
                self._reporter.close(state)
        elif found.digest != self._digest:
            self._reporter.close_taken(state)
        elif not self.is_unchanged(found, self._clock.now()):
            await self._read_changes(client, found)

    async def _read_changes(self, client: GoogleClient, found: BatchJob) -> None:
        state, counts, ended = self.state, found.counts or BatchTaskCounts(), found.state in ENDED
        self._job.mark_seen(state)
        self._read_up_to = None
        self._results.log = found.log
        state.record_shortage(found.shortage)
        state.queued, state.ended = found.state is BatchJobState.QUEUED, ended
        state.stopping, state.busy_tasks = found.state in _STOPPING, 0 if ended else counts.running + counts.assigned
        state.count_nodes()
        if not self._job.was_read:
            state.resume_timers(found.scheduled_at)
        complete = await self._read_results(client, counts, ended, uncounted=ended and found.counts is None)
        if ended:
            self._looks_since_end += 1
            if complete or found.state is BatchJobState.SUCCEEDED or self._looks_since_end > _PATIENCE:
                await self._conclude(client, found)
                return
        elif counts != self._counts or len(self._running) != counts.running:
            await self._read_running(client, counts.running)
        self._counts, state.undecided_tasks = counts, len(self._results.undecided)
        state.count_nodes()
        if not state.nodes_missing:
            state.full_at = self._clock.now()
        self._bill(found, self._clock.now())
        if complete and len(self._running) == counts.running:
            self._read_up_to = found

    async def _list(
        self,
        client: GoogleClient,
        state: BatchTaskState,
        known: AbstractBitMap,
        take: Callable[[Histories, float], None],
        listed: BitMap,
    ) -> None:
        """Hands `take` the histories that are new, and adds every position to `listed`, page by page."""
        token = ""
        while True:
            page = await client.list_tasks(self.id, state, known, token)
            take(page.histories, self._clock.now())
            for position, history in page.histories.items():
                self._vm_times.record_tries(position, history)
            listed |= page.positions
            if len(self._job.task_events) >= _BATCH:
                self._reporter.report()
            if not (token := page.next_token):
                return

    async def _read_results(self, client: GoogleClient, counts: BatchTaskCounts, ended: bool, uncounted: bool) -> bool:
        """True if every task that the counts call finished has been read."""
        results, succeeded = self._results, self._succeeded
        if counts.succeeded > len(succeeded) or uncounted:
            await self._list(client, BatchTaskState.SUCCEEDED, succeeded, results.take_successes, succeeded)
            self._failed -= succeeded
        if counts.failed != len(self._failed) or uncounted or (ended and results.undecided):
            # Google may have retried those that were undecided.
            decided = self._failed - BitMap(results.undecided)
            self._failed, results.undecided = decided.copy(), {}
            await self._list(client, BatchTaskState.FAILED, decided, results.take_failures, self._failed)
        return len(succeeded) >= counts.succeeded and len(self._failed) >= counts.failed

    async def _read_running(self, client: GoogleClient, count: int) -> None:
        running = BitMap()
        try:
            if count:
                await self._list(client, BatchTaskState.RUNNING, self._running, self._results.take_starts, running)
            self._results.take_stops(self._running - running - self._succeeded, self._clock.now())
            self._running = running
        finally:
            # After a listing that broke off, its tasks have been reported as started too.
            self._running |= running

    async def _read_unfinished(self, client: GoogleClient) -> None:
        """A task that lost its VM and was waiting for another is in none of the lists that have been read."""
        finished = self._succeeded | self._failed
        if len(finished) < len(self.state.wave.indexes):
            histories: dict[int, TaskHistory] = {}
            await self._list(client, BatchTaskState.ANY, finished, lambda page, _: histories.update(page), BitMap())
            self._results.take_losses(histories)

    async def _conclude(self, client: GoogleClient, found: BatchJob) -> None:
        wave = self.state.wave
        if found.state is not BatchJobState.SUCCEEDED:
            self._results.take_stops(self._running - self._succeeded, self._clock.now())
            await self._read_unfinished(client)
        elif wave.unreported:
            # Google hasn't listed them yet, but all of them have succeeded.
            unlisted = BitMap(range(len(wave.indexes))) - self._succeeded
            for start in range(0, len(unlisted), _BATCH):
                histories = dict.fromkeys(unlisted[start : start + _BATCH], TaskHistory())
                self._results.take_successes(histories, self._clock.now())
                self._reporter.report()
                await asyncio.sleep(0)
        self._bill(found, self._clock.now(), is_final=True)
        self._reporter.close(self.state, self._results.conclude(found, self._clock.now()))
