"""What a job remembers of its tries: a record of each, the sums, and the causes of the latest failures."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from poolkeeper.api.job import JobSpec
from poolkeeper.api.units import Resources, format_bytes
from poolkeeper.jobs import launcher
from poolkeeper.jobs.cost import JobAccount, hourly_price
from poolkeeper.jobs.indexes import including
from poolkeeper.jobs.ledger import FailedTry, Ledger, PoolUsage, Usage
from poolkeeper.jobs.log_tails import read_log_tail
from poolkeeper.jobs.memory_retries import KILLED, memory_failures_of
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.records import Records, TryRecord
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import Ended, EndedTry, Interrupted, Outcome, Place

RECENT_FAILURES = 10
# To read a try's memory from its output takes a call to the cloud, so only the latest few wait for that.
_MOST_UNMEASURED = 32
# The earlier runs of so many unfinished tasks are remembered.
_MOST_CUT_SHORT = 2048
_SHOWN_CHARACTERS = 256
_STAGING_CHARACTERS = 1024
_WITH_OUTPUT = (
    Outcome.ERROR,
    Outcome.STORAGE_MISSING,
    Outcome.OOM_KILLED,
    Outcome.TIMEOUT,
    Outcome.STAGING_FAILED,
    Outcome.OUTPUT_CONFLICT,
)


class Tries:
    __slots__ = ("_ledger", "_unmeasured", "_usage", "account", "records")

    def __init__(self, ledger: Ledger, records: Records) -> None:
        self._ledger, self.records = ledger, records
        self._usage = ledger.usage = ledger.usage or Usage()
        self._unmeasured: deque[EndedTry] | None = None
        self.account = JobAccount(self._usage)

    def record_end(self, pool: Pool, task: TaskSpec, ended: Ended, item: str | None, started: float | None) -> None:
        """`item` is given for a sheet's."""
        usage = self._usage
        request = self.booked(pool, task, ended)
        self._add(pool, request, ended, item, started)
        self._charge(pool, request, ended, ended.seconds)
        if ended.peak_memory:
            self._record_peak(ended.peak_memory, succeeded=ended.outcome is Outcome.SUCCEEDED)
        if ended.outcome is not Outcome.SUCCEEDED:
            self._record_failure(pool, task, ended, request.memory)
            return
        if ended.seconds is not None:
            rounded = float(f"{ended.seconds:.2g}")
            usage.seconds[rounded] = usage.seconds.get(rounded, 0) + 1
            usage.longest = max(usage.longest, ended.seconds)
        if task.needs_launcher and not pool.traits.measures_memory:
            self._unmeasured = self._unmeasured or deque(maxlen=_MOST_UNMEASURED)
            self._unmeasured.append(EndedTry(ended.task, ended.attempt, False, ended.trace, pool.name))

    def record_interruption(
        self, pool: Pool, task: TaskSpec, task_event: Interrupted, item: str | None, times: int
    ) -> None:
        attempt, is_alone = self._ledger.failures.get(task_event.task) + 1, task_event.times == 1
        seconds, place = task_event.ran_for if task_event.is_timed and is_alone else None, task_event.place
        if not is_alone:
            place = place._replace(node=None, started=None)
        lost = Ended(task_event.task, attempt, Outcome.INTERRUPTED, seconds, place=place)
        self._part(pool).preemptions += task_event.times
        if task_event.lost_at:
            self.account.record_preemption(pool, task_event.lost_at)
        request = self.booked(pool, task, lost)
        for _ in range(times):
            self._add(pool, request, lost, item, None)
        if times:
            self._charge(pool, request, lost, task_event.ran_for or None)

    def _part(self, pool: Pool) -> PoolUsage:
        parts = self._usage.parts
        return parts.get(pool.name) or parts.setdefault(pool.name, PoolUsage())

    def record_cut(self, pool: Pool, spec: JobSpec, index: int, seconds: float, on_spot: bool) -> None:
        """A try was interrupted after this long."""
        earlier, every, seconds = self._usage.earlier, spec.checkpoint_every, max(0.0, seconds)
        saved = seconds // every * every if every else 0.0
        if index in earlier or len(earlier) < _MOST_CUT_SHORT:
            before = earlier.get(index, 0.0)
            earlier[index] = round(before + saved if every else max(before, seconds), 1)
        if on_spot:
            part = self._part(pool)
            part.spot_kept, part.spot_lost = part.spot_kept + saved, part.spot_lost + seconds - saved
            part.spot_losses += 1

    def record_success(self, pool: Pool, spec: JobSpec, ended: Ended, was_interrupted: bool) -> None:
        """Learns how long the task took, with what its checkpoints held."""
        ledger, part, earlier = self._ledger, self._part(pool), self._usage.earlier.pop(ended.task, None)
        part.succeeded += 1
        if ended.seconds is None:
            return
        if is_on_spot(pool, ended.place):
            part.spot_kept += ended.seconds
        if spec.checkpoint_every and was_interrupted and earlier is None:
            return
        seconds = ended.seconds + ((earlier or 0.0) if spec.checkpoint_every else 0.0)
        ledger.durations = ledger.durations.plus(seconds)
        if spec.finish_within and any(ended.task in each for each in sample_rounds(ledger.total)):
            self._usage.sampled[ended.task] = round(seconds, 3)

    def record_lost_task(self, pool: Pool, index: int) -> None:
        """It has failed for good."""
        part = self._part(pool)
        part.failed += 1
        part.failed_tasks = including(part.failed_tasks, index)
        self._usage.earlier.pop(index, None)

    def record_stop(
        self, pool_state: JobPoolState, task: TaskSpec, index: int, item: str | None, started: float, now: float | None
    ) -> None:
        """For a try that ended with no result, as when its job was stopped. It has cost all the same."""
        stopped = Ended(index, self._ledger.failures.get(index) + 1, Outcome.STOPPED)
        # A pool that bills whole nodes reports a try long after it has stopped.
        if (pool := pool_state.pool) and now is not None and pool.traits.billing is not Billing.OWN_NODES:
            stopped = stopped._replace(seconds=max(0.0, now - started))
            request = self.booked(pool, task, stopped)
            self._add(pool, request, stopped, item, started)
            self._charge(pool, request, stopped, stopped.seconds)
        else:
            row = TryRecord(self._ledger.run, index, stopped.attempt, Outcome.STOPPED, started=int(started))
            self.records.add(row._replace(pool=pool_state.name, item=item and item[:_SHOWN_CHARACTERS]))

    def booked(self, pool: Pool, task: TaskSpec, ended: Ended) -> Resources:
        """Only until the try's result is in the ledger."""
        return ended.place.request or task.request(memory_failures_of(self._ledger, ended.task), pool.node)

    def _add(self, pool: Pool, request: Resources, ended: Ended, item: str | None, started: float | None) -> None:
        place, seconds = ended.place, ended.seconds
        row = TryRecord(
            rerun=self._ledger.run,
            task=ended.task,
            attempt=ended.attempt,
            outcome=ended.outcome,
            exit_code=ended.exit_code,
            started=int(place.started or started or 0),
            seconds=seconds and round(seconds, 3 if seconds < 10 else 1),
            peak_mib=ended.peak_memory and _in_mib(ended.peak_memory),
            booked_memory=request.memory or None,
            pool=pool.name,
            node=place.node,
            capacity=place.capacity,
            price_an_hour=place.capacity and hourly_price(pool, request, place.capacity == "Spot"),
            item=item and item[:_SHOWN_CHARACTERS],
        )
        self.records.add(row)

    def _charge(self, pool: Pool, request: Resources, ended: Ended, seconds: float | None) -> None:
        was_preempted = ended.outcome is Outcome.INTERRUPTED
        self.account.end_try(pool, ended.task, request, ended.place, seconds, was_preempted)

    def _record_peak(self, peak: int, succeeded: bool) -> None:
        self._usage.peak_memory = max(self._usage.peak_memory, _in_mib(peak) << 20)
        self._usage.measured += succeeded

    def _record_failure(self, pool: Pool, task: TaskSpec, ended: Ended, booked: int) -> None:
        ledger, item = self._ledger, task.own_variables(ended.task).get("TASK_ITEM")
        message = ended.message or f"exited with code {ended.exit_code}"
        is_certain = ended.outcome is Outcome.OOM_KILLED
        if is_certain or (ended.exit_code == KILLED and ended.outcome is Outcome.ERROR):
            self._usage.killed_with = max(self._usage.killed_with or 0, booked)
            guess = f"was killed (exit code {KILLED}); memory is the likely cause"
            had = format_bytes(booked) if booked else "none"
            message = f"{'ran out of memory' if is_certain else guess}, and it had booked {had}"
        has_output = ended.outcome in _WITH_OUTPUT
        failure = FailedTry(
            index=ended.task,
            item=item and item[:_SHOWN_CHARACTERS],
            attempt=ended.attempt,
            exit_code=ended.exit_code,
            reason=str(ended.outcome),
            message=message[:_SHOWN_CHARACTERS],
            unread=has_output and (_may_show_output(pool, task) or task.needs_launcher),
            trace=ended.trace,
            pool=pool.name,
        )
        ledger.recent_failures = [*ledger.recent_failures, failure][-RECENT_FAILURES:]

    @property
    def unread(self) -> list[EndedTry]:
        """The tries whose last output is wanted."""
        failures = [each for each in self._ledger.recent_failures if each.unread]
        failed = (EndedTry(each.index, each.attempt, True, each.trace, each.pool) for each in failures)
        return [*failed, *(self._unmeasured or ())]

    def record_log_tail(self, pool: Pool, task: TaskSpec, tried: EndedTry, streams: Sequence[bytes] | None) -> None:
        """`streams` is None if they can't be had."""
        ledger = self._ledger
        ending = None if streams is None or task.inputs is None else read_log_tail(streams, task.inputs.secrets)
        if ending and ending.peak_memory and task.needs_launcher and not pool.traits.measures_memory:
            self._record_peak(ending.peak_memory, succeeded=not tried.failed)
            self.records.amend(ledger.run, tried.task, tried.attempt, peak_mib=_in_mib(ending.peak_memory))
        if self._unmeasured and tried in self._unmeasured:
            self._unmeasured.remove(tried)
        for position, failure in enumerate(ledger.recent_failures):
            if failure.unread and (failure.index, failure.attempt) == (tried.task, tried.attempt):
                output = ending.last_lines if ending and _may_show_output(pool, task) else None
                failure = replace(failure, output=output or None, unread=False, trace="")
                if ending and failure.reason == Outcome.STAGING_FAILED:
                    failure = self._confirm_staging(failure, ending.staging_cause)
                elif ending and ending.staging_cause and failure.reason == Outcome.OUTPUT_CONFLICT:
                    failure = replace(failure, message=ending.staging_cause[:_STAGING_CHARACTERS])
                    ledger.first_conflict = ledger.first_conflict or failure.message
                ledger.recent_failures[position] = failure

    def _confirm_staging(self, failure: FailedTry, cause: str | None) -> FailedTry:
        """Without the launcher's line, the exit code was the command's own."""
        if cause is not None:
            return replace(failure, message=cause[:_STAGING_CHARACTERS])
        code = launcher.STAGING_EXIT_CODE
        self.records.amend(self._ledger.run, failure.index, failure.attempt, outcome=Outcome.ERROR, exit_code=code)
        return replace(failure, reason=str(Outcome.ERROR), exit_code=code, message=f"exited with code {code}")

    def close(self) -> None:
        """The job has ended, and nothing more is read."""
        self._unmeasured = None
        self.account.close()
        self.records.close_page()
        self._ledger.recent_failures = [replace(each, unread=False, trace="") for each in self._ledger.recent_failures]


def _in_mib(size: int) -> int:
    return math.ceil(size / 2**20)


def _may_show_output(pool: Pool, task: TaskSpec) -> bool:
    """A value that only the VM reads from Secret Manager can't be masked."""
    return pool.spec.show_failed_output is not False and not task.secret_paths


def is_on_spot(pool: Pool, place: Place) -> bool:
    return place.capacity == "Spot" if place.capacity else pool.spec.on_spot
