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

# Google can list tasks minutes after their Batch job has ended. After this many reads, missing tasks run again.
_MAX_READS_AFTER_END = 60
# Results are reported this many at a time, which keeps the event loop free.
_EVENTS_A_REPORT = 500
_STOPPING = (BatchJobState.STOPPING, BatchJobState.CANCELLED)


class Reporter(Protocol):
    """What a `Follower` needs of its job's `JobRunner`."""

    def report(self) -> None:
        """Report the job's pending task events to the host."""

    def close(self, state: WaveState, failed_start: Cause | None = None) -> None:
        """Close a wave that is over. `failed_start` says why the wave failed, if it did so before any task ran."""

    def close_conflicting(self, state: WaveState) -> None:
        """Close a wave whose id belongs to a Batch job with other tasks."""


class Follower:
    """Polls one wave's Batch job until it ends, and turns what has changed into task events."""

    def __init__(self, job: JobWaves, state: WaveState, reporter: Reporter, pool: Pool, context: Context) -> None:
        self.state = state
        self._job = job
        self._reporter = reporter
        self._clock = context.clock
        self._pool = pool
        self._pace = context.pace
        self._vm_times = VmTimes(state.wave.nodes, state.per_node)
        self._results = WaveResults(job, state, pool)
        self.id = self._results.id
        self._digest = job.digest_of(state.wave)
        # The Batch job as it was when its tasks were last read in full.
        self._read_up_to: BatchJob | None = None
        self._counts: BatchTaskCounts | None = None
        # Positions of the tasks that were listed in each state.
        self._succeeded = BitMap()
        self._failed = BitMap()
        self._running = BitMap()
        self._reads_since_end = 0

    def is_unchanged(self, found: BatchJob | None, now: float) -> bool:
        """True if the Batch job has not changed, so that no task needs reading. Bills the wave's VM time if so."""
        if found is None or found != self._read_up_to:
            return False
        if not self.state.nodes_missing:
            self.state.full_at = now
        self._bill(found, now)
        return True

    def _bill(self, found: BatchJob, now: float, is_final: bool = False) -> None:
        """Report the wave's VM time. Call this only with a fresh read, so that an outage adds no cost by itself."""
        wave = self.state.wave
        counts = found.counts
        if found.state not in ENDED:
            has_queued_tasks = counts is not None and sum(counts) < len(wave.indexes)
            self._vm_times.record_running(self._running, has_queued_tasks, now)
        seconds = self._vm_times.node_seconds(found, self._pace.boot_in(self._pool.status), now)
        machine = wave.earlier_machine(self._pool)
        self._job.task_events.append(Billed(wave.number, seconds, not wave.dedicated, is_final, machine))

    async def read(self, client: GoogleClient, listed: BatchJob | None) -> None:
        found = listed or await client.get_job(self.id)
        state = self.state
        if found is None:
            if state.wave.seen or state.wave.cancelled:
                self._reporter.close(state)
        elif found.digest != self._digest:
            self._reporter.close_conflicting(state)
        elif not self.is_unchanged(found, self._clock.now()):
            await self._read_changes(client, found)

    async def _read_changes(self, client: GoogleClient, found: BatchJob) -> None:
        state = self.state
        counts = found.counts or BatchTaskCounts()
        ended = found.state in ENDED
        self._job.mark_seen(state)
        self._read_up_to = None
        self._results.log = found.log
        state.record_shortage(found.shortage)
        state.queued = found.state is BatchJobState.QUEUED
        state.ended = ended
        state.stopping = found.state in _STOPPING
        state.busy_tasks = 0 if ended else counts.running + counts.assigned
        state.count_nodes()
        if not self._job.checked_since_restart:
            state.resume_timers(found.scheduled_at)
        complete = await self._read_results(client, counts, ended, uncounted=ended and found.counts is None)
        if ended:
            self._reads_since_end += 1
            if complete or found.state is BatchJobState.SUCCEEDED or self._reads_since_end > _MAX_READS_AFTER_END:
                await self._conclude(client, found)
                return
        elif counts != self._counts or len(self._running) != counts.running:
            await self._read_running(client, counts.running)
        self._counts = counts
        state.undecided_tasks = len(self._results.undecided)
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
        """List the tasks in `state`, page by page. Pass new histories to `take`, and add every position to `listed`."""
        token = ""
        while True:
            page = await client.list_tasks(self.id, state, known, token)
            take(page.histories, self._clock.now())
            for position, history in page.histories.items():
                self._vm_times.record_tries(position, history)
            listed |= page.positions
            if len(self._job.task_events) >= _EVENTS_A_REPORT:
                self._reporter.report()
            token = page.next_token
            if not token:
                return

    async def _read_results(self, client: GoogleClient, counts: BatchTaskCounts, ended: bool, uncounted: bool) -> bool:
        """True if every task that the counts call finished has been read."""
        results = self._results
        succeeded = self._succeeded
        if counts.succeeded > len(succeeded) or uncounted:
            await self._list(client, BatchTaskState.SUCCEEDED, succeeded, results.take_successes, succeeded)
            self._failed -= succeeded
        if counts.failed != len(self._failed) or uncounted or (ended and results.undecided):
            # Google may have retried the undecided tasks, so they are read again.
            decided = self._failed - BitMap(results.undecided)
            self._failed = decided.copy()
            results.undecided = {}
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
            # If the listing broke off, the tasks that it did list have been reported as started too.
            self._running |= running

    async def _read_unfinished(self, client: GoogleClient) -> None:
        """Find the tasks that lost their VM and were waiting for another, which no list by state has shown."""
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
            # The Batch job succeeded, so every task did, including the tasks that Google hasn't listed yet.
            unlisted = BitMap(range(len(wave.indexes))) - self._succeeded
            for start in range(0, len(unlisted), _EVENTS_A_REPORT):
                histories = dict.fromkeys(unlisted[start : start + _EVENTS_A_REPORT], TaskHistory())
                self._results.take_successes(histories, self._clock.now())
                self._reporter.report()
                await asyncio.sleep(0)
        self._bill(found, self._clock.now(), is_final=True)
        self._reporter.close(self.state, self._results.conclude(found, self._clock.now()))
